"""The code for one seed's linearized tanh layer, from which the kernels are put together:

    f(x) = n^(-1/2) sum_k C_k [tanh(u_k) + v_k tanh'(u_k)],      u = x W,  v = x D

x is (points, inputs), W and D are (inputs, n) and C is (outputs, n). A tile is `ROWS` points by
`UNITS` units, and stays in registers. The points go a block at a time, so that the weights of one
tile serve many of them from the nearest cache.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ct_core.nets.fused.codegen import (
    Floats,
    Index,
    Value,
    Variable,
    at_least,
    at_most,
    constant,
    scratch,
    span,
    where,
)
from ct_core.nets.fused.cpu import LANES, REGISTERS

UNITS = 2 * LANES  # two registers, so that each operation has another to overlap with
ROWS = REGISTERS // 8
TALL = 4  # rows for a single product, which else would have too few sums under way
FEW = REGISTERS // 8  # so many rows of weights stay in registers too

# tanh(u) ~ u P(u^2) / Q(u^2): a minimax fit of the relative error on [0, 7.5].
P = 0.99999991699, 0.12968862648, 2.9979151599e-3, 1.1949929589e-5
Q = 1.0, 0.46302125804, 2.4005997009e-2, 2.4537731134e-4, 2.6293756379e-7
# cosh(u) ~ R(u^2): a minimax fit of the absolute error of 1 / cosh^2.
R = 1.0, 0.5000025724, 0.04165946219, 1.393865755e-3, 2.3642802e-5, 3.704859e-7
LARGEST_SQUARE = 7.5**2

Panel = Callable[[Index], Value]  # a row of the weights, for one tile's units
Mask = Callable[[Value], Value]


class Shape(NamedTuple):
    """All that a kernel is compiled for."""

    inputs: int
    outputs: int
    width: int  # at least `UNITS`: a narrower layer is filled up with silent units
    scale: float  # n^(-1/2)
    initial: bool  # whether f has its term tanh(u_k)

    @property
    def block(self) -> int:
        """The points in a block: fewer with many outputs, as each has a vector of sums."""
        return min(max(96 // self.outputs * 4, 16), 64)


def tanh(u: Value) -> Value:
    """Within 7e-7 of tanh, and exactly +-1 beyond 7.6. A call to libm would not vectorise."""
    z = at_most(u * u, LARGEST_SQUARE)
    return at_least(at_most(u * _polynomial(P, z) / _polynomial(Q, z), 1.0), -1.0)


def tanh_slope(u: Value) -> Value:
    """Within 7e-7 of tanh' = 1 / cosh^2, in two thirds of the operations of 1 - tanh^2."""
    # A division takes as long as all the rest, so each serves two values. The limit keeps their
    # product finite, and leaves a slope of 7e-21 where a unit is saturated.
    low, high = _polynomial(R, at_most(u * u, 2000.0)).pieces(u.lanes // 2)
    inverse = 1 / (low * high)
    sech = (inverse * high).followed_by(inverse * low)
    return sech * sech


def unit(u: Value, v: Value, initial: bool) -> Value:
    if not initial:
        return v * tanh_slope(u)
    h = tanh(u)
    return h + v * (1 - h * h)


def unit_and_rate(u: Value, v: Value, du: Value, dv: Value, initial: bool) -> list[Value]:
    """A unit, and its derivative as (u, v) move at (du, dv); tanh'' = -2 tanh tanh'."""
    h = tanh(u)
    slope, bend = 1 - h * h, h * v * (2 * du)
    if initial:
        return [h + v * slope, slope * ((du + dv) - bend)]
    return [v * slope, slope * (dv - bend)]


def strips(width: int, lanes: int) -> Iterator[tuple[Index, Mask]]:
    """The first of each `lanes` units, and a function that silences the units that came before.

    The last strip ends at the last unit, and so may overlap another. No load is out of bounds.
    """
    last = (math.ceil(width / lanes) - 1) * lanes
    for k in span(width, lanes):
        if width % lanes == 0:
            yield k, lambda values: values
            continue
        is_new = constant([float(lane >= -width % lanes) for lane in range(lanes)])
        factor = where(k, "<", last, 1.0, is_new)
        yield at_most(k, width - lanes), factor.__mul__


def panel(weights: Floats, rows: int, k: Index, silence: Mask = lambda values: values) -> Panel:
    """weights[:, k : k + UNITS], copied together: rows that are 2^j apart evict each other."""
    if rows <= FEW:
        held: Any = [silence(weights.load(UNITS, i, k)) for i in range(rows)]
        return lambda i: held[i]  # so few rows are unrolled, and i is a plain int
    copy = scratch(rows, UNITS)
    for i in span(rows):
        copy[i, 0] = silence(weights.load(UNITS, i, k))
        weights.prefetch(UNITS, i, k + UNITS)  # the hardware cannot follow so many rows
    return lambda i: copy.load(UNITS, i, 0)


def products(rows: Sequence[Floats], panels: Sequence[Panel], length: Index) -> list[list[Value]]:
    """row @ panel, for each row and each panel. A row's entry i is `row[i]`, or `row[i, 0]`."""
    sums = [[Variable(UNITS) for _ in panels] for _ in rows]
    for i in span(length, unroll=FEW):
        weights = [weight(i) for weight in panels]
        for row, own in zip(rows, sums, strict=True):
            entry = row[i]
            for total, weight in zip(own, weights, strict=True):
                total.value += entry * weight
    return [[total.value for total in own] for own in sums]


def tile(first: Index, count: Index, size: int = ROWS) -> list[Index]:
    """The rows from `first` on. The last of the `count` stands in for those that are missing."""
    return [first, *(at_most(first + row, count - 1) for row in range(1, size))]


def rows_of(matrix: Floats, rows: Sequence[Index]) -> list[Floats]:
    return [matrix.starting(row).shaped() for row in rows]


Hidden = Callable[[Index], Callable[[list[Index]], list[list[Value]]]]
"""From a tile's first unit, and then from its points, to each point's units for each result."""


def read_out(
    shape: Shape, count: Index, hidden: Hidden, C: Floats, *results: Floats, rows: int = ROWS
) -> None:
    """Write hidden @ C' / sqrt(n) into each of `results`, for a block of `count` points."""
    m, sums = shape.outputs, scratch(shape.block + rows, len(results), shape.outputs, LANES)
    for row in span((count + rows) * (len(results) * m)):
        sums.shaped(LANES)[row, 0] = constant([0.0] * LANES)
    for k, silence in strips(shape.width, UNITS):
        units_at, head = hidden(k), panel(C, m, k, silence)
        for p in span(count, rows):
            units = units_at(tile(p, count, rows))
            for j in span(m, unroll=FEW):
                weights = head(j).pieces(LANES)
                for row, of_row in enumerate(units):
                    for result, values in enumerate(of_row):
                        total = sums.load(LANES, p + row, result, j, 0)
                        for value, weight in zip(values.pieces(LANES), weights, strict=True):
                            total += value * weight
                        sums[p + row, result, j, 0] = total
    for p in span(count):
        for j in span(m):
            for result, out in enumerate(results):
                out[p, j] = sums.load(LANES, p, result, j, 0).total() * shape.scale


def outputs_of_block(
    shape: Shape, count: Index, x: Floats, W: Floats, D: Floats, C: Floats, out: Floats
) -> None:
    def hidden(k: Index) -> Callable[[list[Index]], list[list[Value]]]:
        panels = [panel(weights, shape.inputs, k) for weights in (W, D)]
        return lambda points: [
            [unit(u, v, shape.initial)]
            for u, v in products(rows_of(x, points), panels, shape.inputs)
        ]

    read_out(shape, count, hidden, C, out)


def computed_slopes(shape: Shape, x: Floats, W: Floats) -> Hidden:
    def hidden(k: Index) -> Callable[[list[Index]], list[list[Value]]]:
        weights = [panel(W, shape.inputs, k)]
        return lambda points: [
            [tanh_slope(u)] for (u,) in products(rows_of(x, points), weights, shape.inputs)
        ]

    return hidden


def add_gradient(
    shape: Shape, count: Index, x: Floats, c: Floats, slopes: Hidden, C: Floats, out: Floats
) -> None:
    """out += x' (slopes * (c @ C)) / sqrt(n), for a block of `count` points."""
    signal = scratch(shape.block + TALL, UNITS)
    for k, silence in strips(shape.width, UNITS):
        slopes_at, head = slopes(k), [panel(C, shape.outputs, k, silence)]
        for p in span(count, TALL):
            points = tile(p, count, TALL)
            gains = products(rows_of(c, points), head, shape.outputs)
            for row, ((slope,), (gain,)) in enumerate(zip(slopes_at(points), gains, strict=True)):
                signal[p + row, 0] = slope * gain
        add_moments(shape, count, x, lambda p: signal.load(UNITS, p, 0), k, out)


def add_moments(
    shape: Shape, count: Index, x: Floats, signal: Panel, k: Index, out: Floats
) -> None:
    """out[:, k : k + UNITS] += x' signal / sqrt(n)."""
    height = math.ceil(shape.inputs / math.ceil(shape.inputs / (3 * ROWS)))
    for first in span(shape.inputs, height):
        inputs = tile(first, shape.inputs, height)
        for i in inputs:
            out.prefetch(UNITS, i, k + UNITS)
        sums = products([x.starting(0, i) for i in inputs], [signal], count)
        before = [out.load(UNITS, i, k) for i in inputs]  # first, as a row may come twice
        for i, old, (total,) in zip(inputs, before, sums, strict=True):
            out[i, k] = old + total * shape.scale


def _polynomial(coefficients: Sequence[float], z: Value) -> Value:
    result = z * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * z + coefficient
    return result
