"""Programs that were written against commit ff33a50 still run. Never edit the files in agents/."""

import hashlib
import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest

import custom_envs
from ct_core import load_policy
from ct_core.storage.loading import import_agent

HERE = Path(__file__).parent
DIGESTS = {
    "ct_ac_infinite_width": "65b6a1cbc339de285ba45a102be08bdbfb1c02fdfcbbf876495a7141b6208935",
    "ct_ac_linearized": "75e8c79df4ffc873a452ac620bfc2bd905a6d4474cc488c5fd7acf8f2afc85c5",
    "ct_ac_martingale": "9b061884805bc630bea5354e416f67efd7bf529733de8c6ad7ab1933d0822a54",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DIGESTS)
def test_a_copy_of_a_released_agent_trains_resumes_and_loads(name, command, tmp_path, read_metrics):
    file = HERE / "agents" / f"{name}.py"
    assert hashlib.sha256(file.read_bytes()).hexdigest() == DIGESTS[name]
    folders = {}
    for key, agent in {"copy": import_agent(file), "ours": importlib.import_module(name)}.items():
        flags = "--width", 32, "--num-seeds", 2, "--eval-episodes", 4, "--backend", "fused"
        assert command(*flags, "--episodes", 8, "--runs-dir", key, agent=agent)[0] == 0
        folders[key] = sorted((tmp_path / key).iterdir())
        assert command("--resume", *folders[key], "--episodes", 12, agent=agent)[0] == 0
    for copy, ours in zip(folders["copy"], folders["ours"], strict=True):
        assert read_metrics(copy)[-1]["episode"] == 12
        states = np.linspace(-1, 1, 5)[:, None]
        actions = load_policy(copy, file)(states, 0.5)
        assert (actions == load_policy(copy)(states, 0.5)).all()  # today's file reads it too
        if name != "ct_ac_martingale":  # whose update has improved since
            assert read_metrics(copy) == read_metrics(ours)
            assert (actions == load_policy(ours)(states, 0.5)).all()


def test_a_copy_of_the_limit_still_starts_from_a_finite_run(train, tmp_path, read_metrics):
    agent, (finite,) = import_agent(HERE / "agents" / "ct_ac_infinite_width.py"), train()
    (limit,) = agent.train(agent.Args(init_from=[finite.folder], runs_dir=tmp_path / "limit"))
    first = [read_metrics(run.folder)[0]["episodic_return"] for run in (finite, limit)]
    assert first[0] == pytest.approx(first[1], rel=1e-5)


def test_moved_modules_keep_their_released_paths():
    missing = []
    for path, *names in map(str.split, (HERE / "names.txt").read_text().splitlines()):
        module = importlib.import_module(path)
        missing += [f"{path}.{name}" for name in names if not hasattr(module, name)]
    assert missing == []


def test_old_paths_work_as_attributes_in_a_pickle_and_for_a_patch(monkeypatch):
    assert custom_envs.vector_env.ControlAffineVectorEnv is custom_envs.ControlAffineVectorEnv
    assert (
        pickle.loads(b"ccustom_envs.single_env\nControlAffineEnv\n.")
        is custom_envs.ControlAffineEnv
    )
    monkeypatch.setattr("custom_envs.evaluation.MAX_EPISODES", 5)
    with pytest.raises(ValueError, match="from 1 to 5"):
        custom_envs.evaluate_policy(custom_envs.LQRdEnv(), lambda s, t: 0 * s, episodes=6)


def test_the_kernels_keep_their_released_arguments():
    kernels, random = importlib.import_module("ct_core.kernels"), np.random.default_rng(0)
    x, c, W, D, C = (
        random.normal(size=(2, *size)).astype(np.float32)
        for size in [(3, 2), (3, 1), (2, 9), (2, 9), (1, 9)]
    )

    def layer(x):
        return (np.tanh(x @ W) + x @ D / np.cosh(x @ W) ** 2) @ C.mT / 3

    out, rate, gradient = np.zeros_like(c), np.zeros_like(c), np.zeros_like(W)
    weights, along = (W, D, C, kernels.unrolled_for(2, 1), np.float32(1)), np.float32([[1, -1]])
    kernels.output(x, *weights, out)
    assert out == pytest.approx(layer(x), abs=1e-5)
    kernels.output_and_derivative(x, along, *weights, out * 0, rate)
    step = 1e-6 * np.float64(along)
    assert rate == pytest.approx((layer(x + step) - layer(x - step)) / 2e-6, abs=1e-4)
    kernels.weight_gradient(x, c, W, C, None, gradient)
    assert gradient == pytest.approx(x.mT @ (c @ C / np.cosh(x @ W) ** 2), abs=1e-5)

    states, actions, none = np.ones((2, 2, 2)), np.zeros((2, 1, 1), np.float32), W[:, :0, :0]
    steps = np.eye(2) / 2, np.ones((1, 2)), np.zeros((2, 1, 2)), 0.1
    kernels.closed_loop(states, actions, *steps, *weights, none, none, none)
    assert actions == pytest.approx(layer(states[:, :1]), abs=1e-5)
    assert states[:, 1:, :1] == pytest.approx(0.5 + actions.clip(-0.1, 0.1))
