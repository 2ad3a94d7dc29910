"""The grid oracle on users' own functions, against closed forms."""

import numpy as np
import pytest
from scipy.interpolate import interp1d
from scipy.linalg import expm

from custom_envs import (
    ControlAffineSDEEnv,
    DoubleWellEnv,
    LQRdEnv,
    NoOracleError,
    evaluate_policy,
    optimal_control,
)
from custom_envs.oracles.grid import grid_offer
from custom_envs.oracles.meter import Meter


def everywhere(matrix):
    return lambda s: np.tile(np.atleast_2d(matrix), (len(s), 1, 1))


def scalar_system(**changes):
    plain = {"drift": np.zeros_like, "control_matrix": everywhere(1), "diffusion": everywhere(0.1)}
    plain["reward_rate"] = lambda s, a: -(s**2 + 0.1 * a**2)[:, 0]
    return ControlAffineSDEEnv(**plain | changes)


def as_functions(env):
    """The same problem, with nothing to show that it is linear."""
    functions = env.drift, env.control_matrix, env.diffusion, env.reward_rate, env.terminal_reward
    names = "state_dim", "action_dim", "dt", "T", "x0_mean", "x0_std", "u_max", "exp_noise"
    names += ("substeps",) if env.integrator == "euler" else ()
    return ControlAffineSDEEnv(*functions, **{name: getattr(env, name) for name in names})


FREE = {"Q": 1, "R": 0.1, "u_max": np.inf}
LINEAR_PROBLEMS = {
    "the paper's": {},
    "unstable": {"A": 2},
    "dead-beat": {"u_max": np.inf},
    "a step far shorter than a cell": FREE | {"dt": 0.001, "T": 0.5},
    "a wide start": FREE | {"x0_mean": 0, "x0_std": 30, "Qf": 2},
    "tiny states": FREE | {"x0_mean": 1e-5, "Sigma": 1e-6, "exp_noise": 1e-6},
    "huge states": FREE | {"x0_mean": 1e6, "Sigma": 1e5},
    "other units for the action": FREE | {"B": 1e-4, "R": 1e-9},
    "no noise": FREE | {"Sigma": 0, "exp_noise": 0},
    "two actions": FREE | {"B": [[1, -2]], "R": [[1, 0.5], [0.5, 1]]},
    "CAREX 1.1": FREE | {"A": [[0, 1], [0, 0]], "B": [0, 1], "Q": [1, 2], "R": 1, "x0_std": 1},
    "two states and actions": FREE | {"A": [[0, 2], [-1, 0]], "Sigma": [[1, 0], [1, 1]], "dt": 0.1},
}


@pytest.mark.slow
@pytest.mark.parametrize("keywords", LINEAR_PROBLEMS.values(), ids=LINEAR_PROBLEMS)
def test_a_linear_problem_as_functions(keywords):
    env = LQRdEnv(**keywords, integrator="euler")
    grid, known = optimal_control(as_functions(env)), optimal_control(env)
    assert known.exact
    assert grid.expected_return == pytest.approx(known.expected_return, rel=1e-3)
    states, t = np.outer([0.6, 1], env.x0_mean + env.x0_std), env.T / 4
    assert grid.value(states, t) == pytest.approx(known.value(states, t), rel=0.01)
    assert grid.policy(states, t) == pytest.approx(known.policy(states, t), rel=0.01)


@pytest.mark.slow
def test_the_converse_hjb_problem_as_functions():
    # Primbs (1999): the cost-to-go is s1^2 w + s2^2, plus (3 exp_noise)^2 per unit of time.
    def w(s):
        return np.pi / 2 + np.arctan(5 * s[:, 0])

    def drift(s):
        s1, s2 = s.T
        return np.column_stack([s2, -s1 * w(s) - 5 * s1**2 / (2 * (1 + 25 * s1**2)) + 4 * s2])

    def cost_to_go(s):
        return s[:, 0] ** 2 * w(s) + s[:, 1] ** 2

    env = ControlAffineSDEEnv(
        *(drift, everywhere([[0], [3]]), everywhere(np.zeros((2, 2)))),
        *(lambda s, a: -(s[:, 1] ** 2 + a[:, 0] ** 2), lambda s: -cost_to_go(s)),
        **{"x0_mean": [0, 0], "x0_std": 1, "u_max": np.inf, "exp_noise": 0.3},
        **{"action_dim": 1, "dt": 0.002, "T": 0.5, "integrator": "euler"},
    )
    oracle, states = optimal_control(env, beta=0), np.array([[1, 1], [-1, 0.5], [0.3, -2]])
    assert -oracle.expected_return == pytest.approx(np.pi / 2 + 1 + 0.81 * 0.5, rel=0.005)
    assert -oracle.value(states, 0.2) == pytest.approx(cost_to_go(states) + 0.81 * 0.3, rel=0.01)
    assert oracle.policy(states, 0.2)[:, 0] == pytest.approx(-3 * states[:, 1], rel=0.01)


