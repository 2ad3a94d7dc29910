"""--snapshots, and a stored actor's own kernel."""

import shutil

import numpy as np
import pytest
import torch

import ct_ac_linearized
import ct_core
from ct_core.storage import import_agent
from ct_core.storage.loading import BUILT_IN_AGENTS
from ct_theory import LinearizedNetwork

STATES = np.array([[0.3], [-1.2]])


@pytest.mark.parametrize(
    ("count", "updates"), [(0, []), (1, [6]), (3, [0, 3, 6]), (5, [0, 2, 3, 5, 6]), (99, range(7))]
)
def test_the_moments_are_evenly_spaced(train, count, updates):
    (run,) = train(episodes=6, snapshots=count, learning_rate=0.01)
    assert [own.update for own in run.snapshots] == list(updates)
    assert [own.gradient_time for own in run.snapshots] == [0.01 * update for update in updates]


def test_a_snapshot_is_the_actor_of_a_shorter_run(train):
    (_, short), (_, long) = (train(episodes=n, snapshots=3, num_seeds=2) for n in (2, 4))
    middle = ct_core.load_run(long.folder).snapshots[1]
    np.testing.assert_array_equal(middle.policy(STATES, 0), short.policy(STATES, 0))
    assert long.curves["discounted_return"][1] == short.curves["discounted_return"][1]


def test_a_resume_drops_those_beyond_its_checkpoint(train):
    (killed,), (whole,) = train(episodes=2, snapshots=2), train(episodes=8, snapshots=9)
    shutil.copy(whole.folder / "snapshots/update-7.pt", killed.folder / "snapshots")
    args = ct_ac_linearized.Args(resume=[killed.folder], episodes=8, snapshots=5)
    (resumed,) = ct_ac_linearized.train(args)
    assert [own.update for own in resumed.snapshots] == [0, 2, 4, 6, 8]


def test_a_damaged_snapshot_is_named(train):
    (run,) = train(snapshots=2)
    (run.folder / "snapshots/update-0.pt").write_bytes(b"torn")
    with pytest.raises(ct_core.BadInputError, match=r"update-0\.pt"):
        run.snapshots[0].policy(STATES, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN_AGENTS)
def test_every_agent_keeps_them(name, tmp_path):
    agent = import_agent(name)
    episodes = 3 if name == "ct_ac_model_based" else 200
    flags = {"dt": 0.1, "width": 32, "eval_episodes": 2, "num_seeds": 2, "keep_best": False}
    for run in agent.train(agent.Args(**flags, episodes=episodes, snapshots=3, runs_dir=tmp_path)):
        first, _, last = run.snapshots
        assert first.update == 0
        np.testing.assert_array_equal(last.policy(STATES, 0.5), run.policy(STATES, 0.5))
        assert (first.policy(STATES, 0.5) != last.policy(STATES, 0.5)).any()


@pytest.mark.parametrize(("flags", "message"), [({}, "--episodes"), ({"episodes": 1}, "actor")])
def test_a_loop_that_cannot_have_them_is_refused(tmp_path, flags, message):
    args = ct_core.CommonArgs(snapshots=2, runs_dir=tmp_path, **flags)
    with pytest.raises(ct_core.BadInputError, match=message), ct_core.Recorder(args, "x") as loop:
        loop.log([0.0])


def test_the_own_kernel_of_a_linearized_actor(train, monkeypatch):
    monkeypatch.setattr("ct_core.nets.tangent.BLOCK_ENTRIES", 600)  # two states at a time
    (run,) = train(data_dim=2)
    x, y = np.split(np.random.default_rng(0).normal(size=(8, 2)), [3])
    outputs = [LinearizedNetwork.from_checkpoint(run.state["actor"], j) for j in range(2)]
    expected = np.stack([own.tangent_kernel(x, y) for own in outputs], axis=-1)
    by_action = run.tangent_kernel(x, y, by_action=True)
    np.testing.assert_allclose(by_action.diagonal(axis1=2, axis2=3), expected, atol=1e-6)
    np.testing.assert_allclose(run.tangent_kernel(x, y), expected.mean(axis=-1), atol=1e-6)
    with pytest.raises(ct_core.BadInputError, match=r"shape \(N, 2\)"):
        run.tangent_kernel(STATES, STATES)


def test_the_own_kernel_of_a_plain_module(tmp_path):
    args = ct_core.CommonArgs(episodes=1, eval_episodes=2, runs_dir=tmp_path)
    with ct_core.Run(args, "affine", networks={"actor": lambda: torch.nn.Linear(2, 1)}) as run:
        with run.next_update():
            run.envs.play(run.actor)
        (result,) = run.finish()
    expected = STATES @ STATES.T + 0.5**2 + 1  # the weights of s and t, and the bias
    np.testing.assert_allclose(result.tangent_kernel(STATES, STATES, t=0.5), expected, rtol=1e-6)
