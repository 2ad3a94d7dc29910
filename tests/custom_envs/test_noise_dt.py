import gymnasium as gym
import numpy as np
import pytest

from custom_envs.sde import Lockstep


def brownian(episodes=1, **keywords):
    """With no drift and no action, the state sums the noise: its values at t = 0.1, 0.2, ..."""
    env = gym.make("LQRd-v1", **{"A": 0, "T": 0.4, "noise_dt": 0.005, "state_dim": 2} | keywords)
    for episode in range(episodes):
        states, ended = [env.reset(seed=None if episode else 7)[0]], False
        while not ended:
            state, _, ended, *_ = env.step(np.zeros(2))
            states.append(state)
    return np.array(states[:: round(0.1 / keywords["dt"])])


@pytest.mark.parametrize("source", [{"Sigma": 0, "exp_noise": 1}, {"Sigma": 1, "exp_noise": 0}])
@pytest.mark.parametrize(
    "step", [{"dt": 0.1}, {"dt": 0.02, "substeps": 2}, {"dt": 0.05, "integrator": "exact"}]
)
def test_a_seed_is_one_brownian_path_at_every_dt(source, step):
    fine = brownian(dt=0.005, noise_dt=None, **source)
    assert np.ptp(fine) > 0.3
    np.testing.assert_allclose(brownian(**step, **source), fine, atol=1e-6)


def test_later_episodes_of_a_long_horizon_are_shared_too():
    paths = [brownian(episodes=2, dt=dt, T=5.5) for dt in (0.005, 0.1)]
    np.testing.assert_allclose(*paths, atol=1e-6)


def test_agents_meet_the_noise_of_the_env():
    keywords = {"noise_dt": 0.004, "x0_std": 1}
    envs = gym.make_vec("ConverseHJB-v0", 2, dt=0.02, **keywords)
    batch = Lockstep(envs.single_env.simulator, 2)
    np.testing.assert_allclose(batch.reset([3, 4]), envs.reset(seed=3)[0], rtol=1e-6)
    for _ in range(5):
        actions = np.ones((2, 1))
        np.testing.assert_allclose(batch.advance(actions), envs.step(actions)[0], rtol=1e-6)


@pytest.mark.parametrize(
    "keywords",
    [
        {"noise_dt": 0.003},
        {"noise_dt": 0.04},
        {"noise_dt": 0.01, "substeps": 3},
        {"noise_dt": 1e-12},
        {"noise_dt": 0},
    ],
)
def test_a_grid_that_does_not_fit_is_refused(keywords):
    with pytest.raises(ValueError, match="noise_dt"):
        gym.make("LQRd-v1", **keywords)
