"""Runs on plants that hide their state: agents, reports, figures and exports."""

import csv
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ct_core
from ct_core.storage import import_agent
from custom_envs import evaluate_policy

HIDDEN = {"A": [[0, 1], [-1, 0]], "B": [0, 1], "Q": 1, "R": 0.1, "dt": 0.1, "measured": [0]}
OPTIONS = {"sensor_noise": 0.05, "delay": 0.15, "rate_limit": 5, "state_min": -3, "memory": 2}

# The heater's equations, with a setpoint that changes after 4,000 s. It prints what the file earns,
# its error 500 s after the change, and the largest change of an action.
HEATER = """
import sys, numpy as np, onnxruntime
session, rng, n = onnxruntime.InferenceSession("policy.onnx"), np.random.default_rng(0), 4000
room, gain, first, second = rng.uniform([18, 0.5, 35, 35], [26, 0.9, 55, 55], (n, 4)).T
element, sensor = rng.normal(35, 7, (2, n))
memory, sent, earned = np.full((n, 13), np.nan), [np.zeros(n)] * 3, 0
for step in range(900):
    target = first if step < 800 else second
    inputs = dict(reading=(sensor + rng.normal(0, 0.2, n))[:, None], memory=memory)
    inputs |= dict(time=np.full(n, 5.0 * step), setpoints=target[:, None])
    action, memory = session.run(None, {k: x.astype(np.float32) for k, x in inputs.items()})
    sent.append(action[:, 0])
    cost = (sensor - target) ** 2 + 1e-4 * sent[-1] ** 2
    earned -= (step < 800) * 5 * np.exp(-step / 80) * cost
    for _ in range(10):
        sensor = sensor + (element - sensor) / 60
        element += (room - element + gain * sent[-4]) / 200 + rng.normal(0, 0.05 / 2**0.5, n)
print(earned.mean(), earned.std() / n**0.5)
print(np.mean((sensor - second) ** 2) ** 0.5, np.abs(np.diff(sent, axis=0)).max())
assert not {"torch", "ct_core", "custom_envs"} & sys.modules.keys()
"""


def train(name, runs_dir, **flags):
    agent = import_agent(name)
    return agent.train(agent.Args(runs_dir=runs_dir, eval_episodes=100, **flags))[0]


@pytest.mark.parametrize("name", ["ct_ac_linearized", "ct_ac_gradient", "ct_ac_model_based"])
def test_an_agent_that_needs_the_state_refuses_by_name(name, tmp_path):
    with pytest.raises(ct_core.BadInputError, match="does not support 'memory' or 'sensors'"):
        train(name, tmp_path, env_kwargs=HIDDEN)


@pytest.mark.slow
def test_the_martingale_agent_learns_the_papers_problem_without_exploration_noise(tmp_path):
    run = train("ct_ac_martingale", tmp_path, exploration_noise=0, episodes=800, width=256)
    assert run.summary["score"] > 0.9


@pytest.mark.slow
@pytest.mark.xfail(reason="it saves only 40% of the zero policy's cost", strict=True)
def test_the_martingale_agent_learns_the_heater(tmp_path):
    run = train("ct_ac_martingale", tmp_path, env_id="Heater-v0", episodes=800, yardstick=False)
    assert run.summary["return"] > run.summary["zero_policy_return"] / 5


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_run_on_any_combination_resumes_to_the_same_bits(seed, tmp_path):
    rng = np.random.default_rng(seed)
    name = ["ct_ac_martingale", "ct_q_learning", "ct_td3"][seed % 3]
    flags = {"env_kwargs": HIDDEN | {k: x for k, x in OPTIONS.items() if rng.random() < 0.7}}
    flags |= {"episodes": 96, "width": 32, "yardstick": False, "threads": 1}
    whole = train(name, tmp_path / "whole", **flags)

    real = ct_core.Run.next_update

    def stopping(run):
        if run.envs.update == len(whole.curves["update"]) // 2:
            signal.raise_signal(signal.SIGINT)
        return real(run)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ct_core.Run, "next_update", stopping)
        with pytest.raises(KeyboardInterrupt):
            train(name, tmp_path / "stopped", **flags)
    (stopped,) = ct_core.load_runs(tmp_path / "stopped")
    assert stopped.status == "interrupted"
    agent = import_agent(name)
    (resumed,) = agent.train(agent.Args(resume=[stopped.folder]))
    np.testing.assert_equal(resumed.curves, whole.curves)
    assert resumed.summary["return"] == whole.summary["return"]


@pytest.mark.slow
def test_a_policy_that_exceeds_the_risk_gets_no_score(ticks):
    folder = Path("runs")
    assert ticks("solve", "--effort", 0.1, "--env-kwargs", json.dumps(HIDDEN))[0] == 0
    (run,) = ct_core.load_runs(folder)
    assert run.summary["breach_share"] is None
    assert "With the whole state in view, the optimum would be" in " ".join(run.summary["notes"])
    assert ticks("plot", folder, "--figure", "policy")[0] == 2

    assert ticks("plot", folder, "--figure", "trajectories", "--out", "t")[0] == 0
    rows = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert {("readings", "state 0"), ("exact optimum", "state 1")} <= {
        (x["group"], x["coordinate"]) for x in rows
    }

    limits = json.dumps({"state_min": [None, -0.5], "x0_mean": [1, 0]})
    _, out, _ = ticks(
        "evaluate", folder, "--env-kwargs", limits, "--episodes", 100, "--csv", "a.csv"
    )
    (row,) = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert (float(row["limits broken"]) > 0.5, row["score"]) == (True, "")
    assert "gets no score, as it breaks a limit" in out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt2"])
def test_an_angle_is_remembered_in_the_file_which_warns_of_its_horizon(ticks, name):
    keywords = json.dumps({"measured": [0], "sensor_noise": 0.01, "T": 0.5})
    problem = "--env-id", "StochasticPendulum-v0", "--env-kwargs", keywords
    assert ticks("solve", *problem, "--effort", 0.1, "--no-yardstick")[0] == 0
    status, out, err = ticks("export", "runs", "--out", name)
    assert status == 0, err
    assert "reading (N, 1), memory (N, 18), time (N,) ->" in out
    assert "winds down" in out


@pytest.mark.slow
def test_the_heater_from_its_equations_to_a_plant_of_its_own(ticks):
    problem = "--env-id", "Heater-v0", "--env-kwargs", '{"state_max": null}'
    assert ticks("solve", *problem, "--no-yardstick", "--eval-episodes", 50)[0] == 0
    status, out, err = ticks("export", "runs")
    assert (status, "winds down" in out) == (0, False), err
    printed = subprocess.run([sys.executable, "-c", HEATER], capture_output=True, check=True).stdout
    earned, error, offset, largest_change = map(float, printed.split())

    (run,) = ct_core.load_runs("runs")
    stored = evaluate_policy(run.make_env(), run.policy, episodes=4000)
    assert earned == pytest.approx(stored.mean, abs=4 * np.hypot(error, stored.standard_error))
    assert stored.mean > -0.92 * 10_610  # a tuned PI's cost
    assert offset < 0.5
    assert largest_change < 25.001
