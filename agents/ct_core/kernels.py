"""Numba kernels for the linearized tanh layer, threaded across seeds. The caller applies n^(-1/2).

    f(x) = sum_k C_k [tanh(u_k) + v_k tanh'(u_k)],      u = x W,  v = x D

Arrays are C-ordered float32 with the seed first and the hidden unit last: x is (seeds, points,
inputs), W and D are (seeds, inputs, n) and C is (seeds, outputs, n). The units are taken a tile at
a time, so the weights stay in cache and no (points, n) array exists.

A narrow layer, with few inputs and outputs, is one vectorised loop over the units: its input count
reaches the compiler as the length of the tuple `unrolled`. A wide layer (`unrolled` is None) goes
through matrix products on blocks of points. Numba drops the branch that a None rules out.

Indices into the units are unsigned, since Numba's check for negative ones blocks vectorisation.
Everything compiled is in this one file, as Numba's cache notices no edit in another.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Unrolled = tuple[int, ...] | None
Function = TypeVar("Function", bound=Callable[..., Any])

TILE = 512  # hidden units
BLOCK = 8  # points in a matrix product
BUNCH = 4  # points in the loop of a narrow layer's gradient
GROUP = 8  # rows of weights that a matrix product reads at once

_ZERO, _ONE, _TWO = np.float32(0), np.float32(1), np.float32(2)

# tanh(u) ~ u P(u^2) / Q(u^2): a minimax fit of the relative error on [0, 7.5].
_P = tuple(np.array([0.99999991699, 0.12968862648, 2.9979151599e-3, 1.1949929589e-5], np.float32))
_Q = tuple(np.array([0.46302125804, 2.4005997009e-2, 2.4537731134e-4, 2.6293756379e-7], np.float32))
_LARGEST_SQUARE = np.float32(7.5**2)


def _compiled(*liberties: str, **options: bool) -> Callable[[Function], Function]:
    # Without "arcp": a true division has a unit of its own, and leaves the multipliers free.
    fastmath = {"contract", "nnan", "nsz", *liberties}
    return cast(Any, njit)(fastmath=fastmath, error_model="numpy", **options)  # type: ignore[no-any-return]


def unrolled_for(inputs: int, outputs: int) -> Unrolled:
    """Which path a layer takes. The narrow one computes tanh anew for each output."""
    return (0,) * inputs if inputs <= 4 and outputs <= 2 else None


@_compiled()
def tanh(u: np.float32) -> np.float32:
    """Within 7e-7 of tanh, and exactly +-1 beyond 7.6. A call to libm would not vectorise."""
    z = min(u * u, _LARGEST_SQUARE)
    numerator = ((_P[3] * z + _P[2]) * z + _P[1]) * z + _P[0]
    denominator = (((_Q[3] * z + _Q[2]) * z + _Q[1]) * z + _Q[0]) * z + _ONE
    ratio: np.float32 = u * numerator / denominator
    return max(min(ratio, _ONE), -_ONE)


@_compiled("reassoc")
def _sum(total: np.float32, term: np.float32) -> np.float32:
    """The one addition that may be reordered, as a vectorised sum over the units must be.

    Numba optimises the code that it caches once more than the code that it runs at first. If all
    arithmetic could be reordered, the two would round differently, and a resumed run would drift.
    """
    return total + term


@_compiled()
def _unit(u: np.float32, v: np.float32, initial: np.float32) -> np.float32:
    h = tanh(u)
    return np.float32(initial * h + v * (_ONE - h * h))


@_compiled()
def _unit_and_rate(
    u: np.float32, v: np.float32, du: np.float32, dv: np.float32, initial: np.float32
) -> tuple[np.float32, np.float32]:
    """A unit, and its derivative as (u, v) move at (du, dv); tanh'' = -2 tanh tanh'."""
    h = tanh(u)
    slope = _ONE - h * h
    return initial * h + v * slope, slope * (initial * du + dv - _TWO * h * v * du)


