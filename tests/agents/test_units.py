"""The three agents that take a plant in any units, on problems that are drawn at random."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_core
from ct_core.storage import import_agent

AGENTS = {
    "ct_ac_martingale": {
        "width": 64,
        "episodes": 48,
        "actor_iterations": 2,
        "critic_iterations": 2,
    },
    "ct_q_learning": {"episodes": 48, "gradient_steps": 4, "probes": 3},
    "ct_ac_model_based": {"episodes": 1, "width": 32, "features": 0, "effort": 0.1},
}


@pytest.fixture
def train(tmp_path):
    def train(name, **flags):
        agent = import_agent(name)
        usual = {"eval_episodes": 16, "score_episodes": 0, "runs_dir": tmp_path}
        return agent.train(agent.Args(**usual | AGENTS[name] | flags))

    return train


def random_system(seed, **keywords):
    return {"env_id": "RandomSystem-v0", "env_kwargs": {"problem_seed": seed, **keywords}}


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("seed", [4, *(pytest.param(s, marks=pytest.mark.slow) for s in (7, 11))])
def test_a_change_of_units_and_origins_changes_nothing(train, name, seed):
    plain, scrambled = (
        train(name, **random_system(seed, units=units))[0].summary
        for units in ("plain", "scrambled")
    )
    assert scrambled["cost_ratio"] == pytest.approx(plain["cost_ratio"], rel=0.02)


@pytest.mark.parametrize("name", AGENTS)
def test_a_stored_policy_acts_in_the_plants_units_and_after_T_as_at_T(train, name):
    plant = {"A": -1, "Q": 1, "R": 0.01, "T": 2, "dt": 0.1, "u_min": 290, "u_max": 310}
    plant |= {"u_nominal": 300, "setpoint": 351, "x0_mean": 350}
    # With fewer steps of Adam, the sign of q-learning's action would be luck.
    budget = {"episodes": 240, "gradient_steps": 30, "probes": 6} if name == "ct_q_learning" else {}
    (result,) = train(name, env_kwargs=plant, keep_best=False, **budget)
    policy = ct_core.load_policy(result.folder)
    first, last, later = (policy([[350.0]], t).item() for t in (0, 2, 200))
    assert later == last != first
    assert 300 < first < 320


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_probes_find_one_push_whatever_the_noise_and_the_bounds(train, seed):
    env = gym.make("RandomSystem-v0", problem_seed=seed).unwrapped
    weak = {"exp_noise": (env.exp_noise / 1000).tolist()}
    wide = {"u_min": -np.inf, "u_max": np.inf}
    flags = {"probes": 8, "batch_size": 32, "episodes": 256, "eval_episodes": 2}
    pushes = [
        train("ct_ac_martingale", **random_system(seed, **keywords), **flags)[0].state["actor"]
        for keywords in ({}, weak | wide)
    ]
    assert (pushes[1]["units.push"] / pushes[0]["units.push"]).log().abs().max() < np.log(3)


@pytest.mark.slow
def test_a_push_changes_the_return_by_half(train):
    """At rest the cost is s^2 = 1. A held a makes s = 1 + a t, so the change is a + a^2 / 3."""
    plant = {"A": 0, "Q": 1, "Sigma": 0, "exp_noise": 1e-4, "dt": 0.002}
    (result,) = train("ct_ac_martingale", env_kwargs=plant, probes=10, episodes=40, beta=0)
    assert result.state["actor"]["units.push"].item() == pytest.approx(0.4365, rel=0.01)


def test_twins_share_their_start_and_their_noise():
    problem = ct_core.envs.make_problem(ct_core.CommonArgs(env_kwargs={"x0_std": 1}))
    envs = ct_core.EnvBatch(problem, [1, 2], 5, torch.device("cpu"))
    envs.reset(twins=3)
    states = envs.advance(torch.zeros(2, 5, 1))[..., 0]
    assert [row.unique_consecutive(return_counts=True)[1].tolist() for row in states] == [
        [3, 2]
    ] * 2
    assert len(states.unique()) == 4


@pytest.mark.slow
def test_the_martingale_agent_learns_between_bounds_that_leave_out_0(train):
    plant = {"A": -1, "Q": 1, "R": 0, "setpoint": 2, "x0_mean": 2, "u_min": 1, "u_max": 3}
    flags = {"episodes": 2400, "actor_iterations": 5, "critic_iterations": None}
    assert train("ct_ac_martingale", env_kwargs=plant, **flags)[0].summary["score"] > 0.95


@pytest.mark.slow
def test_the_martingale_agent_follows_a_reference_that_turns_six_times(train):
    flags = {"width": 512, "episodes": 20_000, "actor_iterations": 5, "critic_iterations": None}
    assert train("ct_ac_martingale", env_id="Tracking-v0", **flags)[0].summary["score"] > 0.9


@pytest.mark.slow
def test_the_martingale_agent_mends_a_wrong_push_that_lies_beyond_the_clip(train):
    """From a random start, the rare far states are clipped before they have been learned."""
    flags = {"width": 256, "episodes": 8000, "actor_iterations": 5, "critic_iterations": None}
    flags |= {"num_seeds": 10, "eval_episodes": 1000}
    results = train("ct_ac_martingale", env_kwargs={"x0_mean": 0, "x0_std": 1}, **flags)
    assert min(result.summary["score"] for result in results) > 0.95
