"""The dynamics that are fitted: linear, with polynomials on top within the logged states."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array

LONGEST_STEP = 0.5  # of the Runge-Kutta rule, in time constants of the fastest mode
MOST_SUBSTEPS = 256


@dataclass(frozen=True, eq=False)
class Form:
    """ds/dt = size (terms @ weights), for the standardised state x and action u.

    The terms are 1, x, u, the monomials of x up to `drift_degree`, and u times those up to
    `gain_degree`. Beyond the logged range the drift goes on along its tangent and the gain stays as
    it is, so the model cannot blow up as a polynomial would. An angle enters x as its sine, and its
    cosine follows the last coordinate.
    """

    centre: Array  # (d,), as are the next three
    size: Array
    low: Array
    high: Array
    action_centre: Array  # (m,), as is the next
    action_size: Array
    drift_degree: int = 1
    gain_degree: int = 0
    angles: tuple[tuple[int, float], ...] = ()  # each one's index and period

    @property
    def width(self) -> int:
        """Of x."""
        return len(self.centre) + len(self.angles)

    @property
    def linear_count(self) -> int:
        return 1 + self.width + len(self.action_centre)

    @property
    def is_linear(self) -> bool:
        return self.count == self.linear_count and not self.angles

    @cached_property
    def periods(self) -> Array:
        return np.array([dict(self.angles).get(index, np.inf) for index in range(len(self.centre))])

    @property
    def count(self) -> int:
        """Of all the terms."""
        of_drift = self._monomial_count(self.drift_degree) - self.width
        of_gain = self._monomial_count(self.gain_degree) * len(self.action_centre)
        return self.linear_count + of_drift + of_gain

    def terms(self, states: Array, actions: Array) -> Array:
        """(..., count), from (..., d) states and (..., m) actions."""
        x = self._embedded(states)
        u = (actions - self.action_centre) / self.action_size
        parts = [np.ones_like(x[..., :1]), x, u]
        if self.count > self.linear_count:
            monomials, tangents = self._monomials(states)
            parts.append(tangents[..., x.shape[-1] : self._monomial_count(self.drift_degree)])
            of_gain = monomials[..., None, : self._monomial_count(self.gain_degree)]
            products = u[..., None] * of_gain
            parts.append(products.reshape(*u.shape[:-1], math.prod(products.shape[-2:])))
        return np.concat(parts, axis=-1)

    def velocity(self, weights: Array, states: Array, actions: Array) -> Array:
        """ds/dt at (..., N, d) states, for (..., count, d) `weights`."""
        return np.asarray(self.terms(states, actions) @ weights * self.size)

    def gains(self, weights: Array, states: Array) -> Array:
        """d velocity / da at (N, d) states, of shape (N, d, m)."""
        d = len(self.centre)
        m = len(self.action_centre)
        gains = np.broadcast_to(weights[1 + self.width : self.linear_count], (len(states), m, d))
        if count := self._monomial_count(self.gain_degree):
            monomials = self._monomials(states)[0][:, None, :count]
            gains = gains + np.vecmat(monomials, weights[-m * count :].reshape(m, count, d))
        return np.asarray(gains.mT * self.size[:, None] / self.action_size)

    def rates(self, weights: Array) -> NDArray[np.complex128]:
        """The eigenvalues of the linear part."""
        return np.linalg.eigvals(weights[1 : 1 + len(self.centre)]).astype(complex)

    def step(
        self, weights: Array, state: Array, action: Array, length: Array, rate: float
    ) -> Array:
        """From (..., N, d) states, for (..., N) lengths of time. `rate` is the fastest mode's."""
        action = np.broadcast_to(action, (*state.shape[:-1], action.shape[-1]))
        substeps = min(1 + int(rate * length.max() / LONGEST_STEP), MOST_SUBSTEPS)
        h = length[..., None] / substeps
        for _ in range(substeps):
            k1 = self.velocity(weights, state, action)
            k2 = self.velocity(weights, state + h / 2 * k1, action)
            k3 = self.velocity(weights, state + h / 2 * k2, action)
            k4 = self.velocity(weights, state + h * k3, action)
            state = state + h / 6 * (k1 + 2 * (k2 + k3) + k4)
        return state

    @np.errstate(all="ignore")
    def run(self, weights: Array, start: Array, actions: Array, intervals: Array) -> Array:
        """The (steps + 1, ..., N, d) states without noise, from a (..., N, d) `start`.

        `actions` is (steps, ..., N, m), and `intervals` (steps, ..., N).
        """
        fastest = np.abs(self.rates(weights.reshape(-1, *weights.shape[-2:])[0])).max()
        states = [start]
        for action, interval in zip(actions, intervals, strict=True):
            states.append(self.step(weights, states[-1], action, interval, fastest))
        return np.array(states)

    def _embedded(self, states: Array) -> Array:
        x = (states - self.centre) / self.size
        for index, period in self.angles:
            phases = states[..., index] * (2 * np.pi / period)
            x[..., index] = np.sin(phases)
            x = np.concat([x, np.cos(phases)[..., None]], axis=-1)
        return x

    def _monomial_count(self, degree: int) -> int:
        """Those of the degrees from 1 to this one."""
        return math.comb(self.width + degree, degree) - 1

    def _monomials(self, states: Array) -> tuple[Array, Array]:
        """At the nearest state in the logged range, and continued from there along their tangents.

        They are in the order of their degrees. Each is an earlier one times a coordinate.
        """
        nearest = np.where(self.periods < np.inf, states, states.clip(self.low, self.high))
        x = self._embedded(nearest)
        beyond = self._embedded(states) - x
        values = [x]
        changes = [beyond]
        for earlier, coordinates in self._recipes:
            value = values[-1][..., earlier]
            factor = x[..., coordinates]
            changes.append(changes[-1][..., earlier] * factor + value * beyond[..., coordinates])
            values.append(value * factor)
        monomials = np.concat(values, axis=-1)
        return monomials, monomials + np.concat(changes, axis=-1)

    @cached_property
    def _recipes(self) -> list[tuple[list[int], list[int]]]:
        recipes = []
        coordinates = range(self.width)
        for degree in range(1, max(self.drift_degree, self.gain_degree)):
            lower = itertools.combinations_with_replacement(coordinates, degree)
            pairs = [(place, i) for place, own in enumerate(lower) for i in coordinates[own[-1] :]]
            recipes.append(([place for place, _ in pairs], [i for _, i in pairs]))
        return recipes