@_compiled()
def _multiply(x: Floats, weights: Floats, first: int, count: int, out: Floats) -> None:
    """out[p, :count] = x[p] @ weights[:, first : first + count]."""
    grouped = len(weights) - len(weights) % GROUP
    for p in range(len(x)):
        for k in range(count):
            out[p, k] = _ZERO
    for row in range(0, grouped, GROUP):
        for p in range(len(x)):
            for k in range(count):
                total = out[p, k]
                for i in range(GROUP):
                    total += x[p, np.uint64(row + i)] * weights[np.uint64(row + i), first + k]
                out[p, k] = total
    for row in range(grouped, len(weights)):
        for p in range(len(x)):
            for k in range(count):
                out[p, k] += x[p, row] * weights[row, first + k]


@_compiled()
def _add_readout(hidden: Floats, head: Floats, first: int, count: int, out: Floats) -> None:
    """out[p] += head[:, first : first + count] @ hidden[p, :count]."""
    for j in range(len(head)):
        for p in range(len(out)):
            total = _ZERO
            for k in range(count):
                total = _sum(total, head[j, first + k] * hidden[p, k])
            out[p, j] += total


@_compiled()
def _tile(start: int, width: int) -> tuple[Any, Any]:
    return np.uint64(start), np.uint64(min(TILE, width - start))


@_compiled()
def _output(
    x: Floats, W: Floats, D: Floats, C: Floats, unrolled: Unrolled, initial: np.float32, out: Floats
) -> None:
    if unrolled is None:
        us, vs = np.empty((BLOCK, TILE), np.float32), np.empty((BLOCK, TILE), np.float32)
    for start in range(0, W.shape[1], TILE):
        first, count = _tile(start, W.shape[1])
        if unrolled is None:
            for begin in range(0, len(x), BLOCK):
                block = x[begin : begin + BLOCK]
                _multiply(block, W, first, count, us)
                _multiply(block, D, first, count, vs)
                for p in range(len(block)):
                    for k in range(count):
                        us[p, k] = _unit(us[p, k], vs[p, k], initial)
                _add_readout(us, C, first, count, out[begin : begin + BLOCK])
        else:
            for p in range(len(x)):
                for j in range(len(C)):
                    total = _ZERO
                    for k in range(count):
                        u = v = _ZERO
                        for i in range(len(unrolled)):
                            u += x[p, i] * W[i, first + k]
                            v += x[p, i] * D[i, first + k]
                        total = _sum(total, C[j, first + k] * _unit(u, v, initial))
                    out[p, j] += total


@_compiled()
def _output_and_derivative(
    x: Floats,
    direction: Floats,
    W: Floats,
    D: Floats,
    C: Floats,
    unrolled: Unrolled,
    initial: np.float32,
    out: Floats,
    rate: Floats,
) -> None:
    du, dv = np.empty((1, TILE), np.float32), np.empty((1, TILE), np.float32)
    if unrolled is None:
        us, vs = np.empty((BLOCK, TILE), np.float32), np.empty((BLOCK, TILE), np.float32)
    for start in range(0, W.shape[1], TILE):
        first, count = _tile(start, W.shape[1])
        _multiply(direction, W, first, count, du)
        _multiply(direction, D, first, count, dv)
        if unrolled is None:
            for begin in range(0, len(x), BLOCK):
                block = x[begin : begin + BLOCK]
                _multiply(block, W, first, count, us)
                _multiply(block, D, first, count, vs)
                for p in range(len(block)):
                    for k in range(count):
                        us[p, k], vs[p, k] = _unit_and_rate(
                            us[p, k], vs[p, k], du[0, k], dv[0, k], initial
                        )
                _add_readout(us, C, first, count, out[begin : begin + BLOCK])
                _add_readout(vs, C, first, count, rate[begin : begin + BLOCK])
        else:
            for p in range(len(x)):
                for j in range(len(C)):
                    total = total_rate = _ZERO
                    for k in range(count):
                        u = v = _ZERO
                        for i in range(len(unrolled)):
                            u += x[p, i] * W[i, first + k]
                            v += x[p, i] * D[i, first + k]
                        unit, unit_rate = _unit_and_rate(u, v, du[0, k], dv[0, k], initial)
                        total = _sum(total, C[j, first + k] * unit)
                        total_rate = _sum(total_rate, C[j, first + k] * unit_rate)
                    out[p, j] += total
                    rate[p, j] += total_rate


