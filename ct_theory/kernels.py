"""The kernels of the infinitely wide tanh network, for W ~ N(0, w I) and C ~ Unif(-1, 1):

    N(x, y) = 1/3 E[tanh(W.x) tanh(W.y)]          K(x, y) = (x.y) 1/3 E[tanh'(W.x) tanh'(W.y)]

Gauss-Hermite quadrature fails on large inputs, where tanh' is a spike. But the logistic law is a
scale mixture of normals: tanh(u) = E erf(u / (sqrt(2) k)), with k Kolmogorov-distributed. So both
are averages of the erf network's closed forms over two independent scales k and k':

    N = 2/(3 pi) E arcsin(c / sqrt(a b))          K = 2/(3 pi) (x.y) E (a b - c^2)^(-1/2)

with a = w x.x + k^2, b = w y.y + k'^2 and c = w x.y. Each function takes x (N, d) and y (M, d), and
returns (N, M) in float64.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import scipy
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array

MAX_ENTRIES = 2**28  # 2 GiB
LARGEST_INPUT = 1e40  # of sqrt(w) x; beyond any float32, and far from where (a b)^(3/2) overflows
_BLOCK = 2**7  # rows and columns at a time, so that the temporaries stay in cache

# The trapezoid rule in log k, which converges geometrically.
_SCALES = np.exp(np.arange(math.log(0.2), math.log(4.5), 0.14))


@functools.cache
def _weights() -> Array:
    """On first use, as scipy.stats takes longer to import than a short run takes to train."""
    weights = _SCALES * scipy.stats.kstwobign.pdf(_SCALES)
    return np.asarray(weights / weights.sum())


def nngp_kernel(x: ArrayLike, y: ArrayLike, weight_variance: float) -> Array:
    """N: the covariance of the network's outputs at x and y over initialisations."""

    def block(pairs: _Pairs) -> Array:
        return pairs.average(lambda root, *_: np.arctan2(pairs.dot, root))

    return _by_blocks(block, x, y, weight_variance)


def tangent_kernel(x: ArrayLike, y: ArrayLike, weight_variance: float) -> Array:
    """K: how far a unit gradient step on f(y) moves f(x)."""

    def block(pairs: _Pairs) -> Array:
        return pairs.dot * pairs.average(lambda root, *_: 1 / root) / weight_variance

    return _by_blocks(block, x, y, weight_variance)


def nngp_kernel_derivative(
    x: ArrayLike, y: ArrayLike, weight_variance: float, coordinate: int = 0
) -> Array:
    """dN/dx_i, with i the `coordinate`. For the critic's input (s, t), -1 gives d/dt."""

    def block(pairs: _Pairs) -> Array:
        y_i, y_across = pairs.y[:, coordinate], pairs.across(coordinate)[1]
        return math.sqrt(weight_variance) * pairs.average(
            lambda root, k2, _: (k2 * y_i + pairs.xx * y_across) / (pairs.xx + k2) / root
        )

    return _by_blocks(block, x, y, weight_variance, coordinate)


def tangent_kernel_derivative(
    x: ArrayLike, y: ArrayLike, weight_variance: float, coordinate: int = 0
) -> Array:
    """dK/dx_i, with i the `coordinate`. For the critic's input (s, t), -1 gives d/dt."""

    def block(pairs: _Pairs) -> Array:
        x_i, y_i = pairs.x[:, coordinate, None], pairs.y[:, coordinate]
        along, across = pairs.dot * x_i, pairs.dot * pairs.yy * pairs.across(coordinate)[0]
        return pairs.average(
            lambda root, _, k2: (y_i - (k2 * along + across) / root**2) / root
        ) / math.sqrt(weight_variance)

    return _by_blocks(block, x, y, weight_variance, coordinate)


class _Pairs:
    """The geometry of all pairs of rows, scaled so that w = 1.

    The angle comes from differences of unit vectors. For large parallel inputs, a b - c^2 as it
    stands would cancel to noise.
    """

    def __init__(self, x: Array, y: Array) -> None:
        self.x, self.y, self.dot = x, y, x @ y.T
        self.xx, self.yy = (x * x).sum(axis=1)[:, None], (y * y).sum(axis=1)
        self._u = x / np.sqrt(np.where(self.xx > 0, self.xx, 1))
        self._v = y / np.sqrt(np.where(self.yy > 0, self.yy, 1))[:, None]
        chords = [
            scipy.spatial.distance.cdist(self._u, sign * self._v, "sqeuclidean") for sign in (1, -1)
        ]
        self._versine = np.minimum(*chords) / 2  # 1 - |cos|
        self._area = self.xx * self.yy * chords[0] * chords[1] / 4  # x.x y.y - (x.y)^2

    def across(self, i: int) -> tuple[Array, Array]:
        """Coordinate i of the part of x that is orthogonal to y, and the other way round."""
        u, v, sign = self._u[:, i, None], self._v[:, i], np.where(self.dot < 0, -1, 1)
        return (
            np.sqrt(self.xx) * (u - sign * v + sign * v * self._versine),
            np.sqrt(self.yy) * (v - sign * u + sign * u * self._versine),
        )

    def average(self, term: Callable[[Array, float, float], Array]) -> Array:
        """2/(3 pi) E term(sqrt(a b - c^2), k^2, k'^2)."""
        total = np.zeros_like(self.dot)
        for k2, weight in zip(_SCALES**2, _weights(), strict=True):
            first = self._area + k2 * self.yy
            for other_k2, other_weight in zip(_SCALES**2, _weights(), strict=True):
                root = np.sqrt(first + other_k2 * (self.xx + k2))
                total += weight * other_weight * term(root, k2, other_k2)
        return 2 / (3 * math.pi) * total


def checked_points(x: ArrayLike, y: ArrayLike, *coordinates: int) -> tuple[Array, Array]:
    """The arguments of a kernel in float64, or a ValueError that says what is wrong with them."""
    x, y = checks.real_array("x", x), checks.real_array("y", y)
    if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1] or not x.shape[1]:
        raise ValueError(f"x and y must have shapes (N, d) and (M, d), got {x.shape} and {y.shape}")
    if len(x) * len(y) > MAX_ENTRIES:
        raise ValueError(
            f"a {len(x):,} x {len(y):,} kernel matrix is above the limit of {MAX_ENTRIES:,} entries"
        )
    for coordinate in coordinates:
        checks.integer("coordinate", coordinate, -x.shape[1], x.shape[1] - 1)
    return x, y


def _by_blocks(
    block: Callable[[_Pairs], Array],
    x: ArrayLike,
    y: ArrayLike,
    weight_variance: float,
    coordinate: int = 0,
) -> Array:
    x, y = checked_points(x, y, coordinate)
    scale = math.sqrt(checks.number("weight_variance", weight_variance, positive=True))
    if max(np.abs(x).max(initial=0), np.abs(y).max(initial=0)) > LARGEST_INPUT / scale:
        raise ValueError(
            f"x and y must be at most {LARGEST_INPUT:g} / sqrt(weight_variance) in size"
        )
    result = np.empty((len(x), len(y)))
    height = max(_BLOCK, _BLOCK**2 // max(len(y), 1))
    length = _BLOCK**2 // max(min(height, len(x)), 1)
    for top in range(0, len(x), height):
        for left in range(0, len(y), length):
            rows, columns = slice(top, top + height), slice(left, left + length)
            result[rows, columns] = block(_Pairs(scale * x[rows], scale * y[columns]))
    return result
