"""How long the envs and their oracles take. The first row of each table is its header."""

import contextlib
import time

import gymnasium as gym
import numpy as np

import custom_envs
from ct_studies.output import Rows
from custom_envs import BUILT_IN_SYSTEMS


def envs(copies: int, repeats: int) -> Rows:
    yield "env", "native steps / s", "SyncVectorEnv steps / s", "speed-up"
    modes = gym.VectorizeMode.VECTOR_ENTRY_POINT, gym.VectorizeMode.SYNC
    for env_id in BUILT_IN_SYSTEMS:
        rounds = [
            [steps_per_second(env_id, copies, mode) for mode in modes] for _ in range(repeats)
        ]
        native, sync = map(max, zip(*rounds, strict=True))
        yield env_id, f"{native:,.0f}", f"{sync:,.0f}", f"{native / sync:.1f}"


def oracles(repeats: int) -> Rows:
    yield "env", "seconds", "optimum", "grid error", "kind"
    for env_id in BUILT_IN_SYSTEMS:
        runs = (timed_oracle(env_id) for _ in range(repeats))
        seconds, oracle = min(runs, key=lambda run: run[0])
        figures = f"{oracle.expected_return:.5g}", f"{oracle.grid_error:.1g}", oracle.kind
        yield env_id, f"{seconds:.2g}", *figures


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
