"""How long the envs and their oracles take."""

import contextlib
import time

import gymnasium as gym
import numpy as np

import custom_envs


def steps_per_second(env_id: str, copies: int, mode: gym.VectorizeMode) -> float:
    """Env steps of all copies, over one whole episode and the autoreset that follows it."""
    with contextlib.closing(gym.make_vec(env_id, copies, mode)) as envs:
        actions = np.zeros(envs.action_space.shape or (), np.float32)
        envs.reset(seed=0)
        steps, ended, began = 0, False, time.perf_counter()
        while not ended:
            steps, ended = steps + 1, envs.step(actions)[2][0]
        envs.step(actions)
        return steps * copies / (time.perf_counter() - began)


def timed_oracle(env_id: str) -> tuple[float, custom_envs.Oracle]:
    """The seconds that `optimal_control` takes at the env's defaults, and its result."""
    env, began = gym.make(env_id), time.perf_counter()
    oracle = custom_envs.optimal_control(env)
    return time.perf_counter() - began, oracle
