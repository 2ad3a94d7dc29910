"""The least time for an episode of Algorithm 1: its arithmetic, at this machine's best rates."""

import timeit
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ct_core.nets.fused.codegen import Floats, Index, Variable, kernel, span
from ct_core.nets.fused.tiles import UNITS, tanh


class Rates(NamedTuple):
    """Nanoseconds for one operation on one thread, in float32 and from the nearest cache."""

    tanh: float
    multiply_add: float

    def floor_milliseconds(self, d: int, width: int, steps: int) -> float:
        """For m = d. Each unit of each network takes one tanh per step, if its slope is kept.

        The actor's products are xW, xD, the head and the gradient; the critic's lack the head but
        have t. Around them, the two units and the critic's rate and readouts take 11 more.
        """
        multiply_adds = 4 * d + 3 * (d + 1) + 11
        return steps * width * (2 * self.tanh + multiply_adds * self.multiply_add) / 1e6


def measure_rates() -> Rates:
    """The quickest of our tanh, NumPy's and torch's, and BLAS on a square product."""
    torch.set_num_threads(1)
    x, square = torch.randn(1, 4096), torch.randn(512, 512)
    array, out = x.numpy(), torch.empty_like(x)
    tanh = min(
        _seconds(lambda: _sum_of_tanh(array.size)(x, 100, out)) / 100,
        _seconds(lambda: np.tanh(array)),
        _seconds(lambda: torch.tanh(x, out=out)),
    )
    return Rates(1e9 * tanh / array.size, 1e9 * _seconds(lambda: square @ square) / 512**3)


def _seconds(function: Callable[[], object]) -> float:
    return min(timeit.repeat(function, number=3, repeat=100)) / 3


@kernel
def _sum_of_tanh(size: int, _: Index, x: Floats, repeats: Index, out: Floats) -> None:
    sums = Variable(UNITS)
    for _ in span(repeats):
        for k in span(size, UNITS):
            sums.value += tanh(x.load(UNITS, k))
    out[0] = sums.value
