"""The code for the outputs at one point, which uses each weight once and so waits on memory."""

import math

from ct_core.nets.fused.codegen import Floats, Index, Variable, at_most, constant, scratch, span
from ct_core.nets.fused.tiles import UNITS, Shape, products, strips, tile, unit

# A CPU fetches ahead only along a few rows at a time, and only once it has followed them a while.
STREAMS, LONGEST_RUN = 4, 2048


def outputs(
    shape: Shape, x: Floats, W: Floats, D: Floats, C: Floats, out: Floats, backwards: Index = 0
) -> None:
    """A pass that goes `backwards` begins with the weights that the last one left in the cache."""
    m, sums = shape.outputs, scratch(shape.outputs + STREAMS, UNITS)
    for j in span(m + STREAMS):
        sums[j, 0] = constant([0.0] * UNITS)
    if max(shape.inputs, m) <= STREAMS:
        _add_in_one_pass(shape, x.shaped(), W, D, C, sums)
    else:
        _add_by_runs(shape, x.shaped(), W, D, C, sums, backwards)
    for j in span(m):
        out.shaped()[j] = sums.load(UNITS, j, 0).total() * shape.scale


def _add_in_one_pass(
    shape: Shape, x: Floats, W: Floats, D: Floats, C: Floats, sums: Floats
) -> None:
    for k, silence in strips(shape.width, UNITS):
        panels = [lambda i, w=weights, k=k: w.load(UNITS, i, k) for weights in (W, D)]
        ((u, v),) = products([x], panels, shape.inputs)
        hidden = silence(unit(u, v, shape.initial))
        for j in range(shape.outputs):
            sums[j, 0] = sums.load(UNITS, j, 0) + hidden * C.load(UNITS, j, k)


def _add_by_runs(
    shape: Shape, x: Floats, W: Floats, D: Floats, C: Floats, sums: Floats, backwards: Index
) -> None:
    """Equal runs of units. The last ends at the last unit, and so may overlap another."""
    d, m, n = shape.inputs, shape.outputs, shape.width
    runs = max(math.ceil(n / LONGEST_RUN), 2 if n % UNITS else 1)
    length = UNITS * math.ceil(n / runs / UNITS)
    u, v, last = scratch(length), scratch(length), (math.ceil(n / length) - 1) * length

    def add_rows(rows: list[Index], first: Index, is_fresh: bool) -> None:
        entries = [x[i] for i in rows]
        for k in span(length, UNITS):
            for weights, totals in ((W, u), (D, v)):
                total = constant([0.0] * UNITS) if is_fresh else totals.load(UNITS, k)
                for i, entry in zip(rows, entries, strict=True):
                    total += entry * weights.load(UNITS, i, first + k)
                totals[k] = total

    for position in span(n, length):
        start = position + backwards * (last - 2 * position)
        first, odd_rows = at_most(start, n - length), (d - 1) % STREAMS + 1
        add_rows([*range(odd_rows)], first, is_fresh=True)
        for i in span(d - odd_rows, STREAMS):
            add_rows([i + (odd_rows + row) for row in range(STREAMS)], first, is_fresh=False)
        for k in span(length, UNITS):
            u[k] = unit(u.load(UNITS, k), v.load(UNITS, k), shape.initial)
        for k in span(start - first):  # another run counts these
            u[k] = constant([0.0])
        for j in span(m, STREAMS):
            rows = tile(j, m, min(STREAMS, m))
            parts = [Variable(UNITS) for _ in rows]
            for k in span(length, UNITS):
                for row, part in zip(rows, parts, strict=True):
                    part.value += u.load(UNITS, k) * C.load(UNITS, row, first + k)
            for offset, part in enumerate(parts):
                sums[j + offset, 0] = sums.load(UNITS, j + offset, 0) + part.value
