"""A solved flow, at any gradient time and any time of the episode."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy
from numpy.typing import ArrayLike

from ct_theory.flow.equations import Equations
from ct_theory.flow.grid import Grid
from ct_theory.flow.law import Law
from ct_theory.flow.paths import Paths
from custom_envs import checks
from custom_envs.checks import Array

KNOTS_PER_STEP = 2  # of the solver; if more returns are asked for, they are interpolated


class Flow:
    """What `learning_flow` predicts. A method takes any gradient time up to the last one.

    Attributes:
        gradient_times: Those that were asked for.
        times: The times within an episode, from 0 to its end, of shape (steps + 1,).
        returns_of_starts: The `returns` of the flow from each random start.
    """

    def __init__(
        self,
        equations: Equations,
        path: "scipy.integrate.OdeSolution",
        episodes: Grid | Paths,
        gradient_times: Array,
    ) -> None:
        self._equations = equations
        self._problem = equations.problem
        self._path = path
        self._episodes = episodes
        self._last_laws: dict[float, list[Law]] = {}
        self.gradient_times = gradient_times
        self.returns_of_starts: list[Array] = []
        self.times = self._problem.system.dt * np.arange(self._problem.system.steps + 1)

    @cached_property
    def returns(self) -> Array:
        """The discounted return J at each of `gradient_times`, with the exploration noise on."""
        return self.returns_at(self.gradient_times)

    def band(self, share: float = 0.9) -> Array:
        """The lowest and the highest J of the middle `share` of seeds, as (2, gradient times)."""
        if not 0 < checks.number("share", share) < 1:
            raise ValueError(f"share must be between 0 and 1, got {share}")
        # A new draw lies beyond the extremes of n draws with a chance of 2 / (n + 1).
        if len(self.returns_of_starts) < (fewest := math.ceil(round(2 / (1 - share) - 1, 6))):
            raise ValueError(f"a band of {share:.0%} needs learning_flow(starts={fewest}) or more")
        levels = [(1 - share) / 2, (1 + share) / 2]
        return np.asarray(np.quantile(self.returns_of_starts, levels, axis=0, method="weibull"))

    def returns_at(self, gradient_times: ArrayLike) -> Array:
        """J at any other (N,) gradient times."""
        times = checks.real_array("gradient_times", gradient_times)
        distinct, order = np.unique(times, return_inverse=True)
        for end in distinct[[0, -1]]:
            self._unknowns(end)  # which refuses one out of range
        steps = self._path.ts
        places = np.linspace(0, len(steps) - 1, KNOTS_PER_STEP * (len(steps) - 1) + 1)
        if len(distinct) <= len(places):
            return np.array([self._return(own) for own in distinct])[order]
        knots = np.interp(places, np.arange(len(steps)), steps)
        spline = scipy.interpolate.CubicSpline(knots, [self._return(own) for own in knots])
        return np.asarray(spline(times))

    def policy(self, gradient_time: float) -> Callable[..., Array]:
        """The actor as policy(s, t): (N, d) states -> (N, m) actions, before the env's clip.

        It does not depend on t, which may be left out.
        """
        unknowns = self._unknowns(gradient_time)

        def policy(s: ArrayLike, t: ArrayLike = 0.0) -> Array:
            states, _ = checks.states_and_times(s, t, self._problem.system.state_dim)
            return self._equations.exact(self._problem.actor, states, unknowns)

        return policy

    def critic(self, gradient_time: float) -> Callable[[ArrayLike, ArrayLike], Array]:
        """Algorithm 1's critic as critic(s, t): (N, d) states -> (N,) values."""
        if (learner := self._problem.critic) is None:
            raise ValueError("only Algorithm 1's flow has a critic: a baseline does not enter it")
        unknowns = self._unknowns(gradient_time)

        def critic(s: ArrayLike, t: ArrayLike) -> Array:
            x = np.column_stack(checks.states_and_times(s, t, self._problem.system.state_dim))
            return self._equations.exact(learner, x, unknowns)[:, 0]

        return critic

    def law(self, gradient_time: float, t: float) -> Law:
        """The distribution of the state at the one of `times` that is nearest to `t`."""
        unknowns = self._unknowns(gradient_time)
        if (step := round(checks.number("t", t) / self._problem.system.dt)) >= len(self.times):
            raise ValueError(f"t must be at most the episode's end, {self.times[-1]:g}, got {t}")
        key = float(gradient_time)
        if key not in self._last_laws:
            self._last_laws = {key: self._episodes.laws(self._equations.policy(unknowns))}
        return self._last_laws[key][step]

    def _return(self, gradient_time: float) -> float:
        policy = self._equations.policy(self._path(gradient_time))
        try:
            slabs = self._episodes.slabs(policy, with_slopes=False)
        except FloatingPointError:
            return -np.inf
        return self._problem.expected_return(slabs)

    def _unknowns(self, gradient_time: float) -> Array:
        last = self.gradient_times.max()
        if checks.number("gradient_time", gradient_time) > last * (1 + 1e-9):
            raise ValueError(f"the flow ends at the gradient time {last:g}, got {gradient_time}")
        return np.asarray(self._path(gradient_time))
