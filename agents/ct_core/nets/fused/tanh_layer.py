"""Numba kernels for the linearized tanh layer:

    f(x) = n^(-1/2) sum_k C_k [tanh(u_k) + v_k tanh'(u_k)],      u = x W,  v = x D

Arrays are C-ordered float32 with the seed first and the hidden unit last: x is (seeds, points,
inputs), W and D are (seeds, inputs, n) and C is (seeds, outputs, n). The units go `LANES` at a time
and the points `BLOCK` at a time, so the work stays in cache and no (points, n) array exists.

A narrow layer, with few inputs and outputs, stays in registers: its input count reaches the
compiler as the length of the tuple `unrolled`. A wide layer (`unrolled` is None) goes through small
matrix products. Numba drops the branch that a None rules out.

All the kernels are in this one file, as the cache notices edits only here and in lanes.py.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ct_core.nets.fused.kernel_cache import cached_kernel
from ct_core.nets.fused.lanes import LANES, Lanes, load, prefetch, store, total, zeros

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Unrolled = tuple[int, ...] | None
Function = TypeVar("Function", bound=Callable[..., Any])

BLOCK = 64  # points
TILE = 256  # units between two sums across the lanes, in a wide layer
STRIP = 1024  # units of a row that a single point reads in one go

_ZERO, _ONE, _TWO = np.float32(0), np.float32(1), np.float32(2)

# tanh(u) ~ u P(u^2) / Q(u^2): a minimax fit of the relative error on [0, 7.5].
_P = tuple(np.array([0.99999991699, 0.12968862648, 2.9979151599e-3, 1.1949929589e-5], np.float32))
_Q = tuple(np.array([0.46302125804, 2.4005997009e-2, 2.4537731134e-4, 2.6293756379e-7], np.float32))
# cosh(u) ~ 1 + u^2 R(u^2): a minimax fit of the absolute error of 1 / cosh^2.
_R = tuple(np.array([0.5000025724, 0.04165946219, 1.393865755e-3, 2.3642802e-5, 3.704859e-7], "f"))
_LARGEST_SQUARE = np.float32(7.5**2)


def _compiled(**options: object) -> Callable[[Function], Function]:
    return cast(Any, njit)(error_model="numpy", **options)  # type: ignore[no-any-return]


_NOT_FROM_PYTHON = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # quicker to compile
_helper = _compiled(forceinline=True, **_NOT_FROM_PYTHON)
_routine = _compiled(**_NOT_FROM_PYTHON)


def unrolled_for(inputs: int, outputs: int) -> Unrolled:
    """Which path a layer takes. The narrow one computes tanh anew for each output."""
    return (0,) * inputs if inputs <= 4 and outputs <= 2 else None


@_helper
def tanh(u: Lanes) -> Lanes:
    """Within 7e-7 of tanh, and exactly +-1 beyond 7.6. A call to libm would not vectorise."""
    z = min(u * u, _LARGEST_SQUARE)
    numerator = ((_P[3] * z + _P[2]) * z + _P[1]) * z + _P[0]
    denominator = (((_Q[3] * z + _Q[2]) * z + _Q[1]) * z + _Q[0]) * z + _ONE
    return max(min(u * numerator / denominator, _ONE), -_ONE)


@_helper
def tanh_slope(u: Lanes) -> Lanes:
    """Within 7e-7 of tanh' = 1 / cosh^2, in two thirds of the operations of 1 - tanh^2."""
    z = u * u
    cosh = ((((_R[4] * z + _R[3]) * z + _R[2]) * z + _R[1]) * z + _R[0]) * z + _ONE
    return _ONE / (cosh * cosh)


@_helper
def _unit(u: Lanes, v: Lanes, initial: np.float32) -> Lanes:
    h = tanh(u)
    return initial * h + v * (_ONE - h * h)


@_helper
def _unit_and_rate(u: Lanes, v: Lanes, du: Lanes, dv: Lanes, initial: np.float32) -> Any:
    """A unit, and its derivative as (u, v) move at (du, dv); tanh'' = -2 tanh tanh'."""
    h = tanh(u)
    slope = _ONE - h * h
    return initial * h + v * slope, slope * ((initial * du + dv) - h * v * (_TWO * du))


