import numpy as np
import pytest
import torch

import ct_ac_martingale
import ct_core
import ct_q_learning
from ct_core.envs import is_taming, make_problem, runaway_excess


def rested(**keywords):
    """A batch of the scalar problem without noise, after its episodes at the zero action."""
    silent = {"Sigma": 0, "exp_noise": 0, "integrator": "euler"}
    args = ct_core.CommonArgs(horizon=2, dt=0.02, env_kwargs=silent | keywords)
    envs = ct_core.EnvBatch(make_problem(args), [1], 3, torch.device("cpu"))
    envs.reset()
    for _ in envs.times:
        envs.advance(torch.zeros(1, 3, 1))
    return envs


@pytest.mark.parametrize("seed", range(4))
def test_the_excess_is_the_growth_of_the_cost_beyond_tenfold(seed):
    A, Q = np.random.default_rng(seed).uniform([1, 1e-3], [4, 1e3])
    growth = (1 + A * 0.02) ** (2 * (np.arange(99) - 10))  # since a tenth of the episode
    (excess,) = runaway_excess(rested(A=A, Q=Q))
    np.testing.assert_allclose(excess[:-1], np.maximum(growth / 10, 1), rtol=1e-4)


@pytest.mark.parametrize("keywords", [{"A": -1}, {"A": -1, "Qf": 1e6}, {"A": 3, "Q": 0, "R": 1}])
def test_neither_a_stable_plant_nor_a_terminal_cost_nor_no_cost_is_a_runaway(keywords):
    assert (runaway_excess(rested(**keywords)) == 1).all()


def test_the_taming_ends_halfway_through_a_run():
    envs = rested()
    envs.update = 49
    assert is_taming(envs, updates=100)
    envs.update = 50
    assert not is_taming(envs, updates=100)


@pytest.mark.parametrize("agent", [ct_ac_martingale, ct_q_learning])
@pytest.mark.parametrize(("A", "is_unstable"), [(-0.5, False), (1, False), (6, True)])
def test_the_probes_tell_an_unstable_plant(tmp_path, agent, A, is_unstable):
    flags = {"episodes": 16, "width": 8, "eval_episodes": 2, "yardstick": False}
    (run,) = agent.train(agent.Args(runs_dir=tmp_path, env_kwargs={"A": A}, **flags))
    assert run.state["actor"]["is_unstable"].item() == is_unstable


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "flags", "bound"),
    [(ct_ac_martingale, {"episodes": 6400}, 1.5), (ct_q_learning, {"episodes": 2000}, 3)],
)
def test_an_agent_tames_a_plant_whose_cost_at_rest_is_huge(tmp_path, agent, flags, bound):
    problem = {"env_id": "RandomSystem-v0", "env_kwargs": {"problem_seed": 263}}
    (run,) = agent.train(agent.Args(runs_dir=tmp_path, **problem, **flags))
    assert run.summary["zero_policy_return"] < 1e5 * run.summary["optimal_return"]
    assert run.summary["cost_ratio"] < bound
