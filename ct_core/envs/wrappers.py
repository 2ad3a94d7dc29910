"""Refuse a wrapper under which a run's numbers, or its policy, would mean something else later."""

import contextlib
from typing import Any

import gymnasium as gym
import numpy as np

from ct_core.envs.foreign import Contained
from ct_core.envs.problem import Problem, finite_bounds
from ct_core.support import BadInputError
from custom_envs import ContinuousTime, ControlAffineEnv, DivergenceError
from custom_envs.checks import Array
from custom_envs.interfaces import OF_GYM_MAKE, is_plain, repeats_of, wrappers_of

PAST_STEPS, COMPARED_STEPS = 64, 8
BEYOND_NOISE = 10  # times what two copies with the same past differ by


def check_wrappers(problem: Problem) -> None:
    """Raise a `BadInputError` that names the wrapper."""
    known = *OF_GYM_MAKE, ContinuousTime, Contained
    others = [own for own in wrappers_of(problem.env) if not isinstance(own, known)]
    if not others or is_plain(problem.env):
        return
    for wrapper in others:
        if repeats_of(wrapper) > 1 and isinstance(problem.env.unwrapped, ControlAffineEnv):
            raise BadInputError(
                f"--env-id {problem.spec.id}: under the wrapper {type(wrapper).__name__} the env's "
                "own dt, noise and discount no longer hold. Leave it out, and give a larger dt"
            )
    running = [type(own).__name__ for own in others if getattr(own, "update_running_mean", False)]
    for name in running or _remembering(problem):
        raise BadInputError(
            f"--env-id {problem.spec.id}: the wrapper {name} keeps statistics of earlier episodes, "
            "which no run stores, so its numbers would mean something else in an evaluation, a "
            "resume or an export. Leave it out, as the agents scale their inputs and rewards "
            "themselves. Or freeze its statistics, or clear them in its reset()"
        )


def _remembering(problem: Problem) -> list[str]:
    """The innermost wrapper, if any, whose seeded episode depends on what earlier ones held."""
    with contextlib.ExitStack() as stack:
        copies = [stack.enter_context(problem.make_env()) for _ in range(3)]
        layers = [[*wrappers_of(copy), copy.unwrapped][::-1] for copy in copies]
        for first, twin, other in zip(*layers, strict=True):
            try:
                usual, again, changed = map(_episode_after, (first, twin, other), (1, 1, 2))
            except (DivergenceError, BadInputError, NotImplementedError):  # training will tell
                continue
            size, noise, change = np.abs([usual, again - usual, changed - usual]).max(axis=1)
            if (change > BEYOND_NOISE * noise + 1e-6 * size).any():
                # If the env itself remembers, that is its problem, and it hides any wrapper's.
                return [type(first).__name__] if isinstance(first, gym.Wrapper) else []
    return []


def _episode_after(env: gym.Env[Any, Any], past: int) -> Array:
    _steps(env, PAST_STEPS, seed=past)
    return _steps(env, COMPARED_STEPS, seed=0)


def _steps(env: gym.Env[Any, Any], count: int, seed: int) -> Array:
    """The observations and the rewards of so many steps, under actions that the seed settles."""
    env = gym.wrappers.FlattenObservation(Contained(env))
    space = env.action_space
    if isinstance(space, gym.spaces.Box):
        low, high = finite_bounds(space.low, space.high, 1.0)
        space = gym.spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype)
    space.seed(seed)
    env.reset(seed=seed)
    numbers = []
    for _ in range(count):
        observation, reward, terminated, truncated, _ = env.step(space.sample())
        numbers.append(np.append(observation, float(reward)))
        if terminated or truncated:
            env.reset(seed=seed)
    return np.array(numbers, float)