@_helper
def _scratch(rows: int, columns: int) -> Floats:
    """Zeros that start on a cache line: a load across two lines costs double."""
    memory = np.zeros(rows * columns + 16, np.float32)
    skip = -(np.intp(memory.ctypes.data) // 4) % 16
    return memory[skip : skip + rows * columns].reshape(rows, columns)


@_helper
def _whole(weights: Floats) -> int:
    """The number of units that fill whole lanes."""
    return int(weights.shape[1] - weights.shape[1] % LANES)


@_helper
def _dot(x: Floats, p: int, weights: Floats, k: int, inputs: int) -> Lanes:
    """x[p] @ weights[:, k : k + LANES]."""
    result = x[p, 0] * load(weights, 0, k)
    for i in range(1, inputs):
        result = result + x[p, i] * load(weights, i, k)
    return result


@_helper
def _narrow_output(
    x: Floats, W: Floats, D: Floats, C: Floats, inputs: int, initial: np.float32, out: Floats
) -> None:
    for p in range(len(x)):
        for j in range(len(C)):
            sums = zeros()
            for k in range(0, _whole(W), LANES):
                u, v = _dot(x, p, W, k, inputs), _dot(x, p, D, k, inputs)
                sums = sums + load(C, j, k) * _unit(u, v, initial)
            out[p, j] += total(sums)


@_helper
def _narrow_derivative(
    x: Floats,
    direction: Floats,
    W: Floats,
    D: Floats,
    C: Floats,
    inputs: int,
    initial: np.float32,
    out: Floats,
    rate: Floats,
) -> None:
    for j in range(len(C)):
        sums, rate_sums = _scratch(len(x), LANES), _scratch(len(x), LANES)
        for k in range(0, _whole(W), LANES):
            du, dv = _dot(direction, 0, W, k, inputs), _dot(direction, 0, D, k, inputs)
            head = load(C, j, k)
            for p in range(len(x)):
                u, v = _dot(x, p, W, k, inputs), _dot(x, p, D, k, inputs)
                unit, unit_rate = _unit_and_rate(u, v, du, dv, initial)
                store(sums, p, 0, load(sums, p, 0) + head * unit)
                store(rate_sums, p, 0, load(rate_sums, p, 0) + head * unit_rate)
        for p in range(len(x)):
            out[p, j] += total(load(sums, p, 0))
            rate[p, j] += total(load(rate_sums, p, 0))


@_helper
def _add_narrow_gradient(
    x: Floats, coefficients: Floats, W: Floats, C: Floats, inputs: int, out: Floats
) -> None:
    for j in range(len(C)):
        weighted = np.zeros((len(x), 4), np.float32)
        for p in range(len(x)):
            for i in range(inputs):
                weighted[p, i] = coefficients[p, j] * x[p, i]
        for k in range(0, _whole(W), LANES):
            a = b = c = d = zeros()  # one for each input; the compiler drops those beyond
            for p in range(len(x)):
                slope = tanh_slope(_dot(x, p, W, k, inputs))
                a, b = a + weighted[p, 0] * slope, b + weighted[p, 1] * slope
                c, d = c + weighted[p, 2] * slope, d + weighted[p, 3] * slope
            for i, sums in enumerate((a, b, c, d)):
                if i < inputs:
                    store(out, i, k, load(out, i, k) + load(C, j, k) * sums)


@_helper
def _panel(weights: Floats, k: int, panel: Floats) -> Floats:
    """weights[:, k : k + LANES], copied together: rows that are 2^j apart evict each other."""
    for i in range(len(weights)):
        store(panel, i, 0, load(weights, i, k))
        for line in range(0, LANES, 16):  # the hardware cannot follow so many rows
            prefetch(weights, i, k + LANES + line)
    return panel


@_routine
def _multiply(a: Floats, panel: Floats, out: Floats) -> None:
    """out = a @ panel, four rows at a time. The last row stands in for those that are missing."""
    last = len(a) - 1
    for r0 in range(0, len(a), 4):
        r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
        a0, a1, a2, a3 = a[r0], a[r1], a[r2], a[r3]
        s0 = s1 = s2 = s3 = zeros()
        for i in range(a.shape[1]):
            row = load(panel, i, 0)
            s0, s1, s2, s3 = s0 + a0[i] * row, s1 + a1[i] * row, s2 + a2[i] * row, s3 + a3[i] * row
        store(out, r0, 0, s0)
        store(out, r1, 0, s1)
        store(out, r2, 0, s2)
        store(out, r3, 0, s3)


@_routine
def _add_readout(hidden: Floats, C: Floats, first: int, count: int, out: Floats) -> None:
    """out += hidden[:, :count] @ C[:, first : first + count]', four points at a time."""
    for p in range(0, len(out), 4):
        for j in range(len(C)):
            s0 = s1 = s2 = s3 = zeros()
            for k in range(0, count, LANES):
                head = load(C, j, first + k)
                s0, s1 = s0 + head * load(hidden, p, k), s1 + head * load(hidden, p + 1, k)
                s2, s3 = s2 + head * load(hidden, p + 2, k), s3 + head * load(hidden, p + 3, k)
            for offset, sums in enumerate((total(s0), total(s1), total(s2), total(s3))):
                if p + offset < len(out):
                    out[p + offset, j] += sums


@_helper
def _single_output(
    x: Floats,
    W: Floats,
    D: Floats,
    C: Floats,
    initial: np.float32,
    backwards: np.bool_ | bool,
    out: Floats,
) -> None:
    """One point uses each weight once, so it waits on memory, which is quickest along the rows.

    A pass that goes `backwards` begins with the strips that the last one left in the cache.
    """
    work, last = _scratch(2, STRIP), len(W) - 1
    strips = -(-_whole(W) // STRIP)
    for strip in range(strips):
        first = STRIP * (strips - 1 - strip if backwards else strip)
        count = min(STRIP, _whole(W) - first)
        work[:] = 0
        for i in range(0, len(W), 4):
            i1, i2, i3 = min(i + 1, last), min(i + 2, last), min(i + 3, last)
            x0, x1 = x[0, i], x[0, i1] * np.float32(i + 1 <= last)
            x2, x3 = x[0, i2] * np.float32(i + 2 <= last), x[0, i3] * np.float32(i + 3 <= last)
            for k in range(count // LANES):
                at, to = first + k * LANES, k * LANES
                u = load(work, 0, to) + x0 * load(W, i, at) + x1 * load(W, i1, at)
                v = load(work, 1, to) + x0 * load(D, i, at) + x1 * load(D, i1, at)
                store(work, 0, to, u + x2 * load(W, i2, at) + x3 * load(W, i3, at))
                store(work, 1, to, v + x2 * load(D, i2, at) + x3 * load(D, i3, at))
        for k in range(0, count, LANES):
            store(work, 0, k, _unit(load(work, 0, k), load(work, 1, k), initial))
        for j in range(0, len(C), 4):
            j1, j2, j3 = min(j + 1, len(C) - 1), min(j + 2, len(C) - 1), min(j + 3, len(C) - 1)
            s0 = s1 = s2 = s3 = zeros()
            for k in range(0, count, LANES):
                unit = load(work, 0, k)
                s0, s1 = s0 + unit * load(C, j, first + k), s1 + unit * load(C, j1, first + k)
                s2, s3 = s2 + unit * load(C, j2, first + k), s3 + unit * load(C, j3, first + k)
            for offset, sums in enumerate((total(s0), total(s1), total(s2), total(s3))):
                if j + offset < len(C):
                    out[0, j + offset] += sums


@_helper
def _wide_output(
    x: Floats,
    direction: Floats | None,
    W: Floats,
    D: Floats,
    C: Floats,
    initial: np.float32,
    out: Floats,
    rate: Floats,
) -> None:
    rows = len(x) + 3  # as `_add_readout` reads whole fours
    panel, us, vs = _scratch(len(W), LANES), _scratch(rows, LANES), _scratch(rows, LANES)
    hidden = _scratch(rows, TILE + 16)
    if direction is not None:
        rates, du, dv = _scratch(rows, TILE + 16), _scratch(1, LANES), _scratch(1, LANES)
    for first in range(0, _whole(W), TILE):
        count = min(TILE, _whole(W) - first)
        for k in range(0, count, LANES):
            _multiply(x, _panel(W, first + k, panel), us)
            if direction is not None:
                store(du, 0, 0, _dot(direction, 0, panel, 0, len(W)))
            _multiply(x, _panel(D, first + k, panel), vs)
            if direction is not None:
                store(dv, 0, 0, _dot(direction, 0, panel, 0, len(W)))
            for p in range(len(x)):
                u, v = load(us, p, 0), load(vs, p, 0)
                if direction is None:
                    store(hidden, p, k, _unit(u, v, initial))
                else:
                    unit, unit_rate = _unit_and_rate(u, v, load(du, 0, 0), load(dv, 0, 0), initial)
                    store(hidden, p, k, unit)
                    store(rates, p, k, unit_rate)
        _add_readout(hidden, C, first, count, out)
        if direction is not None:
            _add_readout(rates, C, first, count, rate)


@_helper
def _add_wide_gradient(x: Floats, coefficients: Floats, W: Floats, C: Floats, out: Floats) -> None:
    panel, heads = _scratch(len(W), LANES), _scratch(len(C), LANES)
    us, signal = _scratch(max(x.shape), LANES), _scratch(len(x), LANES)
    transposed = np.ascontiguousarray(x.T)
    for k in range(0, _whole(W), LANES):
        _multiply(x, _panel(W, k, panel), us)
        _multiply(coefficients, _panel(C, k, heads), signal)
        _panel(out, k, panel)
        for p in range(len(x)):
            store(signal, p, 0, load(signal, p, 0) * tanh_slope(load(us, p, 0)))
        _multiply(transposed, signal, us)
        for i in range(len(W)):
            store(out, i, k, load(panel, i, 0) + load(us, i, 0))


@_routine
def _output(
    x: Floats,
    W: Floats,
    D: Floats,
    C: Floats,
    unrolled: Unrolled,
    initial: np.float32,
    backwards: np.bool_ | bool,
    out: Floats,
) -> None:
    if unrolled is not None:
        _narrow_output(x, W, D, C, len(unrolled), initial, out)
    elif unrolled is None and len(x) == 1:
        _single_output(x, W, D, C, initial, backwards, out)
    elif unrolled is None:
        for p in range(0, len(x), BLOCK):
            block = out[p : p + BLOCK]
            _wide_output(x[p : p + BLOCK], None, W, D, C, initial, block, block)


@_routine
def _derivative(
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
    for p in range(0, len(x), BLOCK):
        points, outs, rates = x[p : p + BLOCK], out[p : p + BLOCK], rate[p : p + BLOCK]
        if unrolled is None:
            _wide_output(points, direction, W, D, C, initial, outs, rates)
        else:
            _narrow_derivative(points, direction, W, D, C, len(unrolled), initial, outs, rates)


@_routine
def _weight_gradient(
    x: Floats, coefficients: Floats, W: Floats, C: Floats, unrolled: Unrolled, out: Floats
) -> None:
    for p in range(0, len(x), BLOCK):
        if unrolled is None:
            _add_wide_gradient(x[p : p + BLOCK], coefficients[p : p + BLOCK], W, C, out)
        else:
            _add_narrow_gradient(
                x[p : p + BLOCK], coefficients[p : p + BLOCK], W, C, len(unrolled), out
            )


@_routine
def _rest(weights: Floats) -> Floats:
    """The units beyond the whole lanes, filled up with silent ones."""
    rest = np.zeros((len(weights), LANES), np.float32)
    for i in range(len(weights)):
        for k in range(weights.shape[1] % LANES):
            rest[i, k] = weights[i, _whole(weights) + k]
    return rest


@_routine
def _add_rest(rest: Floats, weights: Floats) -> None:
    for i in range(len(weights)):
        for k in range(weights.shape[1] % LANES):
            weights[i, _whole(weights) + k] += rest[i, k]


@_routine
def _normalise(out: Floats, width: int) -> None:
    for p in range(len(out)):
        for j in range(out.shape[1]):
            out[p, j] *= np.float32(1 / np.sqrt(width))


@_routine
def _layer(
    x: Floats,
    W: Floats,
    D: Floats,
    C: Floats,
    unrolled: Unrolled,
    initial: np.float32,
    backwards: np.bool_ | bool,
    out: Floats,
) -> None:
    _output(x, W, D, C, unrolled, initial, backwards, out)
    if W.shape[1] % LANES:
        _output(x, _rest(W), _rest(D), _rest(C), unrolled, initial, backwards, out)
    _normalise(out, W.shape[1])


@cached_kernel
def output(
    x: Floats, W: Floats, D: Floats, C: Floats, unrolled: Unrolled, initial: np.float32, out: Floats
) -> None:
    """Write f(x) into `out`, zeros of shape (seeds, points, outputs).

    `initial` weighs the term without D: 1 gives f, and 0 its derivative in the weights along D.
    """
    for s in range(len(x)):
        _layer(x[s], W[s], D[s], C[s], unrolled, initial, np.bool_(False), out[s])


@cached_kernel
def closed_loop(
    states: Doubles,
    actions: Floats,
    F: Doubles,
    G: Doubles,
    offsets: Doubles,
    low: Doubles,
    high: Doubles,
    W: Floats,
    D: Floats,
    C: Floats,
    unrolled: Unrolled,
    initial: np.float32,
    shared_W: Floats,
    shared_D: Floats,
    shared_C: Floats,
) -> None:
    """Iterate a_k = f(s_k) and s_{k+1} = s_k F + clip(a_k) G + offset_k, from the first states.

    `states`, `actions` and `offsets` are (seeds, steps, size), with one more step of states. A
    `shared` layer that has any units is a term in D alone, added to each output. One seed plays to
    the end before the next, so its weights stay in cache.
    """
    x, extra = np.zeros((1, W.shape[1]), np.float32), np.zeros((1, 1), np.float32)
    for s in range(len(states)):
        for k in range(actions.shape[1]):
            for i in range(x.shape[1]):
                x[0, i], states[s, k + 1, i] = states[s, k, i], offsets[s, k, i]
            _layer(x, W[s], D[s], C[s], unrolled, initial, k % 2 == 1, actions[s, k : k + 1])
            extra[0, 0] = 0
            if shared_W.shape[2]:
                _layer(x, shared_W[s], shared_D[s], shared_C[s], unrolled, _ZERO, k % 2 == 1, extra)
            for j in range(len(F)):
                for i in range(x.shape[1]):
                    states[s, k + 1, i] += states[s, k, j] * F[j, i]
            for j in range(len(G)):
                actions[s, k, j] += extra[0, 0]
                applied = max(min(np.float64(actions[s, k, j]), high[j]), low[j])
                for i in range(x.shape[1]):
                    states[s, k + 1, i] += applied * G[j, i]


@cached_kernel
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
    for s in range(len(x)):
        _derivative(x[s], direction, W[s], D[s], C[s], unrolled, initial, out[s], rate[s])
        if W.shape[2] % LANES:
            Ws, Ds, Cs = _rest(W[s]), _rest(D[s]), _rest(C[s])
            _derivative(x[s], direction, Ws, Ds, Cs, unrolled, initial, out[s], rate[s])
        _normalise(out[s], W.shape[2])
        _normalise(rate[s], W.shape[2])


@cached_kernel
def weight_gradient(
    x: Floats, coefficients: Floats, W: Floats, C: Floats, unrolled: Unrolled, out: Floats
) -> None:
    """Write the gradient in D of n^(1/2) sum(coefficients * f(x)) into `out`, zeros like D."""
    for s in range(len(x)):
        _weight_gradient(x[s], coefficients[s], W[s], C[s], unrolled, out[s])
        if W.shape[2] % LANES:
            rest = _rest(out[s])
            _weight_gradient(x[s], coefficients[s], _rest(W[s]), _rest(C[s]), unrolled, rest)
            _add_rest(rest, out[s])
