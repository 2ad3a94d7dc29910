"""The layer's kernels. Every array has the seed first."""

import math
from collections.abc import Callable, Iterator

from ct_core.nets.fused import tiles
from ct_core.nets.fused.codegen import (
    DOUBLE,
    SINGLE,
    Doubles,
    Floats,
    Index,
    Value,
    Variable,
    at_least,
    at_most,
    kernel,
    scratch,
    span,
)
from ct_core.nets.fused.tiles import Shape


@kernel
def output(
    shape: Shape,
    seed: Index,
    x: Floats,
    points: Index,
    W: Floats,
    D: Floats,
    C: Floats,
    out: Floats,
) -> None:
    """Write f(x) into `out`, of shape (seeds, points, outputs)."""
    layer = _layer(shape, seed, W, D, C)
    for count, own, (result,) in _blocks(shape, seed, points, x, out):
        tiles.outputs_of_block(shape, count, own, *layer, result)


@kernel
def single_output(
    shape: Shape, seed: Index, x: Floats, _: Index, W: Floats, D: Floats, C: Floats, out: Floats
) -> None:
    """`output` for one point."""
    own, result = x.part(seed, shape.inputs), out.part(seed, shape.outputs)
    tiles.outputs_of_point(shape, own, *_layer(shape, seed, W, D, C), result, None)


@kernel
def output_and_derivative(
    shape: Shape,
    seed: Index,
    x: Floats,
    points: Index,
    direction: Floats,
    W: Floats,
    D: Floats,
    C: Floats,
    out: Floats,
    rate: Floats,
) -> None:
    """`output`, and in the same pass df/dx along `direction`, which all the seeds share."""
    W, D, C = _layer(shape, seed, W, D, C)
    for count, own, results in _blocks(shape, seed, points, x, out, rate):

        def hidden(k: Index, x: Floats = own) -> Callable[[list[Index]], list[list[Value]]]:
            panels = [tiles.panel(weights, shape.inputs, k) for weights in (W, D)]
            ((du, dv),) = tiles.products([direction], panels, shape.inputs)
            return lambda rows: [
                tiles.unit_and_rate(u, v, du, dv, shape.initial)
                for u, v in tiles.products(tiles.rows_of(x, rows), panels, shape.inputs)
            ]

        tiles.read_out(shape, count, hidden, C, *results)


@kernel
def weight_gradient(
    shape: Shape,
    seed: Index,
    x: Floats,
    points: Index,
    c: Floats,
    W: Floats,
    C: Floats,
    out: Floats,
) -> None:
    """Add the gradient in D of sum(c * f(x)) to `out`, which has the shape of D."""
    W, out, C = _layer(shape, seed, W, out, C)
    for count, own, (coefficients,) in _blocks(shape, seed, points, x, c):
        slopes = tiles.computed_slopes(shape, own, W)
        tiles.add_gradient(shape, count, own, coefficients, slopes, C, out)


@kernel
def closed_loop(
    shapes: tuple[Shape, Shape | None],
    seed: Index,
    states: Doubles,
    actions: Floats,
    steps: Index,
    F: Doubles,
    G: Doubles,
    offsets: Doubles,
    low: Doubles,
    high: Doubles,
    W: Floats,
    D: Floats,
    C: Floats,
    shared_W: Floats,
    shared_D: Floats,
    shared_C: Floats,
) -> None:
    """Iterate a_k = f(s_k) and s_{k+1} = s_k F + clip(a_k) G + offset_k, from the first states.

    `states`, `actions` and `offsets` are (seeds, steps, size), with one more step of states. The
    one output of a `shared` layer is added to each action. One seed plays to the end before the
    next, so its weights stay in cache.
    """
    shape, shared = shapes
    d, m = shape.inputs, shape.outputs
    states, offsets = states.part(seed, steps + 1, d), offsets.part(seed, steps, d)
    x, extra, F, G = scratch(d), scratch(1), F.shaped(d), G.shaped(d)
    for k in span(steps):
        action = actions.part(seed, steps, m).starting(k).shaped()
        for i in span(d):
            x[i] = states[k, i].to(SINGLE)
        tiles.outputs_of_point(shape, x, *_layer(shape, seed, W, D, C), action, k & 1)
        if shared is not None:
            layer = _layer(shared, seed, shared_W, shared_D, shared_C)
            tiles.outputs_of_point(shared, x, *layer, extra, k & 1)
            for j in span(m):
                action[j] += extra[0]
        lanes = min(2 ** int(math.log2(d)), tiles.UNITS)
        for i, _ in tiles.strips(d, lanes):
            moved = Variable(lanes, DOUBLE)
            for j in span(d):
                moved.value += states[k, j] * F.load(lanes, j, i)
            for j in span(m):
                applied = at_least(at_most(action[j].to(DOUBLE), high[j]), low[j])
                moved.value += applied * G.load(lanes, j, i)
            states[k + 1, i] = moved.value + offsets.load(lanes, k, i)


def _layer(
    shape: Shape, seed: Index, W: Floats, D: Floats, C: Floats
) -> tuple[Floats, Floats, Floats]:
    d, m, n = shape.inputs, shape.outputs, shape.width
    return W.part(seed, d, n), D.part(seed, d, n), C.part(seed, m, n)


def _blocks(
    shape: Shape, seed: Index, points: Index, x: Floats, *by_output: Floats
) -> Iterator[tuple[Index, Floats, list[Floats]]]:
    """Each block's number of points, its rows of x, and its rows of the other arrays."""
    for first in span(points, shape.block):
        yield (
            at_most(points - first, shape.block),
            x.part(seed, points, shape.inputs).starting(first),
            [array.part(seed, points, shape.outputs).starting(first) for array in by_output],
        )
