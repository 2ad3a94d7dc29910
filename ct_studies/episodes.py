"""The states and the actions of a policy's episodes."""

import contextlib

import numpy as np
from numpy.typing import NDArray

import custom_envs
from ct_core.envs import Problem, check_wrappers
from custom_envs import Policy
from custom_envs.checks import Array
from custom_envs.interfaces import replay_of


def states_and_actions(problem: Problem, policy: Policy, episodes: int) -> tuple[Array, Array]:
    """Both are (episodes, steps, size), and NaN after an end. Episode i has the noise of seed i."""
    check_wrappers(problem)
    states, actions = (np.full((episodes, problem.steps, size), np.nan) for size in problem.sizes)
    with problem.envs_to_score(episodes) as envs, contextlib.suppress(custom_envs.DivergenceError):
        for move in replay_of(envs, range(episodes)).play(policy):
            rows = move.is_played
            states[rows, move.step] = move.states[rows]
            actions[rows, move.step] = move.actions[rows].clip(*problem.bounds)
    return states, actions


def played_steps(paths: Array) -> NDArray[np.bool_]:
    """Which of those (episodes, steps) states were reached."""
    is_played = np.asarray(np.isfinite(paths).all(axis=2))
    if not np.median(is_played.sum(axis=1)):
        raise ValueError("its episodes overflow at once, so they visit no states")
    return is_played


def check_time(problem: Problem, time: float) -> None:
    if not 0 <= time < (end := problem.steps * problem.dt):
        raise ValueError(f"--time must be in [0, {end:g}), got {time}")