@pytest.mark.slow
def test_noise_that_depends_on_the_state():
    # For ds = (0.2 s + a) dt + 0.5 s dw, the cost-to-go is P s^2, with a recursion for P.
    env = scalar_system(
        drift=lambda s: 0.2 * s,
        diffusion=lambda s: 0.5 * s[..., None],
        exp_noise=0,
        integrator="euler",
    )
    P, dt, F = 0.0, 0.02, 1 + 0.2 * 0.02
    for _ in range(50):
        P = dt + P * (F**2 + 0.25 * dt) - (P * F * dt) ** 2 / (0.1 * dt + P * dt**2)
    assert optimal_control(env, beta=0).expected_return == pytest.approx(-P, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("start", [2.5, np.pi, -3.0])
def test_a_periodic_coordinate(start):
    # With unit noise and cost a^2 / 2, exp(V) solves a linear heat equation (Hopf and Cole). On
    # the circle that is a matrix exponential in the Fourier modes.
    modes = np.arange(-20, 21)
    generator = np.diag(-(modes**2) / 2) + np.eye(41, k=1) + np.eye(41, k=-1)  # + 2 cos(s)
    expected = np.log((np.exp(1j * modes * start) @ expm(generator)[:, 20]).real)
    returns = []
    for dt in (0.02, 0.01):
        env = scalar_system(
            diffusion=everywhere(1),
            reward_rate=lambda s, a: (2 * np.cos(s) - a**2 / 2)[:, 0],
            **{"periods": 2 * np.pi, "x0_mean": start, "exp_noise": 0, "dt": dt},
        )
        returns.append((oracle := optimal_control(env, beta=0)).expected_return)
    assert 2 * returns[1] - returns[0] == pytest.approx(expected, abs=1e-3)  # to second order in dt
    assert oracle.value([[1 - 6 * np.pi]], 0.5) == pytest.approx(oracle.value([[1]], 0.5))


@pytest.mark.slow
def test_a_reward_that_no_idle_path_sees_is_found():
    # Without noise: full speed for 20 steps, then a rate of 1 at s = 8.
    def reward_rate(s, a):
        return np.exp(-4 * (s[:, 0] - 8) ** 2)

    env = scalar_system(reward_rate=reward_rate, diffusion=everywhere(0), exp_noise=0, x0_mean=0)
    expected = 0.02 * reward_rate(np.minimum(0.4 * np.arange(50), 8)[:, None], None).sum()
    assert optimal_control(env, beta=0).expected_return == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_two_coupled_states_with_an_active_clip():
    problem = {"A": [[0, 1], [0, 0]], "B": [0, 1], "Q": [1, 0], "R": 0.001, "T": 5, "dt": 0.1}
    env = LQRdEnv(u_max=1, **problem)
    oracle = optimal_control(env)
    simulated = evaluate_policy(env, oracle.policy, episodes=3000)
    assert oracle.exact
    assert abs(simulated.mean - oracle.expected_return) < 3 * simulated.standard_error
    unclipped = optimal_control(LQRdEnv(u_max=np.inf, **problem))  # clipped, it brakes too late
    assert evaluate_policy(env, unclipped.policy, episodes=3000).mean < 1.05 * simulated.mean


@pytest.mark.slow
def test_a_changed_coefficient_is_never_solved_as_the_linear_one():
    patched = LQRdEnv(A=5, integrator="euler")
    patched.drift = lambda s: 2 * s
    assert optimal_control(patched).expected_return == pytest.approx(-14.91, abs=0.005)


@pytest.mark.slow
def test_beyond_its_range_the_policy_holds_and_the_value_refuses():
    oracle = optimal_control(scalar_system())
    low, high = oracle.state_range
    assert low < 0 < 1 < high
    assert oracle.policy([[1e9]], 0) == oracle.policy([high], 0) < 0
    with pytest.raises(ValueError, match="state_range"):
        oracle.value([[1e9]], 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"reward_rate": lambda s, a: s[:, 0], "u_max": np.inf}, "unbounded"),
        ({"drift": lambda s: s**3, "x0_mean": 3, "u_max": 1}, "runs away"),
        ({"drift": interp1d([0.9, 1.1], [1, -1])}, "on the grid.*drift failed"),
        ({"exploration": "wiener"}, "'wiener exploration'"),
    ],
)
def test_where_there_is_no_oracle_it_says_why(changes, reason):
    with pytest.raises(NoOracleError, match=reason):
        optimal_control(scalar_system(**changes))


