import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import solve_discrete_are
from scipy.optimize import minimize
from scipy.signal import fftconvolve

from custom_envs import ConstantDriftEnv, LQRdEnv, NoOracleError, evaluate_policy, optimal_control

NOISELESS = {"integrator": "euler", "Sigma": 0, "exp_noise": 0}


def curvature(oracle):
    """P of a two-state value -s'Ps at t = 0, by polarisation."""
    p11, p22, both = -oracle.value([[1, 0], [0, 1], [1, 1]], 0)
    p12 = (both - p11 - p22) / 2
    return np.array([[p11, p12], [p12, p22]])


@pytest.mark.parametrize("d", [1, 2, 32])
def test_the_papers_problem(d):
    oracle = optimal_control(gym.make("LQRd-v1", state_dim=d), beta=0.1)
    assert oracle.exact
    assert oracle.expected_return / d == pytest.approx(-13.93, abs=0.005)


@pytest.mark.parametrize("u_max", [np.inf, 1e300, 100])
def test_without_a_binding_clip_one_step_reaches_the_origin(u_max):
    # The first step costs Q dt; every later one Q dt times the variance of one step's noise.
    expected = -10 - 10 * 0.0125 * 0.02 * np.exp(-0.002 * np.arange(1, 50)).sum()
    oracle = optimal_control(LQRdEnv(u_max=u_max))  # R = 0
    assert oracle.expected_return == pytest.approx(expected, rel=1e-12)
    assert expected == pytest.approx(-10.12, abs=0.005)
    assert oracle.policy([[1.0]], 0).item() == pytest.approx(-0.99 / 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{"A": 2}, {"x0_mean": 0, "x0_std": 1}, {"dt": 0.002}])
def test_saturated_dead_beat_control_by_propagating_the_density(keywords):
    # With R = 0 the optimal step is a saturated push to 0. The law of s goes forwards under it,
    # as masses on a fine lattice, which shares nothing with the oracle's backward recursion.
    env = LQRdEnv(**keywords, integrator="euler")
    cell, dt, push = 2e-4, env.dt, 20 * env.dt
    s = np.arange(-35_000, 35_001) * cell
    std = max(env.x0_std.item(), 1e-6)
    mass = np.exp(-0.5 * ((s - env.x0_mean.item()) / std) ** 2)
    blur = np.exp(-0.5 * (np.arange(-600, 601) * cell) ** 2 / (0.0125 * dt))
    drifted = (1 + env.A.item() * dt) * s
    landing = (drifted - np.clip(drifted, -push, push) - s[0]) / cell
    left, share = landing.astype(int), landing % 1
    expected = 0.0
    for step in range(env.steps):
        mass /= mass.sum()
        expected -= np.exp(-0.1 * step * dt) * 500 * dt * mass @ s**2
        moved = np.bincount(left, mass * (1 - share), len(s))
        mass = fftconvolve(moved + np.bincount(left + 1, mass * share, len(s)), blur, "same")
    assert optimal_control(env).expected_return == pytest.approx(expected, rel=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"exploration": "merged", "B": -2, "x0_mean": -1},
        {"dt": 0.004},
        {"Q": 1, "R": 0.1, "Qf": 3, "u_max": 1, "x0_std": 0.5},
        {"Q": 0, "Qf": 1, "u_max": 1},
        {"Sigma": 3, "u_max": 0.5},
        {"A": 10, "T": 2},
        {"A": -70, "u_max": 2},
        {"state_dim": 3, "action_dim": 2},
        {"state_dim": 1, "action_dim": 2},
        {"A": [-1, 2], "B": [[0, 1], [3, 0]], "Sigma": [[1, 0], [1, 1]], "R": [0.5, 0]},
        {"A": [[0, 1], [-1, 0]], "B": [0, 1], "Q": 1, "R": 1, "Qf": 2, "x0_std": [0.3, 1]},
        {"A": [[0, 1], [-1, 0]], "B": np.ones((2, 2)), "u_max": np.inf},
    ],
)
def test_a_simulation_of_its_policy_agrees(keywords):
    env = LQRdEnv(**keywords)
    oracle = optimal_control(env, beta=0.7)
    simulated = evaluate_policy(env, oracle.policy, beta=0.7, episodes=3000)
    assert oracle.exact
    assert oracle.grid_error <= 1e-4 * abs(oracle.expected_return)
    assert abs(simulated.mean - oracle.expected_return) < 3 * simulated.standard_error


