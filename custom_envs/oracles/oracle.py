"""What every oracle offers, whatever method is behind it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.oracles.verification import play_and_judge
from custom_envs.sde import ControlAffineSystem

MAX_TABLE_ENTRIES = 2**26  # 512 MiB for what a solver keeps of all its steps


class NoOracleError(ValueError):
    """The optimum of this env cannot be computed. The message says why."""


class Oracle(ABC):
    """The optimal policy and value of a system.

    Attributes:
        expected_return: The optimal J, averaged over the start.
        exact: Whether `policy` is optimal, and has been seen to earn `expected_return`.
        doubt: Why `expected_return` cannot serve as a yardstick, if it cannot. Where this is None
            and `exact` is False, it is an upper bound, which `policy` falls short of.
        beta: The discount rate that it was solved for.
        grid_error: An estimate of the absolute error of `expected_return`; 0 for a closed form.
        reward_swing: How much of the optimal return varies: the discounted sum of each reward's
            mean distance from the median reward. A constant in the reward does not change it.
        resolution: A difference from `expected_return` up to this may be the oracle's own error.
        state_range: The lowest and the highest state, each (d,), at which `value` is known.
    """

    expected_return: float
    exact: bool
    grid_error: float
    doubt: str | None = None
    reward_swing = resolution = 0.0

    def __init__(self, system: ControlAffineSystem, beta: float) -> None:
        self.beta = beta
        self._dt, self._steps, self._horizon = system.dt, system.steps, system.T
        self._state_dim, self._action_dim = system.state_dim, system.action_dim
        self.state_range = np.full(system.state_dim, -np.inf), np.full(system.state_dim, np.inf)

    def policy(self, s: ArrayLike, t: ArrayLike) -> Array:
        """The optimal actions (N, m), within the clip, in states (N, d) at one time or (N,)."""
        return self._by_step(self._action_at, s, t, self._steps - 1, (self._action_dim,))

    def value(self, s: ArrayLike, t: ArrayLike) -> Array:
        """The optimal return (N,) from (s, t), discounted to t. At T it is the terminal reward."""
        return self._by_step(self._value_at, s, t, self._steps, ())

    def _confirm_by_playing(self, system: ControlAffineSystem) -> None:
        """The last step of every constructor: a claim to be exact stands only if it is earned."""
        if self.doubt is None:
            claim = self.expected_return if self.exact else None
            self.doubt, self.reward_swing, self.resolution = play_and_judge(
                system, self.beta, self._action_at, claim, self.grid_error
            )
        self.exact &= self.doubt is None

    @abstractmethod
    def _action_at(self, state: Array, step: int) -> Array: ...

    @abstractmethod
    def _value_at(self, state: Array, step: int) -> Array: ...

    def _by_step(
        self,
        function: Callable[[Array, int], Array],
        s: ArrayLike,
        t: ArrayLike,
        last_step: int,
        shape: tuple[int, ...],
    ) -> Array:
        states, times = checks.states_and_times(s, t, self._state_dim)
        if np.any((times < 0) | (times > self._horizon * (1 + 1e-6))):
            raise ValueError(f"t must lie in [0, {self._horizon}]")
        # A time that is a rounding error (float32's) short of a step belongs to that step.
        steps = np.minimum((times / self._dt * (1 + 2e-7)).astype(np.intp), last_step)
        result = np.empty((len(states), *shape))
        for step in np.unique(steps).tolist():
            rows = steps == step
            result[rows] = function(states[rows], step)
        return result
