"""`least_squares` as one kernel: each slope is computed once, and read once for each iteration."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ct_core.nets.fused import tiles
from ct_core.nets.fused.codegen import (
    DOUBLE,
    INTEGER,
    SINGLE,
    Doubles,
    Floats,
    Index,
    Value,
    Variable,
    at_most,
    constant,
    kernel,
    scratch,
    span,
    where,
)
from ct_core.nets.fused.tiles import UNITS, Hidden, Shape

MOST_SLOPES = 2**23  # points x units, for each thread: 32 MB, resident only as far as it is used


class Fit(NamedTuple):
    """A layer whose width is a multiple of `UNITS`, and the episodes that it is fitted on."""

    layer: Shape
    episodes: int

    @property
    def group(self) -> int:
        """The points whose outputs are weighed together: all the episodes, at some steps."""
        return self.episodes * max(1, self.layer.block // self.episodes)


@kernel
def conjugate_gradients(
    fit: Fit,
    seed: Index,
    x: Floats,
    steps: Index,
    iterations: Index,
    damping: Floats,
    of_mean: Floats,
    of_difference: Floats,
    preconditioner: Doubles,
    W: Floats,
    C: Floats,
    target: Floats,
    solution: Floats,
) -> None:
    """Add the solution to zeros. x is (seeds, steps, episodes, inputs), so the step comes first."""
    (d, m, n), points = fit.layer[:3], steps * fit.episodes
    x, W, C = x.part(seed, points, d), W.part(seed, d, n), C.part(seed, m, n)
    weights = of_mean.part(seed, steps, m), of_difference.part(seed, steps, m)
    target, solution = target.part(seed, d * n), solution.part(seed, d * n)
    residual, unwhitened, direction, image, downhill = (scratch(d * n) for _ in range(5))
    slopes, outputs = scratch(MOST_SLOPES), scratch(fit.group, m)
    error, mu, curvature, step = Variable(), Variable(), Variable(), Variable(element=INTEGER)

    def blocks(first: Index) -> Iterator[tuple[Index, Floats, Floats, Floats]]:
        """For the group at `first`: each block's size, x, slopes and outputs."""
        size = at_most(points - first, fit.group)
        for start in span(size if fit.group > fit.layer.block else 1, fit.layer.block):
            count, at = at_most(size - start, fit.layer.block), first + start
            yield count, x.starting(at), slopes.starting(at * n), outputs.starting(start)

    def precondition() -> Value:
        _multiply(preconditioner.part(seed, d, d), residual, downhill, d, n)
        return _dot(residual, downhill, d * n)

    for first in span(points, fit.group):
        for count, own, stored, _ in blocks(first):
            _store_slopes(fit.layer, count, own, W, stored)
    for k in span(d * n, UNITS):
        residual[k] = unwhitened[k] = target.load(UNITS, k)
    error.value = precondition()
    for k in span(d * n, UNITS):
        direction[k] = downhill.load(UNITS, k)

    for iteration in span(iterations):
        for k in span(d * n, UNITS):
            image[k] = constant([0.0] * UNITS)
        step.value = constant([0], INTEGER)
        for first in span(points, fit.group):
            for count, own, stored, out in blocks(first):
                loaded = _loaded(stored, count, ahead=fit.group * n)
                hidden = _moved_units(fit.layer, own, direction.shaped(n), loaded)
                tiles.read_out(fit.layer, count, hidden, C, out)
            for start in span(at_most(points - first, fit.group), fit.episodes):
                at_step = (weight.starting(step.value) for weight in weights)
                curvature.value += _weigh(fit, outputs.starting(start), *at_step)
                step.value += 1
            for count, own, stored, out in blocks(first):
                loaded = _loaded(stored, count)
                tiles.add_gradient(fit.layer, count, own, out, loaded, C, image.shaped(n))
        first_mu = damping[0] * _ratio(curvature.value, error.value)
        mu.value = where(iteration, "==", 0, first_mu, mu.value)

        _add(image, mu.value, unwhitened, image, d * n)
        length = _ratio(error.value, _dot(direction, image, d * n))
        _add(solution, length, direction, solution, d * n)
        _add(residual, 0 - length, image, residual, d * n)
        previous, error.value = error.value, precondition()
        _add(downhill, _ratio(error.value, previous), direction, direction, d * n)
        _add(residual, _ratio(error.value, previous), unwhitened, unwhitened, d * n)


def _store_slopes(shape: Shape, count: Index, x: Floats, W: Floats, stored: Floats) -> None:
    """As (n / UNITS, count, UNITS): the order in which they are read."""
    for k in span(shape.width, UNITS):
        slopes_at = tiles.computed_slopes(shape, x, W)(k)
        for p in span(count, tiles.ROWS):
            points = tiles.tile(p, count)
            for point, (slope,) in zip(points, slopes_at(points), strict=True):
                stored[k * count + point * UNITS] = slope


def _loaded(stored: Floats, count: Index, ahead: int = 0) -> Hidden:
    """The stored slopes. The ones that are `ahead` of them start on their way into the cache."""

    def slope(k: Index, point: Index) -> Value:
        if ahead:
            stored.prefetch(UNITS, k * count + point * UNITS + ahead)
        return stored.load(UNITS, k * count + point * UNITS)

    return lambda k: lambda points: [[slope(k, point)] for point in points]


def _moved_units(shape: Shape, x: Floats, direction: Floats, slopes: Hidden) -> Hidden:
    def hidden(k: Index) -> Callable[[list[Index]], list[list[Value]]]:
        panel, slopes_at = [tiles.panel(direction, shape.inputs, k)], slopes(k)
        return lambda points: [
            [v * slope]
            for (v,), (slope,) in zip(
                tiles.products(tiles.rows_of(x, points), panel, shape.inputs),
                slopes_at(points),
                strict=True,
            )
        ]

    return hidden


def _weigh(fit: Fit, outputs: Floats, of_mean: Floats, of_difference: Floats) -> Value:
    """`Weights.times` at one step, in place. Returns its inner product with the outputs."""
    product = Variable()
    for j in span(fit.layer.outputs):
        total = Variable()
        for episode in span(fit.episodes):
            total.value += outputs[episode, j]
        mean = total.value / fit.episodes
        for episode in span(fit.episodes):
            value = outputs[episode, j]
            outputs[episode, j] = of_mean[0, j] * mean + of_difference[0, j] * (value - mean)
            product.value += value * outputs[episode, j]
    return product.value


def _multiply(matrix: Doubles, vector: Floats, out: Floats, rows: int, n: int) -> None:
    """In double precision, as the matrix may be badly conditioned."""
    for k in span(n, UNITS):
        for i in span(rows):
            total = Variable(UNITS, DOUBLE)
            for j in span(rows):
                total.value += matrix[i, j] * vector.load(UNITS, j * n + k).to(DOUBLE)
            out[i * n + k] = total.value.to(SINGLE)


def _dot(a: Floats, b: Floats, size: int) -> Value:
    total = Variable(UNITS)
    for k in span(size, UNITS):
        total.value += a.load(UNITS, k) * b.load(UNITS, k)
    return total.value.total()


def _add(a: Floats, factor: Value, b: Floats, out: Floats, size: int) -> None:
    for k in span(size, UNITS):
        out[k] = a.load(UNITS, k) + factor * b.load(UNITS, k)


def _ratio(a: Value, b: Value) -> Value:
    return where(b, "==", 0.0, 0.0, a / b)
