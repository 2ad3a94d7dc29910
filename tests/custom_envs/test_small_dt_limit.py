"""The paper's Lemma 3.1 and section 7.1: what each exploration scheme becomes as dt falls."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline
from scipy.special import roots_hermitenorm

from custom_envs import ModulatedGainEnv

STEPS = np.array([0.04, 0.02, 0.01, 0.005])
POWERS = np.array([1, 2, 3])


def policy(s):
    return -np.tanh(s)


def order(errors):
    return np.polyfit(np.log(STEPS), np.log(np.abs(errors)), 1)[0]


def moments_of_the_scheme(exploration, dt):
    """E s(T)^p from s = 1, with quadrature nodes for the step's noise: no sampling error."""
    env = ModulatedGainEnv(exploration=exploration, dt=dt, integrator="euler")
    nodes, weights = roots_hermitenorm(6)
    normals, weights = (
        list(itertools.product(nodes, nodes)),
        np.kron(weights, weights) / (2 * np.pi),
    )
    grid = np.linspace(-4, 4, 161)
    state = np.repeat(grid, len(normals))[:, None]
    noise = np.tile(normals, (len(grid), 1))
    landing = env.simulator.step(state, env.system.clipped(policy(state)), noise, None)
    moments = grid[:, None] ** POWERS
    for _ in range(env.steps):
        moments = weights @ CubicSpline(grid, moments)(landing.reshape(len(grid), -1))
    return CubicSpline(grid, moments)(1.0)


@pytest.fixture(scope="module")
def moments_of_the_limit():
    """Kolmogorov's backward equation for equation 4's SDE, written out and solved in time."""
    s = np.linspace(-4, 4, 161)
    gain = 1 + np.tanh(s) / 2
    drift = (np.sin(2 * s) - s) / 2 + gain * policy(s)
    variance = (0.3 * gain) ** 2 + (0.2 * (1 + np.sin(s) / 2)) ** 2
    basis = CubicSpline(s, np.eye(len(s)))
    generator = drift[:, None] * basis(s, 1) + variance[:, None] / 2 * basis(s, 2)
    ends = [solve_ivp(lambda _, u: generator @ u, (0, 1), s**p, rtol=1e-9).y[:, -1] for p in POWERS]
    return CubicSpline(s, np.transpose(ends))(1.0)


@pytest.mark.parametrize("exploration", ["white", "merged"])
def test_moments_reach_the_same_limit_at_weak_order_1(exploration, moments_of_the_limit):
    moments = np.array([moments_of_the_scheme(exploration, dt) for dt in STEPS])
    assert order(moments - moments_of_the_limit) == pytest.approx([1, 1, 1], abs=0.05)
    assert 2 * moments[-1] - moments[-2] == pytest.approx(moments_of_the_limit, rel=1e-3)


@pytest.mark.parametrize("exploration", ["white", "merged"])
def test_the_envs_own_paths_have_those_moments(exploration):
    envs = gym.make_vec(
        "ModulatedGain-v0", 10_000, exploration=exploration, dt=0.04, integrator="euler"
    )
    state, _ = envs.reset(seed=0)
    for _ in range(25):
        state, *_ = envs.step(policy(state))
    powers = state.astype(float) ** POWERS
    errors = powers.mean(axis=0) - moments_of_the_scheme(exploration, 0.04)
    assert (np.abs(errors) < 3 * powers.std(axis=0) / 100).all()


def quadratic_variations(exploration, dt):
    envs = gym.make_vec(
        "ConstantDrift-v0", 2000, exploration=exploration, dt=dt, T=2, exp_noise=0.6
    )
    path = [envs.reset(seed=0)[0]]
    path += [envs.step(np.zeros((2000, 1)))[0] for _ in range(envs.system.steps)]
    return (np.diff(np.array(path, float), axis=0) ** 2).sum(axis=0)[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("exploration", ["white", "merged"])
def test_each_path_has_the_quadratic_variation_of_a_diffusion(exploration):
    limit = 0.6**2 * 0.5**2 * 2  # exp_noise^2 h^2 T
    variations = np.array([quadratic_variations(exploration, dt) for dt in STEPS])
    assert variations.mean(axis=1) == pytest.approx(limit, rel=0.02)
    # Path by path: a sum of T / dt squared normals has this spread, which vanishes with dt.
    assert variations.std(axis=1) == pytest.approx(limit * np.sqrt(STEPS), rel=0.06)


def test_under_wiener_exploration_the_quadratic_variation_vanishes():
    # E sum_k (g + h exp_noise W(t_k))^2 dt^2 = (g^2 T + h^2 exp_noise^2 T (T - dt) / 2) dt.
    means = np.array([quadratic_variations("wiener", dt).mean() for dt in STEPS])
    assert means == pytest.approx((0.02 + 0.09 * (2 - STEPS)) * STEPS, rel=0.08)
    assert order(means) == pytest.approx(1, abs=0.1)
