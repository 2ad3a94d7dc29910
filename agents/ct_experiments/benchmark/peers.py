"""Stable-Baselines3's PPO and SAC as learners for the race. They need the `peers` extra."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import RescaleAction
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from ct_ac_martingale import Args
from ct_core.envs import make_problem
from ct_experiments.benchmark.race import Report
from custom_envs.checks import Array


def ppo(args: Args, report: Report) -> None:
    """The default 2,048 steps per update come from 8 envs, which shares the policy's calls."""
    _learn(PPO, args, report, copies=8, steps_per_piece=2048, n_steps=256)


def sac(args: Args, report: Report) -> None:
    _learn(SAC, args, report, copies=1, steps_per_piece=50)


def _learn(
    algorithm: type[PPO] | type[SAC],
    args: Args,
    report: Report,
    copies: int,
    steps_per_piece: int,
    **options: Any,
) -> None:
    problem = make_problem(args)
    u_max, gamma = problem.env.get_wrapper_attr("u_max"), math.exp(-problem.beta * problem.dt)

    def make_env() -> gym.Env[Any, Any]:
        return RescaleAction(problem.make_env(observe_time=True), np.float32(-1), np.float32(1))

    envs = VecNormalize(DummyVecEnv([make_env] * copies), gamma=gamma)
    model = algorithm("MlpPolicy", envs, gamma=gamma, seed=args.seed, device="cpu", **options)
    model.set_logger(Logger(None, []))  # the default makes a folder at each call of learn()

    def policy(states: Array, time: float) -> Array:
        observations = envs.normalize_obs(np.column_stack([states, np.full(len(states), time)]))
        return np.asarray(u_max * model.predict(observations, deterministic=True)[0])

    while True:
        report(model.num_timesteps // problem.steps, lambda: policy)
        model.learn(steps_per_piece, reset_num_timesteps=False)
