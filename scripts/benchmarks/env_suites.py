"""How long the envs and their oracles take. The first row of each table is its header."""

import contextlib
import itertools
import time

import gymnasium as gym
import numpy as np
import torch

import custom_envs
from ct_core import CommonArgs, EnvBatch
from ct_core.envs import make_problem
from ct_core.support import episode_seeds
from ct_studies.output import Rows
from custom_envs import BUILT_IN_SYSTEMS

FOREIGN_ENVS = (
    "HalfCheetah-v5",
    "Hopper-v5",
    "Walker2d-v5",
    "Swimmer-v5",
    "Reacher-v5",
    "Pendulum-v1",
)
TIMED_STEPS = 40  # in which none of those ends at rest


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
        error = None if oracle.kind == "best_known" else f"{oracle.grid_error:.1g}"
        figures = f"{oracle.expected_return:.5g}", error, oracle.kind
        yield env_id, f"{seconds:.2g}", *figures


def overhead(repeats: int) -> Rows:
    """An `EnvBatch`, and a bare loop over as many envs from `gym.make`, with the same episodes."""
    yield "env", "copies", "bare us / step", "ours us / step", "added"
    for env_id, copies in itertools.product(FOREIGN_ENVS, (4, 16)):
        bare, ours = _microseconds(env_id, copies, 20 * repeats)
        yield env_id, copies, f"{bare:.1f}", f"{ours:.1f}", f"{ours / bare - 1:.0%}"


def _microseconds(env_id: str, copies: int, rounds: int) -> tuple[float, float]:
    """Each is the median round's time for one step of one copy."""
    problem = make_problem(CommonArgs(env_id=env_id))
    actions = torch.zeros(1, copies, problem.sizes.action_dim)
    rows = list(actions[0].numpy())
    envs = [gym.make(env_id) for _ in range(copies)]
    batch = EnvBatch(problem, [0], copies, torch.device("cpu"))
    times = []
    for _ in range(rounds):
        batch.reset()
        for env, seed in zip(envs, episode_seeds([0], 0, copies, 0), strict=True):
            env.reset(seed=seed)
        marks = [time.process_time()]
        for _ in range(TIMED_STEPS):
            for env, action in zip(envs, rows, strict=True):
                env.step(action)
        marks.append(time.process_time())
        for _ in range(TIMED_STEPS):
            batch.advance(actions)
        batch.rewards()
        times.append(np.diff([*marks, time.process_time()]))
        batch.update = 0  # so that the next round has the same episodes
    bare, ours = np.median(times, axis=0) * 1e6 / (TIMED_STEPS * copies)
    return bare, ours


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
