"""The noise of the Euler-Maruyama step, against closed forms."""

import gymnasium as gym
import numpy as np
import pytest

from custom_envs import LQRdEnv


def final_states(paths, **keywords):
    envs = gym.make_vec("LQRd-v1", paths, **keywords)
    envs.reset(seed=0)
    for _ in range(envs.system.steps):
        states = envs.step(np.zeros(envs.action_space.shape))[0]
    return states.astype(np.float64)


def exact_final_covariance(env):
    """s(T) is linear in the normal draws, so one path per draw, with that draw 1, gives it all."""
    channels = env.action_dim + env.state_dim
    impulses = np.eye(env.steps * channels).reshape(-1, env.steps, channels)
    state = np.zeros((len(impulses), env.simulator.state_size))
    action = np.zeros((len(impulses), env.action_dim))
    for step in range(env.steps):
        state = env.simulator.step(state, action, impulses[:, step], None)
    seen = env.simulator.observe(state)
    return seen.T @ seen


@pytest.mark.parametrize("exploration", ["white", "merged"])
@pytest.mark.parametrize(("dt", "variance"), [(0.02, 0.00159288), (0.002, 0.00158155)])
def test_exploration_variance_does_not_vanish_with_dt(exploration, dt, variance):
    # exp_noise^2 dt sum_k (1 - dt / 2)^(2 k), over the 1 / dt steps.
    keywords = {"Sigma": 0, "dt": dt, "exploration": exploration}
    assert exact_final_covariance(LQRdEnv(**keywords)).item() == pytest.approx(variance, abs=5e-9)
    # The sample variance of 10,000 paths has a relative standard error of 1.4%.
    assert final_states(10_000, **keywords).var() == pytest.approx(variance, rel=0.045)


def test_wiener_exploration_is_an_integrated_wiener_path():
    # s(T) = exp_noise dt sum_k W(t_k), whose variance is exp_noise^2 dt^3 sum_{j<K} j^2.
    keywords = {"A": 0, "Sigma": 0, "exploration": "wiener"}
    variance = 0.05**2 * 0.02**3 * sum(j**2 for j in range(50))
    assert exact_final_covariance(LQRdEnv(**keywords)).item() == pytest.approx(variance)
    assert final_states(10_000, **keywords).var() == pytest.approx(variance, rel=0.045)


@pytest.mark.parametrize("exploration", ["white", "merged"])
@pytest.mark.parametrize("Sigma", [[[0.3, 0.0], [0.5, 0.1]], [[0.0, 0.0], [0.0, 0.0]]])
def test_covariance_is_that_of_equation_4(exploration, Sigma):
    B, Sigma = np.array([[1.0], [-2.0]]), np.array(Sigma)
    env = LQRdEnv(A=0, B=B, Sigma=Sigma, exp_noise=0.4, T=2, dt=0.25, exploration=exploration)
    assert exact_final_covariance(env) == pytest.approx(2 * (0.4**2 * B @ B.T + Sigma @ Sigma.T))


def test_merged_noise_follows_coefficients_that_depend_on_the_state():
    class Multiplicative(LQRdEnv):
        def diffusion(self, state):
            return state[:, :, None]

    env = Multiplicative(A=0, exp_noise=3, dt=1, exploration="merged", integrator="euler")
    state, zero = np.array([[0.0], [4.0]]), np.zeros((2, 1))
    after = env.simulator.step(state, zero, np.ones((2, 2)), None)
    assert (after - state)[:, 0] == pytest.approx([3, 5])  # sqrt(3^2 + s^2)


@pytest.mark.parametrize("exploration", ["white", "wiener"])
def test_the_reported_noise_is_added_after_the_clip(exploration):
    env = LQRdEnv(A=0, B=2, Sigma=0, u_max=0.01, exp_noise=1, exploration=exploration)
    env.reset(seed=0)
    for _ in range(5):
        before, noise = env.state, env.step([100.0])[4]["exploration_noise"]
        assert env.state - before == pytest.approx(2 * (0.01 + noise) * 0.02)
    assert abs(noise) > 0.01


def test_merged_exploration_reports_no_noise():
    env = LQRdEnv(exploration="merged")
    env.reset()
    assert env.step([0.0])[4].keys() == {"time", "reward_action_gradient"}


def test_the_start_is_gaussian():
    starts, _ = gym.make_vec("LQRd-v1", 4000, x0_mean=[1, -2], x0_std=[0, 3]).reset(seed=0)
    assert starts.mean(axis=0) == pytest.approx([1, -2], abs=0.15)
    assert starts.std(axis=0) == pytest.approx([0, 3], rel=0.04)


def test_a_long_episode_never_repeats_its_noise():
    env = LQRdEnv(dt=1 / 5000)  # several blocks of draws
    env.reset(seed=0)
    assert len({env.step([0.0])[4]["exploration_noise"].item() for _ in range(5000)}) == 5000
