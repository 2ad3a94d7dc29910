"""A flow's returns are those of its own policy's episodes, or it refuses."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

import custom_envs
from ct_theory import learning_flow

SHAPES = {
    "narrow goal": lambda z: np.exp(-(z**2)),
    "kink": lambda z: np.maximum(1 - np.abs(z) / 2, 0),
    "step": lambda z: 1.0 * (z > 0),
}


def bell(x, y):
    """A kernel that is quick to compute."""
    return np.exp(-cdist(x, y, "sqeuclidean") / 2)


def system(goal, d, **keywords):
    """The action pushes the first state, and the others are idle."""
    return gym.make(
        "ControlAffineSDE-v0",
        drift=np.zeros_like,
        control_matrix=np.eye(d, 1),
        reward_rate=lambda s, a: goal(s[:, 0]) - 0.1 * a[:, 0] ** 2,
        **{"diffusion": 0.1, "dt": 0.1, "T": 1, "exp_noise": 0.3} | keywords,
    )


def test_a_narrow_goal_under_a_wide_start():
    env = system(lambda s: np.exp(-((s / 0.2) ** 2)), 1, x0_mean=[0.0], x0_std=1, beta=0)
    flow = learning_flow(env, rule="gradient", alpha=1, gradient_times=0)
    variances = 1 + (0.1**2 + 0.3**2) * 0.1 * np.arange(10)
    assert flow.returns == pytest.approx(np.mean((1 + 2 * variances / 0.2**2) ** -0.5), rel=0.005)


@pytest.mark.parametrize("d", [1, 2])
def test_a_constant_reward_is_not_refused_and_moves_nothing(d):
    env = system(lambda s: 0 * s + 1e4, d, x0_mean=np.ones(d), x0_std=0.3, beta=0)
    flow = learning_flow(env, rule="gradient", alpha=1, gradient_times=1, kernel=bell, paths=64)
    assert flow.returns == pytest.approx(1e4)
    assert flow.policy(1)(np.ones((1, d))) == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_a_step_is_solved_for_one_state_and_refused_for_two():
    def flow(d):
        env = system(lambda s: 1.0 * (s > 1.2), d, x0_mean=np.ones(d), x0_std=0)
        return env, learning_flow(env, rule="gradient", alpha=5, gradient_times=[0, 0.3])

    env, solved = flow(1)
    episodes = custom_envs.evaluate_policy(env, solved.policy(0.3), episodes=4000)
    assert solved.returns[1] == pytest.approx(episodes.mean, abs=4 * episodes.standard_error)
    assert solved.returns[1] > 1.2 * solved.returns[0]
    with pytest.raises(ValueError, match=r"fails its own check.*continuous"):
        flow(2)


def played(goal, policy, d, x0_std, exp_noise):
    """The mean undiscounted return of `system`, from Sobol points for the start and the noise."""
    normals = stats.qmc.MultivariateNormalQMC(np.zeros(11 * d), rng=1).random(2**15)
    of_the_start, *of_steps = np.split(normals, 11, axis=1)
    spreads = np.hypot(0.1, exp_noise * np.eye(d)[0]) * 0.1**0.5
    states, total = 1 + x0_std * of_the_start, 0.0
    for normal in of_steps:
        actions = policy(states)
        total += 0.1 * np.mean(goal(states[:, 0]) - 0.1 * actions[:, 0] ** 2)
        states = states + 0.1 * actions * np.eye(d)[0] + spreads * normal
    return total


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_a_drawn_flow_earns_what_it_claims_or_refuses(seed):
    rng = np.random.default_rng(seed)
    name, d = list(SHAPES)[seed % 3], 1 + seed % 2
    centre, width = rng.uniform(0.8, 1.3), np.exp(rng.uniform(np.log(0.05), np.log(0.5)))
    noises = {"x0_std": rng.choice([0, 0.3, 1, 2]), "exp_noise": rng.uniform(0.1, 0.5)}

    def goal(s):
        return SHAPES[name]((s - centre) / width)

    env = system(goal, d, x0_mean=np.ones(d), beta=0, u_max=np.inf, integrator="euler", **noises)
    try:
        flow = learning_flow(env, rule="gradient", alpha=1, gradient_times=[0, 0.3], kernel=bell)
    except ValueError:
        assert name == "step"
        return
    returns = [played(goal, flow.policy(moment), d, **noises) for moment in flow.gradient_times]
    assert flow.returns == pytest.approx(returns, rel=0.02)
