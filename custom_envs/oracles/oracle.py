"""What every oracle offers, whatever method is behind it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.oracles.episodes import PATHS
from custom_envs.oracles.verification import play_and_judge
from custom_envs.sde import ControlAffineSystem

Kind = Literal["exact", "upper_bound", "best_known"]

MAX_TABLE_ENTRIES = 2**26  # 512 MiB for what a solver keeps of all its steps


class NoOracleError(ValueError):
    """The optimum of this env cannot be computed. The message says why."""


class Oracle(ABC):
    """The yardstick of a system: its optimal policy and value, or the nearest that can be had.

    Attributes:
        expected_return: The optimal J, averaged over the start. It is the second of `bounds` if
            that is finite, and otherwise the first.
        exact: Whether `policy` is optimal, and has been seen to earn `expected_return`.
        doubt: Why `expected_return` cannot serve as a yardstick, if it cannot.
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
    _earned: float | None = None  # by the policy of an upper bound
    _is_a_bound = True

    def __init__(self, system: ControlAffineSystem, beta: float) -> None:
        self.beta = beta
        self._dt, self._steps, self._horizon = system.dt, system.steps, system.T
        self._continuing = system.continuing
        self._state_dim, self._action_dim = system.state_dim, system.action_dim
        self.state_range = np.full(system.state_dim, -np.inf), np.full(system.state_dim, np.inf)

    @property
    def kind(self) -> Kind:
        """What `expected_return` is: the optimum, a bound on it, or the best that is known."""
        return "exact" if self.exact else "upper_bound" if self._is_a_bound else "best_known"

    @property
    def bounds(self) -> tuple[float, float]:
        """What `policy` earns, and what no policy exceeds. Each is good to about `grid_error`."""
        if self.kind == "upper_bound":
            return -math.inf if self._earned is None else self._earned, self.expected_return
        return self.expected_return, self.expected_return if self.exact else math.inf

    def gain(self, t: float = 0.0) -> Array:
        """The (m, d) matrix with which a = -gain s is optimal at time t.

        It exists for a linear problem without a binding clip. With a `setpoint` it acts on
        s - setpoint, and the action has a constant part too.
        """
        return self._linear_law(self._step_of(t, self._steps - 1))[0]

    def cost_matrix(self, t: float = 0.0) -> Array:
        """The (d, d) matrix with which the value at time t is -s' cost_matrix s plus a constant.

        It exists where `gain` does. With a `setpoint`, the value has a linear part too.
        """
        return self._linear_law(self._step_of(t, self._steps))[1]

    def policy(self, s: ArrayLike, t: ArrayLike) -> Array:
        """The optimal actions (N, m), within the clip, in states (N, d) at one time or (N,)."""
        return self._by_step(self._action_at, s, t, self._steps - 1, (self._action_dim,))

    def value(self, s: ArrayLike, t: ArrayLike) -> Array:
        """The optimal return (N,) from (s, t), discounted to t. At T it is the terminal reward."""
        return self._by_step(self._value_at, s, t, self._steps, ())

    def _confirm_by_playing(self, system: ControlAffineSystem, paths: int = PATHS) -> None:
        """The last step of a constructor: what `policy` is said to earn stands only if it does."""
        if self.doubt is None:
            claim = self.expected_return if self.exact else self._earned
            tail = self._tail if self.exact else None
            self.doubt, self.reward_swing, self.resolution, earned = play_and_judge(
                system, self.beta, self._action_at, claim, self.grid_error, paths, tail
            )
            self._earned = min(earned, self.expected_return) if claim is None else claim
        self.exact &= self.doubt is None

    def _tail(self, state: Array) -> Array:
        return self._value_at(state, 0)

    def _linear_law(self, step: int) -> tuple[Array, Array]:
        raise NoOracleError(
            "only a linear problem without a binding clip has a gain and a cost matrix"
        )

    @abstractmethod
    def _action_at(self, state: Array, step: int) -> Array: ...

    def _value_at(self, state: Array, step: int) -> Array:
        raise NoOracleError("this yardstick has a policy and a return, but no value function")

    def _step_of(self, t: float, last_step: int) -> int:
        return int(self._steps_of(checks.vector("t", t, 1), last_step)[0])

    def _steps_of(self, times: Array, last_step: int) -> NDArray[np.intp]:
        horizon = math.inf if self._continuing else self._horizon
        if np.any((times < 0) | (times > horizon * (1 + 1e-6))):
            raise ValueError(f"t must lie in [0, {horizon}]")
        # A time that is a rounding error (float32's) short of a step belongs to that step.
        steps = np.minimum(times / self._dt * (1 + 2e-7), 2**40 if self._continuing else last_step)
        return steps.astype(np.intp)

    def _by_step(
        self,
        function: Callable[[Array, int], Array],
        s: ArrayLike,
        t: ArrayLike,
        last_step: int,
        shape: tuple[int, ...],
    ) -> Array:
        states, times = checks.states_and_times(s, t, self._state_dim)
        steps = self._steps_of(times, last_step)
        result = np.empty((len(states), *shape))
        for step in steps[:1].tolist() if np.ndim(t) == 0 else np.unique(steps).tolist():
            rows = slice(None) if np.ndim(t) == 0 else steps == step
            result[rows] = function(states[rows], step)
        return result
