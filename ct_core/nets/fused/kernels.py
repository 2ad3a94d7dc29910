"""The layer's kernels. Every array has the seed first."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ct_core.nets.fused import one_point, tiles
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
    one_point.outputs(shape, own, *_layer(shape, seed, W, D, C), result)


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


class Loop(NamedTuple):
    """An actor in `copies` linear envs. The one output of a `shared` layer joins each action."""

    layer: Shape
    shared: Shape | None
    state_dim: int
    copies: int
    is_scaled: bool  # whether the arguments from `origin` on are read
    is_varying: bool  # whether F and G have a matrix for each step


@kernel
def closed_loop(
    loop: Loop,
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
    origin: Floats,
    size: Floats,
    nominal: Floats,
    push: Floats,
    others: Floats,
    dither: Floats,
) -> None:
    """Iterate a_k = nominal + push f(x_k) and s' = s F_k + clip(a_k + dither_k) G_k + offset_k.

    x_k is (s - origin) / size, and then the remaining entries of `others[k]`. Paths are (seeds,
    copies, steps, entries). One seed plays to the end before the next, so its weights stay cached.
    """
    shape, d, m = loop.layer, loop.state_dim, loop.layer.outputs
    states, offsets = (
        array.part(seed, loop.copies, length, d)
        for array, length in ((states, steps + 1), (offsets, steps))
    )
    actions, dither = (array.part(seed, loop.copies, steps, m) for array in (actions, dither))
    origin, size = (array.part(seed, d) for array in (origin, size))
    nominal, push = (array.part(seed, m) for array in (nominal, push))
    others = others.part(seed, steps, shape.inputs)
    x, out, extra = (
        scratch(shape.block, shape.inputs),
        scratch(shape.block, m),
        scratch(shape.block, 1),
    )
    applied, lanes = scratch(m), min(2 ** int(math.log2(d)), tiles.UNITS)

    def evaluate(shape: Shape, k: Index, count: Index, out: Floats, *weights: Floats) -> None:
        if loop.copies == 1:
            one_point.outputs(shape, x, *_layer(shape, seed, *weights), out, backwards=k & 1)
        else:
            tiles.outputs_of_block(shape, count, x, *_layer(shape, seed, *weights), out)

    def step(copy: Index, k: Index) -> None:
        of_state = F.part(k, d, d) if loop.is_varying else F.shaped(d)
        of_action = G.part(k, m, d) if loop.is_varying else G.shaped(d)
        for i, _ in tiles.strips(d, lanes):
            moved = Variable(lanes, DOUBLE)
            for j in span(d):
                moved.value += states[copy, k, j] * of_state.load(lanes, j, i)
            for j in span(m):
                clipped = at_least(at_most(applied[j].to(DOUBLE), high[j]), low[j])
                moved.value += clipped * of_action.load(lanes, j, i)
            states[copy, k + 1, i] = moved.value + offsets.load(lanes, copy, k, i)

    for k in span(steps):
        for first in span(loop.copies, shape.block):
            count = at_most(loop.copies - first, shape.block)
            for row in span(count):
                for i in span(d):
                    state = states[first + row, k, i].to(SINGLE)
                    x[row, i] = (state - origin[i]) / size[i] if loop.is_scaled else state
                for i in range(d, shape.inputs):
                    x[row, i] = others[k, i]
            evaluate(shape, k, count, out, W, D, C)
            if loop.shared is not None:
                evaluate(loop.shared, k, count, extra, shared_W, shared_D, shared_C)
            for row in span(count):
                for j in span(m):
                    action = out[row, j] if loop.shared is None else out[row, j] + extra[row, 0]
                    if loop.is_scaled:
                        action = nominal[j] + push[j] * action
                    actions[first + row, k, j] = action
                    applied[j] = action + dither[first + row, k, j] if loop.is_scaled else action
                step(first + row, k)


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
