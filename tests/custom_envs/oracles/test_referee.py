"""Problems on which a single method misleads or fails. The referee must still be right."""

import numpy as np
import pytest
from scipy.linalg import expm, solve_discrete_are

from custom_envs import (
    ControlAffineSDEEnv,
    LQRdEnv,
    NoOracleError,
    evaluate_policy,
    optimal_control,
)

CALM = {"diffusion": 0, "exp_noise": 0}


def system(**keywords):
    return ControlAffineSDEEnv(**{"drift": np.zeros_like, "control_matrix": 1} | keywords)


def earned(env, policy, episodes=1):
    return evaluate_policy(env, policy, episodes=episodes).mean


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "keywords", "optimum"),
    [
        (
            (9e-7, 2.5e-6, 1000),
            {"x0_mean": 1e6, "u_min": 0, "u_max": 1e6, "dt": 0.125, "T": 5},
            -1_564_775,
        ),
        ((1, 0.1, 1e4), {}, -0.32752),
    ],
)
def test_a_steep_terminal_cost(weights, keywords, optimum):
    Q, R, Qf = weights
    env = system(
        control_matrix=-1,
        reward_rate=lambda s, a: -(Q * s**2 + R * a**2)[:, 0],
        terminal_reward=lambda s: -Qf * s[:, 0] ** 2,
        beta=0,
        **CALM | keywords,
    )
    oracle = optimal_control(env)
    assert oracle.expected_return == pytest.approx(optimum, rel=2e-5)
    assert earned(env, oracle.policy) == pytest.approx(optimum, rel=2e-5)


@pytest.mark.slow
def test_the_least_time_to_a_target():
    outside = {"reward_rate": lambda s, a: -1.0 * (np.abs(s[:, 0]) > 0.1)}
    env = system(x0_mean=0.73, u_max=1, T=2, beta=0, **CALM | outside)
    assert optimal_control(env).expected_return == pytest.approx(-0.64)  # 32 steps at full speed


@pytest.mark.slow
def test_a_goal_off_the_axis_on_which_a_calm_state_starts():
    goal = np.array([1.37, 0.71])

    def reward_rate(s, a):
        bonus = 10 * (np.linalg.norm(s - goal, axis=1) < 0.25)
        return bonus - 0.1 * (s**2).sum(axis=1) - 0.01 * (a**2).sum(axis=1)

    env = system(reward_rate=reward_rate, x0_mean=[0.2, 0], u_max=5, dt=0.1, **CALM)
    assert optimal_control(env).expected_return >= earned(env, lambda s, t: (goal - s) / 0.1) > 7.29


@pytest.mark.slow
def test_a_claim_that_the_zero_policy_beats_is_not_exact():
    env = system(
        drift=lambda s: -4 * np.tanh(10 * s),
        diffusion=1,
        reward_rate=lambda s, a: -(s**2 + 0.1 * a**2)[:, 0],
        **{"x0_mean": 0, "dt": 0.1, "T": 0.5, "substeps": 4, "u_max": 3},
    )
    oracle = optimal_control(env)
    assert oracle.kind == "best_known"
    assert oracle.expected_return > -0.0182


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cost", "start", "optimum"),
    [(lambda s: s**4, 0, -0.257), (lambda s: np.maximum(np.abs(s) - 0.5, 0), 1, -0.821)],
)
def test_a_cost_that_is_flat_along_the_calm_path(cost, start, optimum):
    env = system(
        reward_rate=lambda s, a: -(cost(s) + 0.1 * a**2).sum(axis=1),
        **{"diffusion": 0.5, "x0_mean": [start] * 3, "dt": 0.05, "T": 3},
    )
    assert optimal_control(env).expected_return == pytest.approx(optimum, rel=0.03)


@pytest.mark.slow
def test_the_reactor_gets_at_least_what_a_clipped_lqr_earns():
    def drift(s):
        c, T = s.T
        rate = 7.2e10 * np.exp(-8750 / T) * c
        return np.column_stack([1 - c - rate, 350 - T + 209.2 * rate - 2.092 * T])

    point = np.array([0.5, 350])
    env = system(
        drift=drift,
        control_matrix=[0, 2.092],
        diffusion=[0.005, 0.3],
        reward_rate=lambda s, a: -((s - point) ** 2 @ [100, 1] + 0.1 * (a[:, 0] - 300) ** 2),
        **{"x0_mean": point, "x0_std": [0.01, 0.7], "u_min": 295, "u_max": 305},
        **{"dt": 0.04, "T": 2, "exp_noise": 0.2},
    )
    A = (drift(point + 1e-5 * np.eye(2)) - drift(point - 1e-5 * np.eye(2))).T / 2e-5
    F, G = np.hsplit(expm(0.04 * np.block([[A, np.c_[[0, 2.092]]], [np.zeros(3)]]))[:2], [2])
    P = solve_discrete_are(F, G, np.diag([100.0, 1]), [[0.1]])
    gain = np.linalg.solve(0.1 + G.T @ P @ G, G.T @ P @ F)
    lqr = evaluate_policy(env, lambda s, t: 300 - (s - point) @ gain.T, episodes=500)
    oracle = optimal_control(env)
    assert earned(env, oracle.policy, 500) >= lqr.mean
    assert oracle.expected_return >= lqr.mean - 3 * lqr.standard_error


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{"state_dim": 40, "dt": 0.1}, {"dt": 5e-5}])
def test_a_problem_too_large_for_one_method_is_left_to_the_others(keywords):
    env = system(
        reward_rate=lambda s, a: -(s**2 + 0.1 * a**2).sum(axis=1), diffusion=0.1, **keywords
    )
    known = optimal_control(LQRdEnv(A=0, Q=1, R=0.1, **keywords | {"dt": max(env.dt, 1e-3)}))
    oracle = optimal_control(env)
    assert oracle.kind == "best_known"
    assert oracle.expected_return == pytest.approx(known.expected_return, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("is_known_to_be_linear", [True, False])
def test_a_continuing_cost_that_outgrows_the_discount_has_no_yardstick(is_known_to_be_linear):
    env = LQRdEnv(A=1, B=0, continuing=True, beta=1, dt=0.1)
    if not is_known_to_be_linear:
        env.drift = np.positive
    with pytest.raises(NoOracleError, match="as fast as the discount"):
        optimal_control(env)


def test_a_users_poor_policy_does_not_set_the_yardstick():
    env = system(
        reward_rate=lambda s, a: -(s**2 + 0.1 * a**2)[:, 0],
        optimal_policy=lambda s, t: -0.1 * s,
        **{"diffusion": 0.1, "dt": 0.1},
    )
    known = optimal_control(LQRdEnv(A=0, Q=1, R=0.1, dt=0.1))
    assert optimal_control(env).expected_return == pytest.approx(known.expected_return, rel=1e-3)
