import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import ct_core
import custom_envs
from ct_core.storage import import_agent
from ct_core.storage.loading import BUILT_IN_AGENTS

ON_ITS_OWN = """
import sys, numpy as np, onnxruntime
session, given = onnxruntime.InferenceSession("policy.onnx"), np.load("inputs.npz")
cuts = [1, 3, 200]
pairs = zip(np.split(given["state"], cuts), np.split(given["time"], cuts))
np.save("actions", np.vstack([session.run(["action"], dict(state=s, time=t))[0] for s, t in pairs]))
assert not {"torch", "ct_core", "custom_envs"} & sys.modules.keys()
"""

USERS_AGENT = """
import torch, ct_core
Args = ct_core.CommonArgs
class Actor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor([[2.0], [3.0]]))
    def predict(self, s, t):
        return {formula}
NETWORKS = {{"actor": Actor}}
def train(args):
    with ct_core.Run(args, "mine", networks=NETWORKS) as run:
        with run.next_update():
            run.envs.play(run.actor)
        return run.finish()
"""
# Its terms are 10,000 times its value, as in a wide network that was fitted with a small ridge.
# Two runtimes round a sigmoid differently, where their tanh may agree to the last bit.
STEEP = "(3e4 * ((-s @ self.gain / 1e4 + 0.5).sigmoid() - (0 * t[:, None] + 0.5).sigmoid()))"
PLANT = {"A": [[0, 1], [0, 0]], "B": [0, 1], "Q": 1, "R": 0.1, "u_max": np.inf, "T": 20, "dt": 0.1}


@pytest.fixture
def users_run(tmp_path):
    def train(formula):
        (tmp_path / "mine.py").write_text(USERS_AGENT.format(formula=formula))
        args = ct_core.CommonArgs(env_kwargs=PLANT, episodes=1, eval_episodes=2, beta=0)
        import_agent(tmp_path / "mine.py").train(args)
        return "export", "runs", "--agent-file", "mine.py"

    return train


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN_AGENTS)
def test_onnx_runtime_alone_gives_each_agents_actions(name, ticks, tmp_path, monkeypatch):
    def no_oracle(*_):
        raise custom_envs.NoOracleError("it would take most of the test's time")

    for module in ("custom_envs", "ct_core.scoring"):
        monkeypatch.setattr(f"{module}.optimal_control", no_oracle)
    agent = import_agent(name)
    flags = {"env_id": "StochasticPendulum-v0", "horizon": 0.4, "width": 32, "eval_episodes": 2}
    flags |= {"episodes": 3 if name == "ct_ac_model_based" else 240, "score_episodes": 0}
    flags |= {"env_kwargs": {"x0_std": 2}}  # far from its episodes, a policy may sit at a bound
    flags |= {"keep_best": False}  # or it might be the nominal action
    (run,) = agent.train(agent.Args(**flags))
    status, _, err = ticks("export", run.folder)
    assert status == 0, err
    rng = np.random.default_rng(0)
    states, times = rng.uniform(-3, 3, (1000, 2)), rng.uniform(0, 0.4, 1000)
    np.savez("inputs", state=np.float32(states), time=np.float32(times))
    subprocess.run([sys.executable, "-c", ON_ITS_OWN], check=True)
    space = run.make_env().action_space
    expected = run.policy(states, times).clip(space.low, space.high)
    assert np.abs(np.load("actions.npy") - expected).max() < 1e-4 * np.ptp(expected)
    assert str(ct_core.__path__[0]).encode() not in (tmp_path / "policy.onnx").read_bytes()


@pytest.mark.slow
def test_a_users_actor_as_a_program_with_its_gains_beside_the_optimal_ones(ticks, users_run):
    status, out, err = ticks(*users_run("-s @ self.gain + t[:, None]"), "--out", "out/policy.pt2")
    assert status == 0, err
    program = torch.export.load("out/policy.pt2").module()
    assert program(torch.ones(1, 2), torch.ones(1)).tolist() == [[-4]]
    rows = [re.findall(r"[-\d.e]+", line)[-2:] for line in out.splitlines() if "state " in line]
    own, optimal = np.array(rows[-2:], float).T
    assert own == pytest.approx([2, 3], rel=1e-3)
    # The discrete Riccati equation of the double integrator, from scipy.linalg.solve_discrete_are.
    assert optimal == pytest.approx([2.586, 3.443], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("-s @ self.gain + (0 if torch.compiler.is_compiling() else 0.1)", "differs from"),
        (f"{STEEP} * (1 if torch.compiler.is_compiling() else 0.9)", "differs from"),
        ("-s @ self.gain + 0.01 * torch.rand_like(t)[:, None]", "differs from"),
        ("torch.from_numpy(-s.numpy() @ self.gain.detach().numpy())", "cannot export"),
        ("-s @ self.gain if s.sum() > 0 else -s[:, :1]", "cannot export"),
    ],
)
def test_an_actor_that_would_change_is_refused(ticks, users_run, tmp_path, formula, message):
    (tmp_path / "policy.onnx").write_text("an earlier file")
    status, _, err = ticks(*users_run(formula))
    assert (status, message in " ".join(err.split())) == (2, True), err
    assert (tmp_path / "policy.onnx").read_text() == "an earlier file"


@pytest.mark.slow
def test_a_policy_that_magnifies_rounding_exports(ticks, users_run):
    status, out, err = ticks(*users_run(STEEP))
    assert status == 0, err
    assert float(re.search(r"differ by (\S+) of", out)[1]) > 1e-4
    assert "Do not run a plant" not in out


@pytest.mark.parametrize(
    ("seeds", "flags", "message"),
    [
        (1, ("--out", "policy.h5"), ".onnx or .pt2"),
        (2, (), "holds 2 runs"),
        (1, ("--time", 7), "--time"),
        (1, ("--state", 1, 2), "--state"),
    ],
)
def test_bad_input_is_named(ticks, train, seeds, flags, message):
    train(num_seeds=seeds)
    status, _, err = ticks("export", "runs", *flags)
    assert (status, message in " ".join(err.split())) == (2, True)
