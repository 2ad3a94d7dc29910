"""What is asked of a plant: from where it starts, what it earns, and for how long."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.sde.plant import Function

USUAL_DISCOUNT_RATE = 0.1  # the paper's


@dataclass(frozen=True, eq=False, kw_only=True)
class Task:
    """`SystemDefinition` explains the functions, and `ControlAffineEnv` the settings."""

    x0_mean: Array
    x0_std: Array
    first_states: Callable[[Array], Array]

    reward_rate: Function
    reward_slope: Function | None  # dr/da, if it has a closed form
    terminal_reward: Function
    has_exits: bool
    exits: Callable[..., NDArray[np.bool_]]
    exit_reward: Function

    T: float
    continuing: bool
    beta: float


def default_discount_rate(T: float) -> float:
    """The paper's beta, or less, so that the end of an episode always counts 1 / e or more."""
    return min(USUAL_DISCOUNT_RATE, 1 / T)
