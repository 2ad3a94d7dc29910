"""The state's law at one time, and along an episode."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array


class Law(NamedTuple):
    """A distribution of the state, as points with masses that add up to 1.

    Attributes:
        states: (N, d).
        masses: (N,).
    """

    states: Array
    masses: Array

    @property
    def mean(self) -> Array:
        """Of shape (d,)."""
        return self.masses @ self.states

    @property
    def std(self) -> Array:
        """Each coordinate's standard deviation, of shape (d,)."""
        return np.asarray(np.sqrt(self.masses @ (self.states - self.mean) ** 2))

    def cdf(self, x: ArrayLike, coordinate: int = 0) -> Array:
        """The chance that one coordinate is at most x."""
        values, levels = self._staircase(coordinate)
        return np.asarray(np.interp(np.asarray(x, float), values, levels, left=0, right=1))

    def quantile(self, level: ArrayLike, coordinate: int = 0) -> Array:
        """The inverse of `cdf`."""
        values, levels = self._staircase(coordinate)
        return np.asarray(np.interp(np.asarray(level, float), levels, values))

    def _staircase(self, coordinate: int) -> tuple[Array, Array]:
        """Half of a point's mass counts as below it."""
        checks.integer("coordinate", coordinate, 0, self.states.shape[1] - 1)
        order = self.states[:, coordinate].argsort(kind="stable")
        masses = self.masses[order]
        return self.states[order, coordinate], masses.cumsum() - masses / 2


class Slab(NamedTuple):
    """The law at k steps of an episode that share their N points, and what happens there."""

    steps: slice
    states: Array  # (N, d), each before its step
    masses: Array  # (k, N)
    reward_rates: Array  # (k, N); the last step's includes the terminal reward / dt
    slopes: Array | None  # (k, N, m): dr/da + h' dv/ds, and 0 where the action is clipped

    @property
    def known_slopes(self) -> Array:
        assert self.slopes is not None
        return self.slopes
