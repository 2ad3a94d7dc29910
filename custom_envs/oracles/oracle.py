"""The yardstick that the referee hands out, whatever method is behind it."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.oracles.offer import NoOracleError, Offer
from custom_envs.sde import Simulator

Kind = Literal["exact", "upper_bound", "best_known"]


class Verdict(NamedTuple):
    """What the referee found. `Oracle` explains these."""

    kind: Kind
    expected_return: float
    earned: float  # by the policy
    error: float
    reward_swing: float
    resolution: float
    doubt: str | None = None
    remark: str | None = None
    runaway_share: float = 0.0


class Oracle:
    """The yardstick of a system: its optimal policy and value, or the nearest that can be had.

    Attributes:
        kind: What `expected_return` is: the optimum, a bound on it, or the best that is known.
        exact: Whether `kind` is "exact".
        bounds: What `policy` earns, and what no policy exceeds. Each is good to about `grid_error`.
        expected_return: The optimal J, averaged over the start. It is the second of `bounds` if
            that is finite, and otherwise the first.
        doubt: Why `expected_return` cannot serve as a yardstick, if it cannot.
        remark: A sentence on the rare runaways that `expected_return` leaves out, if it does.
        runaway_share: Their share of the episodes, or 0.
        method: Where `expected_return` comes from, in words.
        beta: The discount rate that it was solved for.
        grid_error: An estimate of the absolute error of `expected_return`; 0 for a closed form.
            For the best known it is only sampling noise, and the optimum may be far higher.
        reward_swing: How much of the optimal return varies: the discounted sum of each reward's
            mean distance from the median reward. A constant in the reward does not change it.
        resolution: A difference from `expected_return` up to this may be the oracle's own error.
        state_range: The lowest and the highest state, each (d,), at which `value` is known.
        zero_policy_action: The (m,) action from which a score starts.
        whole_state_return: If the plant hides something: the best that is known with all in view.
    """

    def __init__(
        self,
        simulator: Simulator,
        beta: float,
        offer: Offer,
        verdict: Verdict,
        zero_policy_action: Array,
    ) -> None:
        system = simulator.system
        self._state_dim = len(simulator.periods)
        self.whole_state_return = offer.whole_state_return
        self.zero_policy_action = zero_policy_action
        self.beta = beta
        self.kind = verdict.kind
        self.exact = verdict.kind == "exact"
        self.expected_return = float(verdict.expected_return)
        ceiling = math.inf if verdict.kind == "best_known" else self.expected_return
        self.bounds = float(verdict.earned), ceiling
        self.doubt = verdict.doubt
        self.remark = verdict.remark
        self.runaway_share = verdict.runaway_share
        self.method = offer.name
        self.grid_error = float(verdict.error)
        self.reward_swing = float(verdict.reward_swing)
        self.resolution = float(verdict.resolution)
        everywhere = np.full(self._state_dim, -np.inf), np.full(self._state_dim, np.inf)
        self.state_range = offer.state_range or everywhere
        self._offer = offer
        self._dt, self._steps, self._horizon = system.dt, system.steps, system.T
        self._continuing = system.continuing
        self._action_dim = system.action_dim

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

    @np.errstate(all="ignore")
    def policy(self, s: ArrayLike, t: ArrayLike) -> Array:
        """The optimal actions (N, m), within the clip, in states (N, d) at one time or (N,).

        With sensors or a memory it takes observations. One that holds a Kalman filter must get the
        steps of its episodes in order, from t = 0.
        """
        return self._by_step(self._offer.policy, s, t, self._steps - 1, (self._action_dim,))

    @np.errstate(all="ignore")
    def value(self, s: ArrayLike, t: ArrayLike) -> Array:
        """The optimal return (N,) from (s, t), discounted to t. At T it is the terminal reward."""
        if self._offer.value is None:
            raise NoOracleError("this yardstick has a policy and a return, but no value function")
        return self._by_step(self._offer.value, s, t, self._steps, ())

    def _linear_law(self, step: int) -> tuple[Array, Array]:
        if self._offer.linear_law is None:
            raise NoOracleError(
                "only a linear problem without a binding clip has a gain and a cost matrix"
            )
        return self._offer.linear_law(step)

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