@given(
    A=st.floats(-2, 2),
    B=st.sampled_from([-2.0, 0.5, 1.0]),
    R=st.sampled_from([0.0, 0.01, 1.0]),
    Qf=st.sampled_from([0.0, 3.0]),
    start=st.floats(-3, 3),
    u_max=st.floats(0.2, 2),
)
def test_without_noise_it_equals_a_direct_optimisation_of_the_actions(A, B, R, Qf, start, u_max):
    def cost(actions):
        s, total = start, 0.0
        for step, a in enumerate(actions):
            total += np.exp(-0.05 * step) * (s**2 + R * a**2) * 0.1
            s += (A * s + B * a) * 0.1
        return total + np.exp(-0.05 * 9) * Qf * s**2

    tight = {"ftol": 1e-15, "gtol": 1e-10}
    best = minimize(cost, np.zeros(10), bounds=[(-u_max, u_max)] * 10, options=tight)
    env = LQRdEnv(A, B, 1, R, Qf, x0_mean=start, u_max=u_max, dt=0.1, **NOISELESS)
    assert -optimal_control(env, 0.5).expected_return == pytest.approx(best.fun, rel=2e-4, abs=1e-9)


@pytest.mark.slow
def test_an_optimum_of_zero_is_found():
    oracle = optimal_control(LQRdEnv(Q=0, Qf=1, u_max=0.8, **NOISELESS))
    assert oracle.expected_return == pytest.approx(0, abs=1e-7)


@pytest.mark.slow
def test_carex_1_1():
    # The Euler step's error is of first order in dt.
    problem = {"A": [[0, 1], [0, 0]], "B": [0, 1], "Q": [1, 2], "R": 1, "T": 12, **NOISELESS}
    coarse, fine = (curvature(optimal_control(LQRdEnv(dt=dt, **problem), 0)) for dt in (4e-3, 2e-3))
    assert fine == pytest.approx(np.array([[2, 1], [1, 2]]), rel=3e-3)
    assert 2 * fine - coarse == pytest.approx(np.array([[2, 1], [1, 2]]), rel=1e-5)


@pytest.mark.parametrize(
    ("A", "B", "Q", "R", "P"),
    [
        ([[2, -1], [1, 0]], [1, 0], [0, 1], 0, [[1, 0], [0, 1]]),
        ([[0, 1], [0, 0]], [0, 1], [[1, 2], [2, 4]], 1, [[1, 2], [2, 2 + 5**0.5]]),
    ],
    ids=["DAREX 1.1", "DAREX 1.3"],
)
def test_discrete_benchmarks(A, B, Q, R, P):
    oracle = optimal_control(LQRdEnv(A - np.eye(2), B, Q, R, dt=1, T=60, **NOISELESS), beta=0)
    assert oracle.exact
    assert curvature(oracle) == pytest.approx(np.array(P), abs=1e-10)


def test_a_long_discounted_horizon_matches_scipy():
    A, B, dt, beta = np.array([[0.3, 1], [-1, 0.1]]), np.array([[0.2], [1]]), 0.1, 0.4
    root = np.exp(-beta * dt / 2)  # a discount is a shrinking of the dynamics
    P = solve_discrete_are(root * (np.eye(2) + A * dt), root * B * dt, np.eye(2) * dt, [[0.5 * dt]])
    env = LQRdEnv(A, B, 1, 0.5, dt=dt, T=50, **NOISELESS)
    assert curvature(optimal_control(env, beta)) == pytest.approx(P, rel=1e-9)


def test_the_units_of_an_action_do_not_matter():
    problem = {"A": [[0, 1], [-1, 0]], "u_max": np.inf, "exp_noise": 0}
    usual = optimal_control(LQRdEnv(B=np.eye(2), **problem))
    rescaled = optimal_control(LQRdEnv(B=np.diag([1e6, 1e-6]), **problem))
    assert rescaled.expected_return == pytest.approx(usual.expected_return, rel=1e-9)


