"""`ticks solve` writes a run like any other."""

import os
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_core
import custom_envs
from ct_core.storage import import_agent

QUICK = ("--effort", 0.1, "--eval-episodes", 50)
RISING = """
import numpy as np, custom_envs
keywords = dict(drift=np.negative, control_matrix=1.0, diffusion=0.1, u_max=np.inf)
custom_envs.register_system("Rising-v0", reward_rate=lambda s, a: s[:, 0], **keywords)
"""


def test_its_run_loads_plots_and_evaluates(ticks, tmp_path):
    status, out, err = ticks("solve", *QUICK, "--seed", 4)
    assert (status, "Saved in runs/LQRd-v1__solver__4" in out) == (0, True), err
    (run,) = ct_core.load_runs("runs")
    assert run.summary["cost_ratio"] == pytest.approx(1, abs=1e-3)
    states, times = [[1.0], [0.01]], [0.0, 0.5]
    direct = custom_envs.solve(run.make_env(), 0.1, seed=4).policy(states, times)
    assert run.policy(states, times) == pytest.approx(direct, rel=1e-5)
    assert run.evaluate(episodes=50).mean == pytest.approx(run.summary["return"])
    for figure in ("curves", "policy", "trajectories"):
        assert ticks("plot", "runs", "--figure", figure, "--out", figure)[0] == 0
        assert (tmp_path / f"{figure}.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("keywords", ["{}", '{"continuing": true}'])
@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt2"])
def test_a_policy_with_an_angle_and_bumps_exports(ticks, keywords, name):
    problem = "--env-id", "StochasticPendulum-v0", "--horizon", 0.4, "--env-kwargs", keywords
    assert ticks("solve", *problem, "--beta", 4, *QUICK, "--no-yardstick")[0] == 0
    status, _, err = ticks("export", "runs", "--out", name)
    assert status == 0, err
    if name.endswith("pt2"):
        states = torch.tensor([[3.0, 0.1], [-3.1, 0.4], [3.1, -0.5]])
        times = torch.tensor([0.0, 0.13, 9.0])
        expected = ct_core.load_runs("runs")[0].policy(states.numpy(), times.numpy()).clip(-5, 5)
        actions = torch.export.load(name).module()(states, times)
        np.testing.assert_allclose(actions, expected, atol=1e-3)


def test_an_interrupted_search_begins_again_on_resume(ticks, monkeypatch):
    solve = custom_envs.solve

    def interrupted(*arguments, **options):
        os.kill(os.getpid(), signal.SIGINT)
        return solve(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(custom_envs, "solve", interrupted)
        assert ticks("solve", *QUICK)[0] == 130
    (run,) = ct_core.load_runs("runs")
    assert run.status == "interrupted"
    assert ticks("solve", "--resume", run.folder)[0] == 0
    assert ct_core.load_run(run.folder).summary["score"] > 0.999


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--env-id", "Pendulum-v1"), "ContinuousTime"),
        (("--data-dim", 200), "up to 300"),
        (("--effort", 0), "--effort"),
        (("--env-id", "rising.py:Rising-v0", "--no-yardstick", "--effort", 0.1), "unbounded"),
    ],
)
def test_what_it_cannot_solve_gets_one_line_and_no_folder(ticks, tmp_path, flags, cause):
    (tmp_path / "rising.py").write_text(RISING)
    status, _, err = ticks("solve", *flags)
    gym.registry.pop("Rising-v0", None)
    assert status == 2
    assert cause in err
    assert not (tmp_path / "runs").exists()


def test_a_sweep_refuses_a_learners_flag_for_it(tmp_path):
    solver = import_agent("solver")
    with pytest.raises(ct_core.BadInputError, match="no --width"):
        solver.train(solver.Args(width=64, runs_dir=tmp_path))
