"""The times of a batch of states, and the functions that take them."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from custom_envs.checks import Array

Time = float | Array | None
"""One time for all the states, or (N,) times. It is None where no function needs it."""

OF_THE_ACTION = ("reward_rate", "reward_action_gradient", "controlled_diffusion")
AFTER_A_STEP = ("terminal_reward", "exits", "exit_reward")
OF_THE_DYNAMICS = ("drift", "control_matrix", "diffusion", "controlled_diffusion")
MAY_TAKE_TIME = frozenset((*OF_THE_DYNAMICS, *OF_THE_ACTION, *AFTER_A_STEP))


def argument_names(function: Callable[..., Any]) -> list[str]:
    """Without any **keywords."""
    try:
        arguments = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # some built-in functions have no signature
        return []
    return [own.name for own in arguments if own.kind is not own.VAR_KEYWORD]


def takes_time(name: str, function: Callable[..., Any]) -> bool:
    """Whether `function`, in the role `name`, has a last parameter `t` beyond its usual ones."""
    return argument_names(function)[1 + (name in OF_THE_ACTION) :][-1:] == ["t"]


def call_at(function: Callable[..., Any], time: float | Array, state: Array, *action: Array) -> Any:
    return function(state, *action, t=np.full(len(state), time, np.float64))


def later(time: Time, duration: float) -> Time:
    return None if time is None else time + duration


def of_rows(time: Time, rows: Any) -> Time:
    return time[rows] if isinstance(time, np.ndarray) else time