def test_three_coupled_states_with_an_active_clip_give_a_bound():
    env = LQRdEnv(A=np.eye(3, k=1), B=[0, 0, 1])
    oracle = optimal_control(env)
    simulated = evaluate_policy(env, oracle.policy, episodes=40)
    assert not oracle.exact
    assert simulated.mean == pytest.approx(oracle.bounds[0], abs=4 * simulated.standard_error)
    assert oracle.bounds[0] <= oracle.expected_return
    assert np.abs(oracle.policy([[1, 1, 1]], 0)).item() == pytest.approx(20, rel=1e-12)


def test_value_and_policy_at_later_times():
    env = LQRdEnv(Q=1, R=0.1, Qf=3, u_max=1)
    oracle, states = optimal_control(env), np.array([[2.0], [-0.3], [1e7]])
    remainder = optimal_control(LQRdEnv(Q=1, R=0.1, Qf=3, u_max=1, T=0.42))
    for t in (0.58, np.float32(0.58), 0.59):  # 0.58 / 0.02 is just under 29
        assert oracle.value(states, t) == pytest.approx(remainder.value(states, 0), rel=1e-3)
        assert oracle.policy(states, t) == pytest.approx(remainder.policy(states, 0), rel=1e-3)
    assert oracle.value(states, 1.0) == pytest.approx(-3 * states[:, 0] ** 2)
    assert oracle.value([[1], [1]], [0, 1]) == pytest.approx([oracle.expected_return, -3])
    with pytest.raises(ValueError, match=r"t must lie in \[0, 1.0\]"):
        oracle.value(states, 2)
    with pytest.raises(ValueError, match=r"s must have shape \(N, 1\)"):
        oracle.policy([1.0, 2.0], 0)


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{}, {"g": -2, "h": -1, "Sigma": 0.4, "x0_std": 0.5}])
def test_constant_drift_by_riccati_and_on_the_grid(keywords):
    env, states = ConstantDriftEnv(u_max=100, **keywords), [[0.5], [1.0]]
    riccati = optimal_control(env)
    env.terminal_reward = lambda s: np.zeros(len(s))  # no longer known to be quadratic
    grid = optimal_control(env)
    assert grid.method == "the grid"
    assert (riccati.exact, riccati.grid_error) == (True, 0)
    assert riccati.expected_return == pytest.approx(grid.expected_return, rel=1e-4)
    assert riccati.policy(states, 0.5) == pytest.approx(grid.policy(states, 0.5), rel=1e-3)
    assert riccati.value(states, 0.5) == pytest.approx(grid.value(states, 0.5), rel=1e-3)


def test_constant_drift_under_a_binding_clip():
    # The state cannot reach 0 in time and the control is free, so a = -u_max throughout.
    t = np.arange(50) * 0.02
    expected = -0.02 * np.exp(-0.1 * t) @ ((1 + (0.1 - 0.5) * t) ** 2 + 0.05**2 * t)
    oracle = optimal_control(ConstantDriftEnv(R=0, u_max=1, exp_noise=0.1))
    assert oracle.exact
    assert oracle.expected_return == pytest.approx(expected, rel=1e-4)


class Cubic(LQRdEnv):
    def drift(self, state):
        return -(state**3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: LQRdEnv(exploration="wiener"), "does not support 'wiener exploration'"),
        (lambda: gym.make("LQRd-v1", max_episode_steps=10), "max_episode_steps=10"),
        (lambda: gym.make_vec("LQRd-v1", 2, max_episode_steps=10), "max_episode_steps=10"),
        (lambda: gym.wrappers.NormalizeReward(gym.make("LQRd-v1")), "NormalizeReward"),
        (lambda: gym.make("Pendulum-v1"), "PendulumEnv is not a ControlAffineEnv"),
        (lambda: LQRdEnv(A=1e6, B=0, integrator="euler"), "overflows"),
    ],
)
def test_where_there_is_no_oracle_it_says_why(make, reason):
    with pytest.raises(NoOracleError, match=reason):
        optimal_control(make())
