import math

import numpy as np
import pytest

import ct_core
from ct_core.storage import import_agent
from ct_peers.zoo import PUBLISHED

SMALL = {"width": 8, "num_envs": 4, "minibatch": 8, "eval_episodes": 8, "score_episodes": 0}


@pytest.fixture
def train(tmp_path):
    def train(name, **flags):
        agent = import_agent(name)
        return agent.train(agent.Args(**SMALL | {"runs_dir": tmp_path} | flags))[0]

    return train


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "ct_td3"])
def test_a_stored_policy_repeats_itself_with_the_period_of_an_angle(name, tmp_path):
    agent = import_agent(name)
    flags = {"env_id": "StochasticPendulum-v0", "horizon": 0.1, "episodes": 52, "probes": 1}
    flags |= {"width": 8, "minibatch": 8, "eval_episodes": 2, "score_episodes": 0}
    flags |= {"rollout_steps": 8, "num_envs": 4} if name == "ppo" else {}
    (run,) = agent.train(agent.Args(**flags, runs_dir=tmp_path))
    states = [[angle, 0.0] for angle in (3.1, 3.1 - 2 * math.pi, 3.2)]
    first, turned, other = ct_core.load_policy(run.folder)(states, 0.0)[:, 0]
    assert abs(turned - first) < 0.01 * abs(other - first)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [3, 8])
def test_a_peer_learns_alike_in_any_units(train, seed):
    def ratio(units):
        keywords = {"problem_seed": seed, "units": units}
        flags = {"env_id": "RandomSystem-v0", "env_kwargs": keywords, "rollout_steps": 64}
        return train("ppo", episodes=24, probes=3, n_epochs=1, **flags).summary["cost_ratio"]

    assert ratio("scrambled") == pytest.approx(ratio("plain"), rel=0.02)


def test_on_another_librarys_env_a_peer_has_the_librarys_discount_and_the_envs_bounds(train):
    run = train("sac", env_id="Pendulum-v1", horizon=0.5, episodes=4)
    assert (run.config["gamma"], run.config["probes"]) == (0.99, 0)
    assert run.state["actor"]["landmarks"].flatten().tolist() == [-2, 0, 2]


def test_the_cpu_limit_ends_a_peer_within_an_episode(train):
    run = train("sac", env_id="Pendulum-v1", horizon=5.0, cpu_limit=1e-6)
    assert (run.status, run.summary["episodes"]) == ("finished", 0)
    assert "Training ended at --cpu-limit 1e-06." in run.summary["notes"]


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_settings_are_valid_flags(name):
    agent = import_agent(name)
    for flags in PUBLISHED[name].values():
        args = agent.Args(**flags)
        args.validate()
        actor = agent.make_actor(args, ct_core.Sizes(2, 1))
        assert np.shape(actor.policy.predict(np.zeros((5, 3)))[0]) == (5, 1)


@pytest.mark.slow
def test_ppo_solves_the_double_well_at_its_defaults(tmp_path):
    agent = import_agent("ppo")
    flags = {"env_id": "DoubleWell-v0", "episodes": 6000, "score_episodes": 0}
    assert agent.train(agent.Args(**flags, runs_dir=tmp_path))[0].summary["score"] > 0.9


@pytest.mark.parametrize("name", ["ppo", "sac", "CrossQ"])
def test_a_peer_refuses_the_gpu(name, command, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    status, _, error = command("--cuda", agent=import_agent(name))
    assert (status, "do not take --cuda" in error) == (2, True)
