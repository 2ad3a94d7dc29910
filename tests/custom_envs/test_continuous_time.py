import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from custom_envs import ContinuousTime, evaluate_policy


def test_the_env_gets_the_action_and_the_reported_noise_clipped_together():
    wrapped, bare = ContinuousTime(gym.make("Pendulum-v1"), exp_noise=0.3), gym.make("Pendulum-v1")
    np.testing.assert_array_equal(wrapped.reset(seed=3)[0], bare.reset(seed=3)[0])
    noises = []
    for step, action in enumerate(np.linspace(-4, 4, 200), start=1):
        state, reward, terminated, truncated, info = wrapped.step([action])
        expected = bare.step(np.clip(action + info["exploration_noise"], -2, 2).astype(np.float32))
        np.testing.assert_array_equal(state, expected[0])
        assert (reward, terminated, truncated) == expected[1:4]
        assert info["time"] == pytest.approx(0.05 * step)
        noises.append(info["exploration_noise"])
    assert (wrapped.dt, wrapped.T, truncated) == (0.05, 10, True)
    assert np.std(noises) == pytest.approx(0.3 / 0.05**0.5, rel=0.15)


@pytest.mark.filterwarnings("ignore:.*(unwrapped version|symmetric and normalized)")
def test_it_follows_gymnasiums_conventions_and_is_made_again_from_its_spec():
    env = ContinuousTime(gym.make("MountainCarContinuous-v0"), dt=0.1, T=2)
    check_env(env, skip_render_check=True)
    again = gym.make(env.spec)
    assert (again.dt, again.steps) == (0.1, 20)
    assert again.exp_noise == pytest.approx(0.4 * 0.1**0.5)  # a fifth of the range [-1, 1]


def test_spaces_of_any_shape_are_flattened():
    class Grid(gym.Env):
        observation_space = action_space = gym.spaces.Box(-9, 9, (2, 3))

        def reset(self, *, seed=None, options=None):
            return np.zeros((2, 3), np.float32), {}

        def step(self, action):
            assert self.action_space.contains(action)
            return action, 0.0, False, False, {}

    env = ContinuousTime(Grid(), dt=0.5, T=1, exp_noise=0)
    assert env.reset()[0].shape == env.action_space.shape == (6,)
    steps = [env.step(np.arange(6)) for _ in range(2)]
    assert steps[0][0].tolist() == list(range(6))
    assert [step[3] for step in steps] == [False, True]


@pytest.mark.parametrize(
    ("env_id", "keywords", "message"),
    [
        ("MountainCarContinuous-v0", {}, "no attribute dt"),
        ("Pendulum-v1", {"dt": 0.01}, "its own dt = 0.05"),
        ("Pendulum-v1", {"T": 20}, "stops after 200"),
        ("Pendulum-v1", {"exp_noise": -1}, "exp_noise"),
        ("CartPole-v1", {"dt": 0.02}, "action space must be a Box"),
        ("LQRd-v1", {}, "already has exploration noise"),
    ],
)
def test_what_it_cannot_do_is_named(env_id, keywords, message):
    with pytest.raises(ValueError, match=message):
        ContinuousTime(gym.make(env_id), **keywords)


def test_copies_give_the_evaluation_that_one_env_gives():
    def make():
        return ContinuousTime(gym.make("Pendulum-v1"), T=0.5)

    one, copies = (
        evaluate_policy(envs, lambda s, t: -s[:, 2:] + t, beta=0.0, episodes=5)
        for envs in (make(), [make(), make(), make()])
    )
    np.testing.assert_array_equal(one.returns, copies.returns)
    np.testing.assert_allclose(copies.sums, copies.returns)