@_compiled()
def _weight_gradient(
    x: Floats, coefficients: Floats, W: Floats, C: Floats, unrolled: Unrolled, out: Floats
) -> None:
    if unrolled is None:
        us, signal = np.empty((BLOCK, TILE), np.float32), np.empty((BLOCK, TILE), np.float32)
    for start in range(0, W.shape[1], TILE):
        first, count = _tile(start, W.shape[1])
        if unrolled is None:
            for begin in range(0, len(x), BLOCK):
                block = x[begin : begin + BLOCK]
                _multiply(block, W, first, count, us)
                _multiply(coefficients[begin : begin + BLOCK], C, first, count, signal)
                for p in range(len(block)):
                    for k in range(count):
                        h = tanh(us[p, k])
                        signal[p, k] *= _ONE - h * h
                _add_outer(block, signal, first, count, out)
        else:
            _add_narrow_gradient(x, coefficients, W, C, unrolled, first, count, out)


@_compiled()
def _add_narrow_gradient(
    x: Floats,
    coefficients: Floats,
    W: Floats,
    C: Floats,
    unrolled: tuple[int, ...],
    first: int,
    count: int,
    out: Floats,
) -> None:
    """One tile. Several points share each load and store; the last point pads, with weight 0."""
    for j in range(len(C)):
        for begin in range(0, len(x), BUNCH):
            for k in range(count):
                for offset in range(BUNCH):
                    p = np.uint64(min(begin + offset, len(x) - 1))
                    coefficient = coefficients[p, j] * np.float32(begin + offset < len(x))
                    u = _ZERO
                    for i in range(len(unrolled)):
                        u += x[p, i] * W[i, first + k]
                    h = tanh(u)
                    share = coefficient * C[j, first + k] * (_ONE - h * h)
                    for i in range(len(unrolled)):
                        out[i, first + k] += x[p, i] * share


@_compiled()
def _add_outer(x: Floats, signal: Floats, first: int, count: int, out: Floats) -> None:
    """out[:, first : first + count] += x' @ signal[:, :count]."""
    for i in range(len(out)):
        if len(x) == BLOCK:  # a fixed length unrolls
            for k in range(count):
                total = out[i, first + k]
                for p in range(BLOCK):
                    total += x[p, i] * signal[p, k]
                out[i, first + k] = total
        else:
            for p in range(len(x)):
                for k in range(count):
                    out[i, first + k] += x[p, i] * signal[p, k]


@_compiled(parallel=True, cache=True)
def output(
    x: Floats, W: Floats, D: Floats, C: Floats, unrolled: Unrolled, initial: np.float32, out: Floats
) -> None:
    """Write f(x) into `out`, zeros of shape (seeds, points, outputs).

    `initial` weighs the term without D: 1 gives f, and 0 its derivative in the weights along D.
    """
    for seed in prange(len(x)):
        _output(x[seed], W[seed], D[seed], C[seed], unrolled, initial, out[seed])


@_compiled(parallel=True, cache=True)
def output_and_derivative(
    x: Floats,
    direction: Floats,
    W: Floats,
    D: Floats,
    C: Floats,
    unrolled: Unrolled,
    initial: np.float32,
    out: Floats,
    rate: Floats,
) -> None:
    """`output`, and in the same pass df/dx along the (1, inputs) `direction`, into `rate`."""
    for seed in prange(len(x)):
        _output_and_derivative(
            x[seed], direction, W[seed], D[seed], C[seed], unrolled, initial, out[seed], rate[seed]
        )


@_compiled(parallel=True, cache=True)
def weight_gradient(
    x: Floats, coefficients: Floats, W: Floats, C: Floats, unrolled: Unrolled, out: Floats
) -> None:
    """Write the gradient in D of sum(coefficients * f(x)) into `out`, zeros shaped like D."""
    for seed in prange(len(x)):
        _weight_gradient(x[seed], coefficients[seed], W[seed], C[seed], unrolled, out[seed])
