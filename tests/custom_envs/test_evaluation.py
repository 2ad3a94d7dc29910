import gymnasium as gym
import numpy as np
import pytest

from custom_envs import LQRdEnv, evaluate_on_observations, evaluate_policy, optimal_control
from custom_envs.interfaces import SameEpisodes


def feedback(s, t):
    return -(3 + t) * s


def test_the_zero_policy_matches_its_closed_form():
    # E s_{k+1}^2 = 0.99^2 E s_k^2 + (0.05^2 + 0.1^2) dt
    square, expected = 1.0, 0.0
    for step in range(50):
        expected -= np.exp(-0.1 * step * 0.02) * 500 * square * 0.02
        square = 0.99**2 * square + 0.0125 * 0.02
    assert expected == pytest.approx(-308.1, abs=0.05)
    result = evaluate_policy(gym.make("LQRd-v1"), lambda s, t: 0 * s, episodes=2501)
    assert len(result.returns) == 2501
    assert result.standard_error == pytest.approx(result.returns.std() / 2501**0.5, rel=1e-3)
    assert abs(result.mean - expected) < 3 * result.standard_error


def test_episode_i_is_the_single_env_with_seed_plus_i():
    env = LQRdEnv(Qf=5, R=1, x0_std=1, observe_time=True)
    result = evaluate_policy(env, feedback, beta=2, episodes=3, seed=10)
    observation, expected = env.reset(seed=12)[0], 0.0
    for step in range(50):
        observation, reward, *_ = env.step(feedback(observation[:1].astype(float), step * 0.02))
        expected += np.exp(-2 * step * 0.02) * reward
    assert result.returns[2] == pytest.approx(expected, rel=1e-12)


def test_wrappers_take_effect():
    plain = evaluate_policy(gym.make_vec("LQRd-v1", 2), feedback, episodes=4)
    doubled = gym.wrappers.TransformReward(gym.make("LQRd-v1"), lambda reward: 2 * reward)
    assert evaluate_policy(doubled, feedback, episodes=4).returns == pytest.approx(
        2 * plain.returns
    )
    one_step = gym.make("LQRd-v1", max_episode_steps=1)
    assert evaluate_policy(one_step, feedback, episodes=4).mean == pytest.approx(-10)


def test_a_running_episode_is_left_alone():
    env, twin = LQRdEnv(seed=0), LQRdEnv(seed=0)
    env.reset()
    twin.reset()
    evaluate_policy(env, feedback, episodes=2)
    assert env.step([0.0])[0] == twin.step([0.0])[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": lambda s, t: s[:, 0]}, r"policy must return shape \(1000, 1\)"),
        ({"episodes": 0}, "episodes"),
        ({"beta": np.nan}, "beta"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate_policy(LQRdEnv(), **{"policy": feedback} | arguments)


def test_a_function_of_observations_gets_the_time_too():
    env = gym.make("LQRd-v1", observe_time=True)
    seen = evaluate_on_observations(env, lambda o: feedback(o[:, :1], o[:, 1:]), episodes=5)
    for same in (env, gym.vector.SyncVectorEnv([lambda: env])):
        assert seen.returns == pytest.approx(evaluate_policy(same, feedback, episodes=5).returns)


def test_an_oracles_policy_knows_its_beta():
    oracle = optimal_control(env := LQRdEnv(dt=0.25), beta=2)
    with pytest.warns(UserWarning, match="made for beta=2"):
        evaluate_policy(env, oracle.policy, episodes=2)


@pytest.mark.parametrize(
    ("env_id", "keywords"),
    [
        ("LQRd-v1", {"x0_std": 1, "Qf": 2, "R": 1, "exploration": "wiener"}),
        ("LQRd-v1", {"noise_dt": 0.005, "observe_time": True}),
        ("Merton-v0", {}),
        ("DoubleWell-v0", {"substeps": 2}),
    ],
)
def test_episodes_that_are_drawn_once_are_those_of_evaluate_policy(env_id, keywords):
    env = gym.make(env_id, **keywords)
    same = SameEpisodes(env, 0.3, 12, seed=7)
    for policy in (lambda s, t: t - s, lambda s, t: 0.5 + 0 * s):
        expected = evaluate_policy(env, policy, 0.3, 12, seed=7)
        assert same.evaluate(policy).returns == pytest.approx(expected.returns, rel=1e-12)
