"""The form of every policy that the solver finds. It is linear in its weights:

    a = W(t)' phi,      phi = (x, x_j tanh'(v_1.x), x_k tanh'(v_2.x), ...)

x is the observation in units of its own, then the share of the episode that has passed, then 1.
So a policy is a linear feedback, plus bumps that each bend it in one place. W is given at evenly
spaced times, the knots, and runs straight between them.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from custom_envs.checks import Array

TIME, ONE = -2, -1  # the last entries of x
READ_COORDINATES = 2, 3  # a random bump reads so many, or all
BUMP_SPREAD = 1.3  # of the bumps' places, over that of the states
ROUNDING = 1e-4  # of a coordinate's size: a smaller spread would magnify float32's errors


@dataclass(frozen=True)
class Basis:
    """phi. An angle enters x as its sine, and its cosine follows the last coordinate."""

    origin: Array  # (d,)
    size: Array  # (d,)
    periods: Array  # (d,)
    horizon: float  # inf if the time does not matter
    latest: float  # a later time counts as this
    gates: NDArray[np.float32]  # (inputs, bumps): the vectors v
    factors: NDArray[np.intp]  # (bumps,): the entry of x that each bump multiplies

    @classmethod
    def linear(cls, origin: Array, size: Array, periods: Array, horizon: float) -> Self:
        inputs = len(periods) + int(np.isfinite(periods).sum()) + 2
        no_gates = np.zeros((inputs, 0), np.float32)
        return cls(origin, size, periods, horizon, horizon, no_gates, np.zeros(0, np.intp))

    @property
    def count(self) -> int:
        return sum(self.gates.shape)

    @property
    def coordinates(self) -> int:
        """The entries of x that come before the time and the 1."""
        return len(self.gates) - 2

    @property
    def one(self) -> int:
        """Where x and phi have the 1."""
        return len(self.gates) - 1

    def inputs(self, observations: Array, times: Array | float) -> Array:
        """x, from (..., d) observations and times that broadcast to their leading axes."""
        d = len(self.origin)
        x = np.empty((*observations.shape[:-1], len(self.gates)))
        x[..., :d] = (observations - self.origin) / self.size
        if self.coordinates > d:
            angles = np.flatnonzero(self.periods < np.inf)
            phases = observations[..., angles] * (2 * np.pi / self.periods[angles])
            x[..., angles] = np.sin(phases)
            x[..., d:TIME] = np.cos(phases)
        x[..., TIME] = np.minimum(times, self.latest) / self.horizon
        x[..., ONE] = 1
        return x

    def __call__(self, observations: Array, times: Array | float) -> Array:
        x = self.inputs(observations, times)
        if not len(self.factors):
            return x
        phi = x.take(np.concat([np.arange(x.shape[-1]), self.factors]), axis=-1)
        phi[..., x.shape[-1] :] *= self.bumps(x)
        return phi

    def bumps(self, x: Array) -> NDArray[np.float32]:
        """tanh'(v.x), in single precision for a quicker tanh."""
        bumps: NDArray[np.float32] = x.astype(np.float32) @ self.gates
        np.tanh(bumps, out=bumps)
        np.square(bumps, out=bumps)
        np.subtract(1, bumps, out=bumps)
        return bumps

    def centred(self, observations: Array) -> Self:
        """Without bumps, and in the units of these (N, d) observations."""
        low, origin, high = np.quantile(observations, [0.05, 0.5, 0.95], axis=0)
        size = np.maximum((high - low) / 3, ROUNDING * (np.abs(origin) + self.size))
        return self.linear(origin, size, self.periods, self.horizon)

    def with_bumps(self, slopes: Array, places: Array) -> Self:
        """Plain bumps. Each row of the two arrays has a bump's v, and an x at its top."""
        gates = slopes.T.astype(np.float32)
        gates[ONE] = -np.vecdot(slopes, places)
        return replace(self, gates=gates, factors=np.full(len(slopes), self.one))


def random_bumps(
    x: Array, count: int, slopes: tuple[float, float], rng: Generator, timed: float = 0
) -> tuple[Array, Array]:
    """Slopes within a range, and places among the points `x`. The share `timed` reads the time."""
    coordinates = x.shape[1] - 2
    ranks = rng.random((count, coordinates)).argsort(axis=1)
    reads = np.zeros((count, x.shape[1]), bool)
    reads[:, :TIME] = ranks < rng.choice([*READ_COORDINATES, coordinates], (count, 1))
    reads[:, TIME] = rng.random(count) < timed
    directions = reads * rng.standard_normal(reads.shape)
    lengths = rng.permutation(np.geomspace(*slopes, count))
    directions *= (lengths / np.linalg.norm(directions, axis=1))[:, None]
    middle = np.median(x, axis=0)
    return directions, middle + BUMP_SPREAD * (x[rng.integers(len(x), size=count)] - middle)


@dataclass(frozen=True)
class Controller:
    """W(t)' phi. Its actions are not yet clipped."""

    basis: Basis
    weights: Array  # (knots, features, m)

    @classmethod
    def holding(cls, basis: Basis, action: Array) -> Self:
        weights = np.zeros((1, basis.count, len(action)))
        weights[0, basis.one] = action
        return cls(basis, weights)

    @property
    def is_constant(self) -> bool:
        return len(self.weights) == 1 and not np.delete(self.weights[0], self.basis.one, 0).any()

    def __call__(self, observations: Array, times: Array | float) -> Array:
        """(N, d) observations at one time, or (K, N, d) at (K,) times."""
        phi = self.basis(observations, np.asarray(times)[..., None])
        return np.asarray(phi @ self.weights_at(times))

    def row_by_row(self, observations: Array, times: Array) -> Array:
        """(N, d) observations, each at its own time."""
        if len(times) and (times == times[0]).all():
            return self(observations, times[0])
        return self(observations[:, None], times)[:, 0]

    def weights_at(self, times: Array | float) -> Array:
        last = len(self.weights) - 1
        if last == 0:
            return np.asarray(self.weights[0])
        places = np.maximum(np.minimum(times / self.basis.horizon * (last + 1), last), 0)
        before = np.minimum(places.astype(np.intp), last - 1)
        share = (places - before)[..., None, None]
        return np.asarray((1 - share) * self.weights[before] + share * self.weights[before + 1])

    def in_basis(self, basis: Basis) -> Self:
        """The same linear controller, in a basis that has other units, and perhaps bumps."""
        old = self.basis
        d = len(old.origin)
        is_angle = old.periods < math.inf
        weights = np.zeros((len(self.weights), basis.count, self.weights.shape[2]))
        weights[:, : old.count] = self.weights
        weights[:, :d] *= np.where(is_angle, 1, basis.size / old.size)[:, None]
        shift = np.where(is_angle, 0, (basis.origin - old.origin) / old.size)
        weights[:, old.one] += shift @ self.weights[:, :d]
        return type(self)(basis, weights)
