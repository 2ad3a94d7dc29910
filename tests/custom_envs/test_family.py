"""The built-in nonlinear systems: their equations, keywords and known optima."""

import gymnasium as gym
import numpy as np
import pytest

from custom_envs import ModulatedGainEnv, evaluate_policy, optimal_control

NOISELESS = {"Sigma": 0, "exp_noise": 0}


@pytest.mark.parametrize(
    ("env_id", "state", "velocity", "rate", "terminal"),
    [
        ("ConstantDrift-v0", [3], [0.1 + 0.5 * 2], -9.4, lambda s: 0),
        ("ModulatedGain-v0", [0], [2], -0.4, lambda s: 0),
        ("DoubleWell-v0", [2], [-24 + 2], -2, lambda s: -((s[0] - 1) ** 2)),
        (
            "ConverseHJB-v0",
            [0.2, -1],
            [-1, -0.15 * np.pi - 0.05 - 4 + 6],
            -5,
            lambda s: -(s[0] ** 2) * (np.pi / 2 + np.arctan(5 * s[0])) - s[1] ** 2,
        ),
        ("StochasticPendulum-v0", [np.pi / 6, 3], [3, 4.9 - 0.03 + 2], 3**0.5 / 2, lambda s: 0),
    ],
)
def test_one_step_by_hand(env_id, state, velocity, rate, terminal):
    env = gym.make(env_id, dt=0.1, T=0.1, integrator="euler", **NOISELESS)
    env.reset(options={"state": state})
    observation, reward, *_ = env.step([2.0])
    expected = state + 0.1 * np.array(velocity)
    assert observation == pytest.approx(expected)
    assert reward == pytest.approx(0.1 * rate + terminal(expected))


def test_every_coefficient_of_the_modulated_gain_varies():
    env, s = ModulatedGainEnv(), np.linspace(0.8, 1.2, 5)[:, None]
    for coefficient in (env.drift, env.control_matrix, env.diffusion):
        assert np.abs(np.diff(coefficient(s).ravel())).min() > 1e-3
    assert env.control_matrix(np.linspace(-50, 50, 1001)[:, None]).min() >= 0.5


def test_the_pendulums_angle_wraps():
    env = gym.make("StochasticPendulum-v0", integrator="euler", **NOISELESS)
    assert env.reset(options={"state": [3 + 4 * np.pi, 10]})[0] == pytest.approx([3, 10])
    assert env.step([0.0])[0][0] == pytest.approx(3.4 - 2 * np.pi)


def test_the_pendulum_loses_only_the_energy_that_friction_takes():
    def energy(state):
        return state[1] ** 2 / 2 + 9.8 * (1 + np.cos(state[0]))

    env = gym.make("StochasticPendulum-v0", x0_mean=[np.pi - 0.3, 0], **NOISELESS)
    first, _ = env.reset()
    last = [env.step([0.0])[0] for _ in range(100)][-1]
    assert energy(last) / energy(first) == pytest.approx(np.exp(-0.01 * 4), rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "keywords", "optimum", "idle"),
    [  # From an independent prototype, whose grids were good to about 1%.
        ("LQRd-v1", {"A": 2}, -14.91, -5620),
        ("DoubleWell-v0", {}, -2.068, -3.04),
        ("ConverseHJB-v0", {}, -2.947, -61.7),
        ("StochasticPendulum-v0", {}, 0.564, -3.23),
    ],
)
def test_the_optimum_and_the_zero_policy_under_eulers_step(
    env_id, keywords, optimum, idle, shared_oracle
):
    env = gym.make(env_id, integrator="euler", **keywords)
    assert shared_oracle(env).expected_return == pytest.approx(optimum, rel=0.01)
    zero = evaluate_policy(env, lambda s, t: np.zeros((len(s), 1)), episodes=10_000)
    assert zero.mean == pytest.approx(idle, abs=0.003 * abs(idle) + 3 * zero.standard_error)


@pytest.mark.slow
def test_the_double_well_of_nuesken_and_richter():
    # 2.2427 is by finite differences, in continuous time.
    env = gym.make("DoubleWell-v0", dt=0.004, Sigma=1, exp_noise=0, integrator="euler")
    oracle = optimal_control(env, beta=0)
    assert oracle.expected_return == pytest.approx(-2.2427, rel=2e-3)
    early, late = oracle.policy([[-1], [-1]], [0, 0.99])[:, 0]
    assert late == pytest.approx(4, rel=0.1)  # the slope of the terminal reward
    assert early < late / 4


@pytest.mark.parametrize(
    ("env_id", "keywords", "message"),
    [
        ("DoubleWell-v0", {"k": -1}, "k must be"),
        ("DoubleWell-v0", {"state_dim": 2}, "state_dim is fixed at 1"),
        ("ConstantDrift-v0", {"g": [1, 2]}, "g must be a scalar"),
        ("ConverseHJB-v0", {"x0_mean": [1, 2, 3]}, r"x0_mean must .* shape \(2,\)"),
        ("StochasticPendulum-v0", {"periods": [0, None]}, "periods must be"),
    ],
)
def test_bad_keywords_are_named(env_id, keywords, message):
    with pytest.raises(ValueError, match=message):
        gym.make(env_id, **keywords)
