"""Episodes that end at different steps."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_ac_martingale
import ct_core
from custom_envs import LQRdEnv


class Walled(LQRdEnv):
    """The episode ends where s <= 0, and each step until then costs dt."""

    def __init__(self, **keywords):
        super().__init__(
            **{"A": 0, "Sigma": 0.5, "u_max": 4, "dt": 0.1, "exp_noise": 0.5} | keywords
        )

    def reward_rate(self, state, action):
        return -np.ones(len(state))

    def step(self, action):
        state, reward, terminated, truncated, info = super().step(action)
        return state, reward, terminated or bool(state[0] <= 0), truncated, info


@pytest.fixture(autouse=True)
def walled():
    gym.register("Walled-v0", Walled)
    yield
    del gym.registry["Walled-v0"]


def test_each_copy_ends_where_its_own_env_would(small_args):
    calm = {"Sigma": 0, "exp_noise": 0, "max_episode_steps": 6}
    args = small_args(env_id="Walled-v0", env_kwargs=calm, num_seeds=3, episodes=1, beta=0)
    with ct_core.Run(args, "own", networks={}) as run:
        with run.next_update():
            envs, speeds = run.envs, torch.tensor([-4.0, -3.0, 0.0]).view(3, 1, 1)
            envs.reset()
            path, ended = zip(
                *((envs.advance(speeds), envs.ended) for _ in envs.times), strict=True
            )
            run.log(step=torch.arange(6).expand(3, 1, 6))
        assert ended == (False,) * 5 + (True,)
        assert path[-1].flatten().tolist() == pytest.approx([-0.2, -0.2, 1])
        assert envs.played().sum(dim=2).flatten().tolist() == [3, 4, 6]
        assert envs.terminated.flatten().tolist() == [True, True, False]
        assert envs.truncated.flatten().tolist() == [False, False, True]
        torch.testing.assert_close(envs.rewards(), -0.1 * envs.played())
        torch.testing.assert_close(envs.info("time")[..., 0], (envs.times + 0.1) * envs.played())
        results = run.finish()
    for result, length in zip(results, (3, 4, 6), strict=True):
        last = {name: values.item() for name, values in result.curves.items()}
        assert (last["episodic_length"], last["step"]) == (length, (length - 1) / 2)
        assert last["episodic_return"] == pytest.approx(-0.1 * length)


@pytest.mark.slow
def test_the_martingale_agent_learns_to_leave_at_once(tmp_path):
    flags = {"width": 32, "episodes": 320, "batch_size": 16, "eval_episodes": 40, "beta": 0}
    (result,) = ct_ac_martingale.train(
        ct_ac_martingale.Args(env_id="Walled-v0", runs_dir=tmp_path, **flags)
    )
    # At the full speed of 4 the wall is 2.5 steps away, and without an action it is seldom reached.
    assert result.summary["return"] > -0.4
    assert result.summary["zero_policy_return"] < -0.85


@pytest.mark.parametrize("time_derivative", ["partial", "path"])
def test_algorithm_1_learns_nothing_from_steps_after_the_end(train, time_derivative):
    keywords = {"Sigma": 0, "exp_noise": 0, "x0_mean": -50}  # so it ends in its first step
    flags = {"env_id": "Walled-v0", "env_kwargs": keywords, "time_derivative": time_derivative}
    (long,), (short,) = train(**flags, horizon=1), train(**flags, horizon=0.1)
    torch.testing.assert_close(long.state, short.state)
    assert long.curves["td_error"] == pytest.approx(short.curves["td_error"], rel=1e-5)


def test_a_time_limit_serves_in_place_of_T(train):
    (result,) = train(env_id="Pendulum-v1", env_kwargs={"max_episode_steps": 7}, eval_episodes=2)
    assert result.curves["episodic_length"].tolist() == [7, 7, 7]
