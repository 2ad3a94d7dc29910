"""What the wrappers around an env do to its steps and its spaces."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym

Wrapper = gym.Wrapper[Any, Any, Any, Any]

OF_GYM_MAKE = gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker


def wrappers_of(env: gym.Env[Any, Any]) -> Iterator[Wrapper]:
    """From the outside in."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def repeats_of(wrapper: Wrapper) -> int:
    """The steps of its env in one of its own. A wrapper that is not Gymnasium's may say so too."""
    if isinstance(wrapper, gym.wrappers.MaxAndSkipObservation):
        return wrapper._skip  # it has no public name
    if isinstance(wrapper, gym.wrappers.StickyAction):  # whose `num_repeats` is something else
        return 1
    return getattr(wrapper, "num_repeats", 1)


def maker_of(env: gym.Env[Any, Any], kind: str) -> str:
    """For a message on its observation or action space: the wrapper that made it so, if any."""
    name = f"{kind}_space"
    makers = (own for own in wrappers_of(env) if getattr(own, name) != getattr(own.env, name))
    return next((f" from the wrapper {type(own).__name__}" for own in makers), "")
