"""The kernels of infinitely wide networks. With one hidden layer and W ~ N(0, w I), they are

    N(x, y) = 1/3 E[phi(W.x) phi(W.y)]          K(x, y) = (x.y) 1/3 E[phi'(W.x) phi'(W.y)]

The 1/3 is the mean square of the frozen head, C ~ Unif(-1, 1). Each further hidden layer has
weights ~ N(0, 1) that train, and divides its sum by sqrt(n). For (u, v) Gaussian with covariance N:

    N' = E[phi(u) phi(v)]                       K' = N' + K E[phi'(u) phi'(v)]

Each function takes x (N, d) and y (M, d), and returns (N, M) in float64.
"""

import math
from collections.abc import Callable
from typing import get_args

import numpy as np
import scipy
from numpy.typing import ArrayLike

from ct_theory.activations import (
    ActivationName,
    Covariance,
    ErfMixture,
    Relu,
    activation_named,
    tanh_mixture,
)
from custom_envs import checks
from custom_envs.checks import Array

HEAD_VARIANCE = 1 / 3
MAX_DEPTH = 64
MAX_ENTRIES = 2**28  # 2 GiB
LARGEST_INPUT = 1e40  # of sqrt(w) x; beyond any float32, and far from where (a b)^(3/2) overflows
_BLOCK = 2**7  # rows and columns at a time, so that the temporaries stay in cache


def nngp_kernel(
    x: ArrayLike,
    y: ArrayLike,
    weight_variance: float,
    activation: ActivationName = "tanh",
    depth: int = 1,
) -> Array:
    """N: the covariance of f(x) and f(y) over initialisations, with `depth` hidden layers."""
    phi = _checked_activation(activation, depth)

    def block(pairs: _Pairs) -> Array:
        pair = pairs.covariance
        for _ in range(depth - 1):
            pair = _after_a_layer(pair, phi)
        return HEAD_VARIANCE * phi.values(pair)

    return _by_blocks(block, x, y, weight_variance)


def tangent_kernel(
    x: ArrayLike,
    y: ArrayLike,
    weight_variance: float,
    activation: ActivationName = "tanh",
    depth: int = 1,
) -> Array:
    """K: how far a unit gradient step on f(y) moves f(x), if all `depth` hidden layers train."""
    phi = _checked_activation(activation, depth)

    def block(pairs: _Pairs) -> Array:
        pair = pairs.covariance
        kernel = pairs.dot / weight_variance
        for _ in range(depth - 1):
            slopes = phi.slopes(pair)
            pair = _after_a_layer(pair, phi)
            kernel = pair.between + kernel * slopes
        return HEAD_VARIANCE * kernel * phi.slopes(pair)

    return _by_blocks(block, x, y, weight_variance)


def _checked_activation(activation: ActivationName, depth: int) -> Relu | ErfMixture:
    checks.integer("depth", depth, 1, MAX_DEPTH)
    checks.choice("activation", activation, get_args(ActivationName))
    return activation_named(activation)


def _after_a_layer(pair: Covariance, phi: Relu | ErfMixture) -> Covariance:
    """The covariance of the next layer's sums."""
    of_u, of_v = (phi.values(Covariance.of(own, own, own)) for own in (pair.of_u, pair.of_v))
    return Covariance.of(of_u, of_v, phi.values(pair))


def nngp_kernel_derivative(
    x: ArrayLike, y: ArrayLike, weight_variance: float, coordinate: int = 0
) -> Array:
    """dN/dx_i of one tanh layer, with i the `coordinate`. For the critic, -1 gives d/dt."""

    def block(pairs: _Pairs) -> Array:
        y_i, y_across = pairs.y[:, coordinate], pairs.across(coordinate)[1]
        return math.sqrt(weight_variance) * pairs.average(
            lambda root, k2, _: (k2 * y_i + pairs.xx * y_across) / (pairs.xx + k2) / root
        )

    return _by_blocks(block, x, y, weight_variance, coordinate)


def tangent_kernel_derivative(
    x: ArrayLike, y: ArrayLike, weight_variance: float, coordinate: int = 0
) -> Array:
    """dK/dx_i of one tanh layer, with i the `coordinate`. For the critic, -1 gives d/dt."""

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
        area = self.xx * self.yy * chords[0] * chords[1] / 4  # x.x y.y - (x.y)^2
        self.covariance = Covariance(self.xx, self.yy, self.dot, area)

    def across(self, i: int) -> tuple[Array, Array]:
        """Coordinate i of the part of x that is orthogonal to y, and the other way round."""
        u, v, sign = self._u[:, i, None], self._v[:, i], np.where(self.dot < 0, -1, 1)
        return (
            np.sqrt(self.xx) * (u - sign * v + sign * v * self._versine),
            np.sqrt(self.yy) * (v - sign * u + sign * u * self._versine),
        )

    def average(self, term: Callable[[Array, float, float], Array]) -> Array:
        """2/(3 pi) E term(sqrt(a b - c^2), k^2, k'^2), over the scales of tanh."""
        return HEAD_VARIANCE * tanh_mixture().average(self.covariance, term)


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
