"""The work that a method does, counted so that it can be limited.

A clock would make a yardstick depend on the machine and its load. So work is counted from the calls
of the system's functions, and is stated in the seconds that it takes on an ordinary core.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from custom_envs.checks import Array
from custom_envs.oracles.offer import NoOracleError
from custom_envs.sde import Simulator, guarded

# A call, and each number in its arguments. Both include the work that surrounds the call.
SECONDS_PER_CALL, SECONDS_PER_NUMBER = 8e-5, 3e-8


class OutOfTimeError(NoOracleError):
    """A method has done as much work as it may."""


class Meter:
    """The functions of its `system` and `simulator` are checked, and count towards `seconds`."""

    def __init__(self, simulator: Simulator) -> None:
        system = simulator.system
        self.seconds, self._deadline = 0.0, math.inf
        checked = guarded(system)
        # A linear system's step calls no function, and must still be seen to be linear.
        names = ["reward_rate"] if system.is_linear else ["reward_rate", "drift"]
        counted: dict[str, Any] = {
            name: partial(self._count, getattr(checked, name)) for name in names
        }
        self.system = replace(checked, **counted)
        self.simulator = simulator.with_system(self.system)

    @property
    def seconds_left(self) -> float:
        return self._deadline - self.seconds

    @contextlib.contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        """Within this block, work beyond `seconds` raises `OutOfTimeError`."""
        outer = self._deadline
        self._deadline = min(outer, self.seconds + seconds)
        try:
            yield
        finally:
            self._deadline = outer

    def spend(self, seconds: float) -> None:
        self.seconds += seconds
        if self.seconds > self._deadline:
            raise OutOfTimeError("it would take too long")

    def _count(self, function: Callable[..., Array], *arguments: Array, **time: Array) -> Array:
        size = self.simulator.state_size + self.system.action_dim
        self.spend(SECONDS_PER_CALL + SECONDS_PER_NUMBER * size * len(arguments[0]))
        return function(*arguments, **time)
