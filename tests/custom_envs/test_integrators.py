"""The integrators that a user can name, and `substeps`."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.integrate import quad_vec
from scipy.linalg import expm

import ct_theory
from custom_envs import (
    DoubleWellEnv,
    LQRdEnv,
    evaluate_policy,
    optimal_control,
)
from custom_envs.sde import Lockstep

FREE = {"Q": 1, "R": 0.1, "u_max": np.inf}
FAST_ACTUATOR = FREE | {"A": [[-1, 1], [0, -150]], "B": [0, 150]}
DAMPED_SPRING = FREE | {"A": [[0, 20], [-20, -0.2]], "B": [0, 1]}


def first_steps(action, count=20_000, **keywords):
    envs = gym.make_vec("LQRd-v1", count, **keywords)
    envs.reset(seed=0)
    return envs.step(np.full((count, 1), action))[0].astype(float)


def return_without_control(env):
    """By the moments of the SDE's own solution, with SciPy's quadrature for the noise."""
    F, G = np.hsplit(expm(np.block([[env.A, env.B], [np.zeros((1, 3))]]) * env.dt)[:2], [2])
    W = quad_vec(lambda t: 0.01 * expm(env.A * t) @ expm(env.A * t).T, 0, env.dt)[0]
    square, total = np.ones((2, 2)), 0.0
    for step in range(env.steps):
        total -= np.exp(-0.1 * step * env.dt) * np.trace(square) * env.dt
        square = F @ square @ F.T + W + 0.05**2 / env.dt * G @ G.T
    return total


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "optimum", "zero"),
    [(FAST_ACTUATOR, -0.520714, -0.561038), (DAMPED_SPRING, -0.900082, -1.751158)],
)
def test_a_stable_plant_that_euler_makes_unstable(plant, optimum, zero):
    env = gym.make("LQRd-v1", **plant).unwrapped
    assert env.integrator == "exact"
    oracle = optimal_control(env)
    assert oracle.exact
    assert oracle.expected_return == pytest.approx(optimum, abs=1e-6)
    assert return_without_control(env) == pytest.approx(zero, abs=1e-6)
    idle = evaluate_policy(env, lambda s, t: 0 * s[:, :1], episodes=4000)
    assert abs(idle.mean - zero) < 4 * idle.standard_error
    fine = optimal_control(LQRdEnv(substeps=500, **plant))
    assert fine.expected_return == pytest.approx(optimum, rel=0.01)


@pytest.mark.parametrize("exploration", ["white", "merged"])
@pytest.mark.parametrize("rate", [0.5, 150, 1e12])
def test_the_exact_step_is_that_of_ornstein_and_uhlenbeck(rate, exploration):
    decay = np.exp(-rate * 0.02)
    variance = (1 - decay) ** 2 * 0.05**2 / 0.02 + (1 - decay**2) / 2
    plant = {"A": -rate, "B": rate, "Sigma": rate**0.5, "exploration": exploration}
    states = first_steps(3.0, integrator="exact", **plant)
    assert states.mean() == pytest.approx(decay + 3 * (1 - decay), abs=4 * (variance / 2e4) ** 0.5)
    assert states.var() == pytest.approx(variance, rel=0.04)


def test_the_exact_step_does_not_depend_on_the_units_of_the_states():
    units = np.array([1e-7, 1e7])
    A, B = np.array(DAMPED_SPRING["A"]), np.array(DAMPED_SPRING["B"])
    rescaled = {"A": units[:, None] * A / units, "B": units * B, "Q": units**-2}
    rescaled |= {"Sigma": 0.1 * units, "x0_mean": units}
    oracle = optimal_control(LQRdEnv(integrator="exact", **DAMPED_SPRING | rescaled))
    assert oracle.expected_return == pytest.approx(-0.900082, abs=1e-6)


def test_a_seed_gives_nearly_one_path_under_both_integrators():
    plant = {"A": [[0, 0.1], [-0.1, -1]], "B": [0, 1], "Sigma": [[0, 1], [2, 1]], "count": 50}
    assert first_steps(1.0, integrator="exact", **plant) == pytest.approx(
        first_steps(1.0, integrator="euler", **plant), abs=0.02
    )


def test_substeps_hold_the_action_and_its_noise_and_pay_one_reward():
    env = DoubleWellEnv(substeps=5, Sigma=0, x0_mean=0.3, dt=0.1)
    env.reset(seed=0)
    _, reward, *_, info = env.step([2.0])
    s = 0.3
    for _ in range(5):
        s += (-4 * s * (s**2 - 1) + 2 + info["exploration_noise"].item()) * 0.02
    assert (env.state.item(), reward) == pytest.approx((s, -0.2), rel=1e-12)


def test_substeps_each_draw_their_own_noise():
    variance = 0.02 / 8 * sum((1 - 50 * 0.02 / 8) ** (2 * k) for k in range(8))
    states = first_steps(0.0, A=-50, Sigma=1, exp_noise=0, substeps=8)
    assert states.var() == pytest.approx(variance, rel=0.04)


@pytest.mark.parametrize("exploration", ["white", "merged", "wiener"])
@pytest.mark.parametrize(
    "step",
    [{"integrator": "exact"}, {"integrator": "runge-kutta"}, {"substeps": 3}, {"substeps": 2100}],
)
def test_the_env_its_vector_and_the_agents_batch_agree(step, exploration):
    keywords = FAST_ACTUATOR | step | {"exploration": exploration, "T": 0.06}
    env, envs = LQRdEnv(**keywords), gym.make_vec("LQRd-v1", 2, **keywords)
    batch = Lockstep(env.simulator, 2)
    env.reset(seed=8), envs.reset(seed=7), batch.reset([7, 8])
    for action in (1.0, -2.0, 0.5):
        single, *_, info = env.step([action])
        assert (envs.step(np.full((2, 1), action))[0][1] == single).all()
        assert (batch.advance(np.full((2, 1), action))[1] == env.state).all()
    assert batch.outcomes(0)[1].keys() == info.keys()
    assert ("exploration_noise" in info) == (exploration != "merged")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DoubleWellEnv(integrator="exact"), "linear dynamics.*leave the integrator out"),
        (lambda: LQRdEnv(integrator="rk4"), "integrator must be one of"),
        (lambda: LQRdEnv(integrator="exact", substeps=2), "leave it out"),
        (lambda: LQRdEnv(substeps=0), "substeps must be an integer from 1 to 10,000"),
        (lambda: LQRdEnv(A=1e9, integrator="exact"), r"exp\(A dt\) overflows"),
    ],
)
def test_what_cannot_be_integrated_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_exact_step_follows_an_edit_to_the_matrices_and_refuses_one_to_the_drift():
    env = LQRdEnv(integrator="exact", Sigma=0, exp_noise=0)
    env.reset()
    with pytest.raises(ValueError, match="read-only"):
        env.A[0, 0] = -100
    env.A = -100
    assert env.step([0.0])[0].item() == pytest.approx(np.exp(-2))
    with pytest.raises(ValueError, match="leave the integrator out"):
        env.drift = np.sin


@pytest.mark.parametrize("step", [{"integrator": "exact"}, {"substeps": 2}])
def test_the_theory_refuses_an_integrator_that_it_does_not_cover(step):
    with pytest.raises(ValueError, match="covers integrator='euler' with substeps=1"):
        ct_theory.play(LQRdEnv(**step), lambda s: s[:, 0], seed=0)
    with pytest.raises(ValueError, match="covers integrator='euler'"):
        ct_theory.value_residual(LQRdEnv(**step), lambda s, t: s[:, 0], lambda s, t: s, [[1]], 0)