@pytest.mark.slow
@pytest.mark.parametrize("slope", [1, 2.5])
def test_a_ridge_across_the_actions(slope):
    # Off the ridge a1 = slope a2 every action loses, so it is a linear problem in one action.
    def reward_rate(s, a):
        return -(s[:, 0] ** 2) - 10 * abs(a[:, 0] - slope * a[:, 1]) - 0.01 * (a**2).sum(axis=1)

    env = scalar_system(reward_rate=reward_rate, control_matrix=everywhere([1, 1]), action_dim=2)
    noise = {"Sigma": (0.1**2 + 2 * 0.05**2) ** 0.5, "exp_noise": 0}
    on_the_ridge = LQRdEnv(A=0, B=1 + slope, Q=1, R=0.01 * (1 + slope**2), **noise)
    expected = optimal_control(on_the_ridge).expected_return
    assert optimal_control(env).expected_return == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_small_goal_in_the_plane():
    env = ControlAffineSDEEnv(
        *(np.zeros_like, everywhere(np.eye(2)), everywhere(0.1 * np.eye(2))),
        lambda s, a: (np.linalg.norm(s - 1.5, axis=1) < 0.2) - 1e-4 * (a**2).sum(axis=1),
        x0_mean=[0, 0],
    )
    # At full speed the goal is four steps away, and the way there costs about 0.005.
    free_of_cost, oracle = 0.02 * np.exp(-0.002 * np.arange(4, 50)).sum(), optimal_control(env)
    assert oracle.expected_return == pytest.approx(free_of_cost - 0.005, abs=0.003)
    assert evaluate_policy(env, oracle.policy, episodes=100).mean > free_of_cost - 0.006


@pytest.mark.slow
def test_a_narrow_goal_that_only_the_end_pays_for():
    # The cheapest way to the near edge, at 3.9, costs 0.01 * 3.9^2, and the noise a little more.
    env = scalar_system(
        reward_rate=lambda s, a: -0.01 * a[:, 0] ** 2,
        terminal_reward=lambda s: abs(s[:, 0] + 4) < 0.1,
        x0_mean=0,
    )
    assert 1 - 0.01 * 4.1**2 < optimal_control(env, beta=0).expected_return < 1 - 0.01 * 3.9**2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constant", "length", "force", "value"),
    [(1000, 1, 1, 1), (0, 1e4, 1e-3, 1e-6), (-1e6, 1e-5, 1e4, 1e7)],
)
def test_a_second_well_is_found_whatever_the_constant_and_the_units(constant, length, force, value):
    def reward_rate(s, a):
        s, a = s[:, 0] / length, a[:, 0] / force
        return value * (constant + np.exp(-(s**2)) + 4 * np.exp(-4 * (s - 3) ** 2) - 0.001 * a**2)

    env = scalar_system(
        **{"control_matrix": everywhere(length / force), "diffusion": everywhere(0.1 * length)},
        **{"reward_rate": reward_rate, "x0_mean": 0, "u_max": 20 * force, "exp_noise": force / 20},
    )
    oracle, worth = optimal_control(env), 0.02 * np.exp(-0.002 * np.arange(50)).sum()
    assert oracle.expected_return / value - constant * worth == pytest.approx(3.2554, abs=1e-4)
    assert oracle.policy([[0]], 0).item() == pytest.approx(20 * force)


@pytest.mark.slow
@pytest.mark.parametrize("step", [{"substeps": 7}, {"integrator": "exact"}])
def test_the_grid_takes_the_envs_own_integrator(step):
    env = LQRdEnv(A=-40, B=40, Q=1, R=0.1, Sigma=3, u_max=np.inf, dt=0.1, **step)
    expected = optimal_control(env).expected_return
    env.terminal_reward = lambda s: np.zeros(len(s))  # no longer known to be quadratic
    oracle = optimal_control(env)
    assert (oracle.method, oracle.expected_return) == (
        "the grid",
        pytest.approx(expected, rel=1e-4),
    )
    if "substeps" in step:
        unseen = optimal_control(as_functions(env))
        # Control gains too little here for a sample to confirm the claim, which is still right.
        assert unseen.expected_return == pytest.approx(expected, abs=2 * unseen.grid_error)
        offer = grid_offer(Meter(as_functions(env).simulator), 0.1, 10, lambda s, _: 0 * s)
        assert offer.claim == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_substeps_of_a_nonlinear_drift_against_a_simulation():
    env = DoubleWellEnv(substeps=5, dt=0.05)
    oracle = optimal_control(env)
    simulated = evaluate_policy(env, oracle.policy, episodes=20_000)
    assert abs(simulated.mean - oracle.expected_return) < 3 * simulated.standard_error
