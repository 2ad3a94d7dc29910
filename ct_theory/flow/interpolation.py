"""Functions of the state that are known at a few nodes, in any dimension."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from custom_envs.checks import Array

CANDIDATES = 16  # states that are considered, for each node
CLOSEST = 1e-3  # two nodes, in compressed coordinates


class Chart(NamedTuple):
    """z = asinh((s - centre) / scale), which keeps both a tight cluster and a runaway in view."""

    centre: Array  # (d,)
    scale: float

    @classmethod
    def around(cls, states: Array) -> Self:
        centre = np.median(states, axis=0)
        distances = np.linalg.norm(states - centre, axis=1)
        return cls(centre, float(np.quantile(distances, 0.75) or distances.max() or 1))

    def scaled(self, states: Array) -> Array:
        return (states - self.centre) / self.scale

    def compressed(self, states: Array) -> Array:
        return np.asarray(np.asinh(self.scaled(states)))

    def states(self, z: Array) -> Array:
        return np.asarray(self.centre + self.scale * np.sinh(z))


class Nodes:
    """Up to `count` of the `visited` states, and the spline through values there.

    The spline is sum_j c_j |z - z_j|^3, plus terms linear in z and in s.
    """

    def __init__(self, visited: Array, count: int) -> None:
        self._chart = Chart.around(visited)
        candidates = np.random.default_rng(0).permutation(visited)[: CANDIDATES * count]
        extremes = visited[np.concat([visited.argmin(axis=0), visited.argmax(axis=0)])]
        candidates = np.concat([candidates, extremes])
        self.points = candidates[_far_apart(self._chart.compressed(candidates), count)]
        self._z = self._chart.compressed(self.points)
        count = len(self.points)
        rows = self.basis(self.points)
        tail = rows[:, count:].T
        system = np.vstack([rows, np.pad(tail, ((0, 0), (0, len(tail))))])
        # The linear terms are dependent where the states lie in a plane.
        self._inverse = np.linalg.pinv(system, rtol=1e-13, hermitian=True)[:, :count]

    def basis(self, states: Array) -> Array:
        """(N, terms)."""
        z = self._chart.compressed(states)
        cubes = self._squared_distances(z)
        cubes *= np.sqrt(cubes)
        return np.column_stack([cubes, z, self._chart.scaled(states), np.ones(len(z))])

    def coefficients(self, values: Array) -> Array:
        """Those of `basis`, for the spline through (nodes, k) `values`."""
        return self._inverse @ values

    def shared_out(self, moments: Array) -> Array:
        """(nodes, k) weights that stand for weights at any states, given as basis' @ weights.

        Any smooth function has nearly the same weighted sum over the nodes as over those states.
        """
        return self._inverse.T @ moments

    def gradient(self, states: Array, coefficients: Array) -> Array:
        """(N, d): at each state, that of the spline with its own row of (N, terms) coefficients."""
        count, d = self._z.shape
        radial, on_z, on_s, _ = np.split(coefficients, [count, count + d, count + 2 * d], axis=1)
        z = self._chart.compressed(states)
        pulls = 3 * radial * np.sqrt(self._squared_distances(z))
        in_z = pulls.sum(axis=1, keepdims=True) * z - pulls @ self._z + on_z
        return np.asarray((in_z / np.cosh(z) + on_s) / self._chart.scale)

    def _squared_distances(self, z: Array) -> Array:
        squares = z @ (-2 * self._z.T)
        squares += (z**2).sum(axis=1, keepdims=True)
        squares += (self._z**2).sum(axis=1)
        return np.abs(squares, out=squares)  # rounding may take a zero below 0


@dataclass(frozen=True)
class Spline:
    """A function with k outputs."""

    nodes: Nodes
    coefficients: Array  # (terms, k)

    def __call__(self, states: Array) -> Array:
        return self.nodes.basis(states) @ self.coefficients

    def pull_back(self, states: Array, weights: Array) -> Array:
        """(N, d): the gradient of the outputs' sum, with (N, k) `weights`."""
        return self.nodes.gradient(states, weights @ self.coefficients.T)


def _far_apart(points: Array, count: int) -> list[int]:
    """The most central point, and then each time the one farthest from all that are chosen."""
    chosen = [int(np.linalg.norm(points, axis=1).argmin())]
    distances = np.full(len(points), np.inf)
    while len(chosen) < count:
        distances = np.minimum(distances, np.linalg.norm(points - points[chosen[-1]], axis=1))
        if distances.max() < CLOSEST:
            break
        chosen.append(int(distances.argmax()))
    return chosen
