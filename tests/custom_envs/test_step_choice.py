"""With no integrator named, an env simulates the SDE that the user wrote."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.integrate import quad, solve_ivp

from custom_envs import (
    ControlAffineSDEEnv,
    DoubleWellEnv,
    LQRdEnv,
    evaluate_policy,
    optimal_control,
)

FREE = {"Q": 1, "R": 0.1, "u_max": np.inf}
CALM = {"diffusion": 0, "exp_noise": 0}


def idle(env):
    return lambda s, t: np.zeros((len(s), env.unwrapped.action_dim))


def first_square(s, a):
    return -(s[:, 0] ** 2)


@pytest.mark.parametrize("d", [1, 32])
def test_the_papers_problem_keeps_its_single_euler_step(d):
    env = LQRdEnv(state_dim=d)
    assert (env.integrator, env.substeps) == ("euler", 1)


def test_it_does_so_also_when_it_is_given_as_functions():
    functions = lambda s: -0.5 * s, 1, 0.1, lambda s, a: 500 * first_square(s, a)
    returns = [
        evaluate_policy(ControlAffineSDEEnv(*functions, **step), lambda s, t: -30 * s).returns
        for step in ({}, {"integrator": "euler"})
    ]
    np.testing.assert_array_equal(*returns)


@pytest.mark.parametrize(
    ("plant", "optimum", "zero"),
    [
        ({"A": [[0, 1], [-100, -2.05]], "B": [0, 1], "T": 5}, -17.7, -24.4),
        ({"A": [[-1, 1], [0, -99]], "B": [0, 99]}, -0.504, -0.547),
    ],
)
def test_plants_that_euler_spoils_without_growing(plant, optimum, zero):
    env = LQRdEnv(**FREE | plant)
    assert optimal_control(env).expected_return == pytest.approx(optimum, rel=3e-3)
    assert evaluate_policy(env, idle(env), episodes=300).mean == pytest.approx(zero, rel=0.015)


def random_plant(seed):
    """Slow, stiff or oscillating modes, in a random basis, with costs of any weight."""
    rng = np.random.default_rng([2, seed])
    d = rng.integers(1, 6)
    modes = np.diag(-(10 ** rng.uniform(-2, 3, d)) * rng.choice([1, 1, 1, -0.003], d))
    if d > 1 and seed % 2:
        frequency = 10 ** rng.uniform(-0.5, 2)
        modes[:2, :2] = frequency * np.array([[-0.02, 1], [-1, -0.02]])
    basis = np.eye(d) + rng.normal(size=(d, d)) * rng.choice([0, 0.3])
    return {
        "A": basis @ modes @ np.linalg.inv(basis),
        "B": rng.normal(size=(d, rng.integers(1, d + 1))),
        "Q": 1,
        "R": 10 ** rng.uniform(-3, 1),
        "Qf": rng.choice([0, 5]),
        "x0_mean": rng.normal(size=d),
        "u_max": np.inf,
        "T": rng.choice([0.5, 1]),
    }


@pytest.mark.slow
def test_random_linear_plants_get_the_optimum_of_the_exact_step():
    steps = set()
    for plant in map(random_plant, range(100)):
        env, exact = LQRdEnv(**plant), LQRdEnv(**plant, integrator="exact")
        steps.add(env.integrator)
        if env.integrator != "exact":
            expected = optimal_control(exact).expected_return
            assert optimal_control(env).expected_return == pytest.approx(expected, rel=0.01)
    assert steps == {"euler", "exact"}


@pytest.mark.parametrize(
    ("force", "start"),
    [
        (lambda x, v: -100 * x**3 - 0.5 * v, [0, 5]),  # it has no stiffness where it starts
        (lambda x, v: 30 * (1 - x**2) * v - x, [1.1, 0]),  # Van der Pol's, with its sudden turn
        (lambda x, v: -400 * np.minimum(x, 0) - 10, [1, 0]),  # a ball that meets a springy floor
    ],
)
def test_a_calm_nonlinear_plant_follows_its_equation(force, start):
    def drift(s):
        return np.column_stack([s[:, 1], force(*s.T)])

    env = ControlAffineSDEEnv(drift, [0, 1], reward_rate=first_square, x0_mean=start, T=2, **CALM)
    times = 0.02 * np.arange(100)
    x = solve_ivp(lambda _, s: drift(s[None])[0], (0, 2), start, "LSODA", times, rtol=1e-9).y[0]
    expected = -0.02 * np.exp(-0.1 * times) @ x**2
    assert evaluate_policy(env, idle(env), episodes=1).mean == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_a_stiff_noisy_plant_has_the_variance_of_its_stationary_law():
    # For ds = -U'(s) dt + dw, that law has the density exp(-2 U).
    def density(s):
        return np.exp(-2 * (20 * s**2 + 500 * s**4))

    variance = quad(lambda s: s**2 * density(s), -1, 1)[0] / quad(density, -1, 1)[0]
    envs = gym.make_vec(
        "ControlAffineSDE-v0",
        20_000,
        drift=lambda s: -s * (40 + 2000 * s**2),
        control_matrix=0.1,
        diffusion=1,
        reward_rate=first_square,
        **{"x0_mean": 0, "exp_noise": 0, "T": 0.16},
    )
    envs.reset(seed=0)
    states = [envs.step(np.zeros((20_000, 1)))[0] for _ in range(8)]
    assert np.var(states[3:]) == pytest.approx(variance, rel=0.025)


def test_a_stiff_state_far_from_the_start_is_stable():
    env = DoubleWellEnv(Sigma=0, exp_noise=0, u_max=np.inf)
    env.reset(options={"state": 40})
    expected = (1 - (1 - 40**-2) * np.exp(-8 * 0.02)) ** -0.5  # Bernoulli's equation
    assert env.step([0.0])[0].item() == pytest.approx(expected, rel=0.02)


def test_a_drift_need_not_exist_beyond_an_exit():
    tank = ControlAffineSDEEnv(
        drift=lambda s: -3 * np.sqrt(s),
        control_matrix=1,
        reward_rate=lambda s, a: np.ones(len(s)),
        exits=lambda s: s[:, 0] <= 0,
        **CALM | {"beta": 0, "dt": 0.1},
    )
    assert evaluate_policy(tank, idle(tank), episodes=1).mean == pytest.approx(0.7)  # empty at 2/3


@pytest.mark.slow
def test_the_pendulums_optimum_is_that_of_its_equation():
    oracle = optimal_control(gym.make("StochasticPendulum-v0"))
    fine = gym.make("StochasticPendulum-v0", substeps=200)
    earned = evaluate_policy(fine, oracle.policy, episodes=1000)
    assert oracle.exact
    assert earned.mean == pytest.approx(oracle.expected_return, abs=4 * earned.standard_error)
    assert 0.37 < oracle.expected_return < 0.406  # what 20 Euler substeps, which add energy, give


def test_a_named_step_is_taken_as_named():
    for keywords, step in [
        ({"integrator": "euler"}, ("euler", 1)),
        ({"substeps": 1}, ("euler", 1)),
        ({"substeps": 3}, ("euler", 3)),
        ({"integrator": "runge-kutta", "substeps": 2}, ("runge-kutta", 2)),
    ]:
        env = DoubleWellEnv(**keywords)
        assert (env.integrator, env.substeps) == step


def test_the_chosen_substeps_fit_a_noise_dt():
    env = LQRdEnv(A=lambda t: -60 - t, T=0.2, noise_dt=0.02 / 15)
    assert env.substeps in (5, 15)


def test_a_coefficient_that_is_assigned_later_gets_the_step_that_it_needs():
    env = LQRdEnv(Sigma=0, exp_noise=0)
    env.A = np.array([[-150.0]])
    env.reset()
    assert env.step([0.0])[0].item() == pytest.approx(np.exp(-3))
    env.drift = lambda s: -50 * s
    assert env.step([0.0])[0].item() == pytest.approx(np.exp(-4), rel=0.01)


def test_a_wall_that_the_start_is_far_from_is_met_whatever_was_made_before():
    def final_state(k):
        def drift(s):
            return 3100 - k * np.maximum(s - 1000, 0)

        env = ControlAffineSDEEnv(drift, 1, reward_rate=first_square, x0_mean=0, **CALM)
        env.reset()
        return [env.step([0.0])[0].item() for _ in range(50)][-2:]

    assert final_state(0)[-1] == pytest.approx(3100)
    assert final_state(300) == pytest.approx([1000 + 3100 / 300] * 2, abs=0.1)


@pytest.mark.parametrize("far", [8, 300, 1e5])
def test_one_step_is_right_from_a_state_that_is_given_or_assigned(far):
    env = ControlAffineSDEEnv(lambda s: -(s**3), 1, reward_rate=first_square, x0_mean=0.1, **CALM)
    expected = (far**-2 + 2 * 0.02) ** -0.5
    env.reset(options={"state": [far]})
    assert env.step([0.0])[0].item() == pytest.approx(expected, rel=0.01)
    env.x0_mean = far
    env.reset()
    assert env.step([0.0])[0].item() == pytest.approx(expected, rel=0.01)


def test_an_edit_in_place_is_an_error():
    env = LQRdEnv()
    for array in (env.A, env.Qf, env.x0_mean, env.u_nominal):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = -150


def random_drift(rng, d):
    """A slow plant near 0, with springs, drag or walls that only far states meet."""
    A = rng.normal(size=(d, d)) * 10 ** rng.uniform(-1.5, 1)
    A = A - A.T - 10 ** rng.uniform(-1.5, 0.5) * np.eye(d)
    cubic, drag, wall = 10 ** rng.uniform(-2, [0.5, 1, 2.7]) * (rng.random(3) < 0.6)
    mixing = rng.normal(size=(d, d))

    def drift(s):
        beyond = s - s.clip(-4, 4)
        return s @ A.T - cubic * s**3 - drag * s * np.abs(s) - wall * beyond + np.sin(s @ mixing)

    return drift


@pytest.mark.parametrize("seed", range(30))
def test_a_random_plant_follows_its_equation_from_far_states(seed):
    rng = np.random.default_rng([3, seed])
    d = int(rng.integers(1, 5))
    drift = random_drift(rng, d)
    dt = 10 ** rng.uniform(-2.5, -1)
    settings = {"x0_mean": [0.1] * d, "dt": dt, "T": 20 * dt, **CALM}
    envs = gym.make_vec(
        "ControlAffineSDE-v0",
        4,
        drift=drift,
        control_matrix=1,
        reward_rate=first_square,
        **settings,
    )
    starts = rng.normal(size=(4, d)) * 10 ** rng.uniform(0, 1.5, (4, 1))
    actions = rng.uniform(-20, 20, (4, d))
    envs.reset(options={"state": starts})
    states = np.array([envs.step(actions)[0] for _ in range(20)])

    def rates(_, flat):
        return (drift(flat.reshape(4, d)) + actions).ravel()

    times = dt * np.arange(1, 21)
    fine = solve_ivp(rates, (0, times[-1]), starts.ravel(), "LSODA", times, rtol=1e-9, atol=1e-9)
    expected = fine.y.T.reshape(states.shape)
    sizes = np.maximum.accumulate(np.linalg.norm(expected, axis=2))
    assert (np.linalg.norm(states - expected, axis=2) <= 0.01 * sizes).all()


@pytest.mark.slow
@pytest.mark.parametrize(("growth", "volatility"), [(0.1, 0.2), (3, 0.5), (-4, 1.5)])
def test_noise_that_grows_with_the_state_has_the_law_of_geometric_brownian_motion(
    growth, volatility
):
    functions = {"drift": lambda s: growth * s, "diffusion": lambda s: volatility * s}
    envs = gym.make_vec(
        "ControlAffineSDE-v0",
        40_000,
        **functions | {"control_matrix": 1, "reward_rate": first_square},
        **{"exp_noise": 0, "dt": 0.05, "T": 0.1},
    )
    envs.reset(seed=0)
    logs = np.log([envs.step(np.zeros((40_000, 1)))[0] for _ in range(2)][-1])
    assert logs.mean() == pytest.approx((growth - volatility**2 / 2) * 0.1, abs=0.01)
    assert logs.std() == pytest.approx(volatility * 0.1**0.5, rel=0.02)
