"""Our agents on envs from other libraries."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import ct_ac_martingale
import ct_core
import ct_q_learning
from ct_core.envs import make_problem

SHORT = "--horizon", 0.5, "--episodes", 8, "--width", 16, "--batch-size", 4


class Ramp(gym.Env):
    """One step whose reward is the action that the env received."""

    observation_space, action_space, dt = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-1, 1), 0.25

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0]), True, False, {}


@pytest.mark.parametrize("agent", [ct_ac_martingale, ct_q_learning])
def test_a_run_reports_its_return_and_the_zero_policys_without_added_noise(
    command, agent, tmp_path
):
    few = ("--gradient-steps", 2) * (agent is ct_q_learning)
    status, out, _ = command("--env-id", "Pendulum-v1", *SHORT, *few, "--beta", 0.5, agent=agent)
    (run,) = ct_core.load_runs(tmp_path / "runs")
    assert (status, run.summary["score"], run.args.eval_episodes) == (0, None, 100)
    assert "without the discount" in out
    assert run.config["env_keywords"]["exp_noise"] == pytest.approx(
        0.8 * 0.05**0.5 * (agent is ct_ac_martingale)
    )

    env, returns = gym.make("Pendulum-v1"), []
    first = ct_core.support.evaluation_seed(1)
    for episode in range(100):
        state, total = env.reset(seed=first + episode)[0], 0.0
        for k in range(10):
            state, reward, *_ = env.step(run.policy([state], 0.05 * k)[0].astype(np.float32))
            total += np.exp(-0.5 * 0.05 * k) * reward
        returns.append(total)
    assert run.summary["return"] == pytest.approx(np.mean(returns), rel=1e-5)
    assert run.evaluate(episodes=3).returns == pytest.approx(returns[:3], rel=1e-5)


def test_the_martingale_gradient_feels_an_action_beyond_a_clip_that_follows_the_noise(monkeypatch):
    # d/da E clip(a + b) = P(|a + b| < 1), and b has the standard deviation 0.5 / sqrt(0.25) = 1.
    spec = gym.envs.registration.EnvSpec("Ramp-v0", Ramp, max_episode_steps=1)
    monkeypatch.setitem(gym.registry, "Ramp-v0", spec)
    args = ct_ac_martingale.Args(env_id="Ramp-v0", exploration_noise=0.5, width=8, beta=0)
    problem = make_problem(args)
    envs = ct_core.EnvBatch(problem, [1], 3000, torch.device("cpu"))
    actor = ct_ac_martingale.Actor(args, problem.sizes, [1])
    actor.output = lambda x: torch.full((1, 3000, 1), 1.5)
    batch = ct_ac_martingale.rollout(envs, actor)
    advantage = ct_ac_martingale.advantages(batch, 0 * batch.rewards, envs.dt, args)
    gradient = ct_ac_martingale.action_gradient(batch, advantage, envs, 0).sum()
    assert gradient == pytest.approx(0.3085 - 0.0062, abs=0.03)


def test_dt_and_the_horizon_go_to_the_wrapper_if_the_env_has_no_such_keywords():
    flags = {"env_id": "MountainCarContinuous-v0", "dt": 0.1, "horizon": 150.0}
    problem = make_problem(ct_core.CommonArgs(**flags))
    env = problem.make_env()
    env.reset(seed=0)
    ends = [env.step(np.zeros(1))[3] for _ in range(1500)]  # beyond its usual limit of 999
    assert (problem.dt, problem.steps, ends.index(True)) == (0.1, 1500, 1499)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--env-id", "MountainCarContinuous-v0"), "(--dt)"),
        (("--env-id", "Pendulum-v1", "--dt", 0.01), "its own dt = 0.05"),
        (("--env-id", "Pendulum-v1", "--u-max", 1), "no keyword 'u_max'"),
        (("--env-id", "CartPole-v1", "--dt", 0.02), "must be a Box"),
    ],
)
def test_an_env_that_does_not_fit_gets_one_line(command, tmp_path, flags, message):
    status, _, error = command(*flags, agent=ct_q_learning)
    assert (status, error.count("\n"), message in error) == (2, 1, True)
    assert not (tmp_path / "runs").exists()
