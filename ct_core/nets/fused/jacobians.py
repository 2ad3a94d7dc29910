"""The code for products with F, the Jacobian of a block of outputs in D, from stored slopes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ct_core.nets.fused import tiles
from ct_core.nets.fused.codegen import Floats, Index, Value, Variable, scratch, span, where
from ct_core.nets.fused.cpu import LANES
from ct_core.nets.fused.tiles import ROWS, UNITS, Hidden, Shape


@dataclass(frozen=True)
class Jacobian:
    """At `count` points x. `stored` is (n / UNITS, count, UNITS): the order in which it is read.

    Each product asks the cache for half of the slopes that lie `ahead` of its own.
    """

    shape: Shape
    count: Index
    x: Floats
    C: Floats
    stored: Floats
    ahead: Index

    def store_slopes(self, W: Floats) -> None:
        for k in span(self.shape.width, UNITS):
            slopes_at = tiles.computed_slopes(self.shape, self.x, W)(k)
            for p in span(self.count, ROWS):
                points = tiles.tile(p, self.count)
                for point, (slope,) in zip(points, slopes_at(points), strict=True):
                    self._store(k, point, slope)

    def multiply(self, direction: Floats, out: Floats) -> None:
        """out = F direction."""
        inputs, slopes = self.shape.inputs, self._slopes(self.ahead)

        def hidden(k: Index) -> Callable[[list[Index]], list[list[Value]]]:
            panel = [tiles.panel(direction, inputs, k)]
            return lambda points: [
                [v * slope]
                for (v,), (slope,) in zip(
                    tiles.products(tiles.rows_of(self.x, points), panel, inputs),
                    slopes(k)(points),
                    strict=True,
                )
            ]

        tiles.read_out(self.shape, self.count, hidden, self.C, out, rows=tiles.TALL)

    def add_transposed(self, values: Floats, out: Floats) -> None:
        """out += F' values."""
        slopes = self._slopes(self.ahead + LANES)
        tiles.add_gradient(self.shape, self.count, self.x, values, slopes, self.C, out)

    def _place(self, k: Index, point: Index) -> Index:
        return k * self.count + point * UNITS

    def _store(self, k: Index, point: Index, slope: Value) -> None:
        self.stored[self._place(k, point)] = slope

    def _load(self, k: Index, point: Index, ahead: Index) -> Value:
        self.stored.prefetch(LANES, self._place(k, point) + ahead)
        return self.stored.load(UNITS, self._place(k, point))

    def _slopes(self, ahead: Index) -> Hidden:
        return lambda k: lambda points: [[self._load(k, point, ahead)] for point in points]


class ScalarJacobian(Jacobian):
    """With one output, C joins the stored slopes, and each product is one of two matrices."""

    def multiply(self, direction: Floats, out: Floats) -> None:
        inputs = self.shape.inputs
        height = math.ceil(inputs / math.ceil(inputs / 5))  # so the sums fill 5/8 of the registers
        for p in span(self.count, ROWS):
            points = tiles.tile(p, self.count)
            totals = [Variable(LANES) for _ in points]
            for first in span(inputs, height):
                rows = tiles.tile(first, inputs, height)
                sums = [[Variable(LANES) for _ in rows] for _ in points]
                for k in span(self.shape.width, UNITS):
                    slopes = [self._load(k, point, self.ahead).pieces(LANES) for point in points]
                    for piece in range(UNITS // LANES):
                        for index, i in enumerate(rows):
                            weights = direction.load(LANES, i, k + piece * LANES)
                            for own, slope in zip(sums, slopes, strict=True):
                                own[index].value += slope[piece] * weights
                for total, point, own in zip(totals, points, sums, strict=True):
                    for index, i in enumerate(rows):
                        x = self.x[point, i]
                        if inputs % height:  # a row that stands in for another must not count
                            x = where(first + index, "<", inputs, x, x * 0)
                        total.value += own[index].value * x
            for point, total in zip(points, totals, strict=True):
                out[point, 0] = total.value.total() * self.shape.scale

    def add_transposed(self, values: Floats, out: Floats) -> None:
        weighted = scratch(self.shape.block, self.shape.inputs)
        for p in span(self.count):
            for i in span(self.shape.inputs):
                weighted[p, i] = self.x[p, i] * values[p, 0]
        for k in span(self.shape.width, UNITS):
            slopes = partial(self._load, k, ahead=self.ahead + LANES)
            tiles.add_moments(self.shape, self.count, weighted, slopes, k, out)

    def _store(self, k: Index, point: Index, slope: Value) -> None:
        super()._store(k, point, slope * self.C.load(UNITS, 0, k))
