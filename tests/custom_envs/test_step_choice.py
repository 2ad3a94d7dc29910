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
    env = ControlAffineSDEEnv(lambda s: -0.5 * s, 1, 0.1, lambda s, a: 500 * first_square(s, a))
    assert (env.integrator, env.substeps) == ("euler", 1)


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


def test_a_stiff_state_that_no_trial_reached_is_still_stable():
    env = DoubleWellEnv(Sigma=0, exp_noise=0, u_max=np.inf)
    env.reset(options={"state": 40})
    expected = (1 - (1 - 40**-2) * np.exp(-8 * 0.02)) ** -0.5  # Bernoulli's equation
    assert env.step([0.0])[0].item() == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_a_drift_need_not_exist_beyond_an_exit():
    tank = ControlAffineSDEEnv(
        drift=lambda s: -3 * np.sqrt(s),
        control_matrix=1,
        reward_rate=lambda s, a: np.ones(len(s)),
        exits=lambda s: s[:, 0] <= 0,
        **CALM | {"beta": 0, "dt": 0.1},
    )
    assert tank.integrator == "runge-kutta"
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
    stiff = {"drift": lambda s: -100 * s, "control_matrix": 1, "diffusion": 1, "T": 0.2}
    env = ControlAffineSDEEnv(reward_rate=first_square, x0_mean=0, noise_dt=0.02 / 15, **stiff)
    assert env.substeps in (5, 15)


def test_a_coefficient_that_is_assigned_later_gets_the_step_that_it_needs():
    env = LQRdEnv(Sigma=0, exp_noise=0)
    env.A = np.array([[-150.0]])
    env.reset()
    assert env.step([0.0])[0].item() == pytest.approx(np.exp(-3))
    env.drift = lambda s: -50 * s
    assert env.step([0.0])[0].item() == pytest.approx(np.exp(-4), rel=0.01)
