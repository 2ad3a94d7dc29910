"""`least_squares` as one kernel: each slope is computed once, and read once for each iteration."""

from collections.abc import Iterator
from typing import NamedTuple

from ct_core.nets.fused.codegen import (
    DOUBLE,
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
from ct_core.nets.fused.jacobians import Jacobian, ScalarJacobian
from ct_core.nets.fused.tiles import UNITS, Shape

MOST_SLOPES = 2**23  # points x units, for each thread: 32 MB, resident only as far as it is used


class Fit(NamedTuple):
    """A layer whose width is a multiple of `UNITS`, and the episodes that it is fitted on."""

    layer: Shape
    episodes: int

    @property
    def steps(self) -> int:
        """Of a group: the points whose outputs are weighed together, from all the episodes."""
        return max(1, self.layer.block // self.episodes)

    @property
    def group(self) -> int:
        return self.episodes * self.steps


@kernel
def conjugate_gradients(
    fit: Fit,
    seed: Index,
    x: Floats,
    steps: Index,
    groups: Index,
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
    error, mu, curvature = Variable(), Variable(), Variable()

    def blocks(first: Index, ahead: Index = 0) -> Iterator[tuple[Jacobian, Floats]]:
        """For the group at `first`: each block's Jacobian, and its outputs."""
        size, kind = at_most(points - first, fit.group), ScalarJacobian if m == 1 else Jacobian
        for start in span(size if fit.group > fit.layer.block else 1, fit.layer.block):
            count, at = at_most(size - start, fit.layer.block), first + start
            F = kind(fit.layer, count, x.starting(at), C, slopes.starting(at * n), ahead)
            yield F, outputs.starting(start)

    def precondition() -> Value:
        _multiply(preconditioner.part(seed, d, d), residual, downhill, d, n)
        return _dot(residual, downhill, d * n)

    for first in span(points, fit.group):
        for F, _ in blocks(first):
            F.store_slopes(W)
    for k in span(d * n, UNITS):
        residual[k] = unwhitened[k] = target.load(UNITS, k)
    error.value = precondition()
    for k in span(d * n, UNITS):
        direction[k] = downhill.load(UNITS, k)

    for iteration in span(iterations):
        for k in span(d * n, UNITS):
            image[k] = constant([0.0] * UNITS)
        # Every other pass goes backwards, to begin with the slopes that are still in the cache.
        forwards = 2 * (iteration & 1) - 1
        for index in span(groups):
            group = where(forwards, "<", 0, groups - 1 - index, index)
            first, ahead = group * fit.group, forwards * (fit.group * n)
            for F, out in blocks(first, ahead):
                F.multiply(direction.shaped(n), out)
            for step in span(at_most(steps - group * fit.steps, fit.steps)):
                at_step = (weight.starting(group * fit.steps + step) for weight in weights)
                curvature.value += _weigh(fit, outputs.starting(step * fit.episodes), *at_step)
            for F, out in blocks(first, ahead):
                F.add_transposed(out, image.shaped(n))
        first_mu = damping[0] * _ratio(curvature.value, error.value)
        mu.value = where(iteration, "==", 0, first_mu, mu.value)

        _add(image, mu.value, unwhitened, image, d * n)
        length = _ratio(error.value, _dot(direction, image, d * n))
        _add(solution, length, direction, solution, d * n)
        _add(residual, 0 - length, image, residual, d * n)
        previous, error.value = error.value, precondition()
        _add(downhill, _ratio(error.value, previous), direction, direction, d * n)
        _add(residual, _ratio(error.value, previous), unwhitened, unwhitened, d * n)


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
