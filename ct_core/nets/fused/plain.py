"""The kernels of `Backprop`: all of a plain network's step but its matrix products."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ct_core.nets.fused.codegen import Floats, Index, Value, Variable, at_least, kernel, span, where

PIECE = 32  # floats that are worked on at once
ADAM_BETAS = 0.9, 0.99
ADAM_EPSILON = 1e-8


class Activation(NamedTuple):
    """A layer norm, a ReLU, or the one and then the other."""

    width: int
    norm_epsilon: float | None  # None without a norm
    has_relu: bool


@kernel
def activate(shape: Activation, row: Index, x: Floats, gains: Floats, y: Floats) -> None:
    """Write the outputs y. A norm is applied to x in place, and leaves 1 / deviation in `gains`."""
    n = shape.width
    x = x.part(row, n)
    y = y.part(row, n)
    if shape.norm_epsilon is not None:
        mean = _mean(n, x.load)
        variance = _mean(n, lambda *piece: (x.load(*piece) - mean) * (x.load(*piece) - mean))
        gains[row] = gain = 1 / (variance + shape.norm_epsilon).sqrt()
        for lanes, k in _pieces(n):
            x[k] = (x.load(lanes, k) - mean) * gain
    for lanes, k in _pieces(n):
        y[k] = at_least(x.load(lanes, k), 0) if shape.has_relu else x.load(lanes, k)


@kernel
def pull_back(
    shape: Activation, row: Index, x: Floats, gains: Floats, slopes: Floats, out: Floats
) -> None:
    """From the slopes in y to those in the inputs. x and `gains` are as `activate` left them."""
    n = shape.width
    x = x.part(row, n)
    slopes = slopes.part(row, n)
    out = out.part(row, n)
    for lanes, k in _pieces(n):
        slope = slopes.load(lanes, k)
        out[k] = where(x.load(lanes, k), "<=", 0, 0, slope) if shape.has_relu else slope
    if shape.norm_epsilon is not None:
        # The norm undoes any shift and any scaling, so those parts of the slope drop out.
        shift = _mean(n, out.load)
        scaling = _mean(n, lambda *piece: out.load(*piece) * x.load(*piece))
        for lanes, k in _pieces(n):
            out[k] = (out.load(lanes, k) - shift - scaling * x.load(lanes, k)) * gains[row]


@kernel
def adam(
    count: int,
    _: Index,
    factors: Floats,
    weights: Floats,
    gradient: Floats,
    mean: Floats,
    square: Floats,
) -> None:
    """`factors` is (1, 2): the step for the running mean, and the correction of the square."""
    first, second = ADAM_BETAS
    step = factors[0]
    correction = factors[1]
    for lanes, k in _pieces(count):
        slope = gradient.load(lanes, k)
        mean[k] = new_mean = first * mean.load(lanes, k) + (1 - first) * slope
        square[k] = new_square = second * square.load(lanes, k) + (1 - second) * slope * slope
        root = (correction * new_square).sqrt() + ADAM_EPSILON
        weights[k] = weights.load(lanes, k) - step * new_mean / root


def _pieces(count: int) -> Iterator[tuple[int, Index]]:
    """The lanes and the start of each piece of so many floats."""
    whole = count - count % PIECE
    for k in span(whole, PIECE):
        yield PIECE, k
    for k in span(count - whole):
        yield 1, whole + k


def _mean(count: int, term: Callable[[int, Index], Value]) -> Value:
    totals = {lanes: Variable(lanes) for lanes in (PIECE, 1)}
    for lanes, k in _pieces(count):
        totals[lanes].value += term(lanes, k)
    return (totals[PIECE].value.total() + totals[1].value) * (1 / count)
