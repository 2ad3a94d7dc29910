"""`ct_core.kernels`: the layer on float32 arrays with the seed first, and its tanh for Numba.

Each kernel writes its results into the zeros that it is given. `unrolled` no longer matters.
"""

from typing import Any

import numpy as np
import torch
from numba import njit

from ct_core.nets.fused import Operands, tiles
from custom_envs.sde import AffineSteps

Floats = np.ndarray[Any, Any]

_P, _Q, _R = (tuple(np.float32(x) for x in row) for row in (tiles.P, tiles.Q, tiles.R))
_ONE, _LARGEST_SQUARE = np.float32(1), np.float32(tiles.LARGEST_SQUARE)


def unrolled_for(inputs: int, outputs: int) -> tuple[int, ...] | None:
    return (0,) * inputs if inputs <= 4 and outputs <= 2 else None


@njit(error_model="numpy", forceinline=True)
def tanh(u: Any) -> Any:
    z = min(u * u, _LARGEST_SQUARE)
    numerator = ((_P[3] * z + _P[2]) * z + _P[1]) * z + _P[0]
    denominator = (((_Q[4] * z + _Q[3]) * z + _Q[2]) * z + _Q[1]) * z + _ONE
    return max(min(u * numerator / denominator, _ONE), -_ONE)


@njit(error_model="numpy", forceinline=True)
def tanh_slope(u: Any) -> Any:
    z = u * u
    cosh = ((((_R[5] * z + _R[4]) * z + _R[3]) * z + _R[2]) * z + _R[1]) * z + _ONE
    return _ONE / (cosh * cosh)


def output(
    x: Floats, W: Floats, D: Floats, C: Floats, unrolled: object, initial: float, out: Floats
) -> None:
    out[:] = _layer(W, D, C, initial).output(torch.from_numpy(x))


def output_and_derivative(
    x: Floats,
    direction: Floats,
    W: Floats,
    D: Floats,
    C: Floats,
    unrolled: object,
    initial: float,
    out: Floats,
    rate: Floats,
) -> None:
    points, along = torch.from_numpy(x), torch.from_numpy(direction)
    out[:], rate[:] = _layer(W, D, C, initial).output_and_derivative(points, along)


def weight_gradient(
    x: Floats, coefficients: Floats, W: Floats, C: Floats, unrolled: object, out: Floats
) -> None:
    """Of n^(1/2) sum(coefficients * f(x))."""
    scaled = torch.from_numpy(coefficients) * (n := W.shape[2]) ** 0.5
    out[:] = _layer(W, W, C, 0).weight_gradient(torch.from_numpy(x), scaled)[..., :n]


def closed_loop(
    states: Floats,
    actions: Floats,
    F: Floats,
    G: Floats,
    offsets: Floats,
    bound: float,
    W: Floats,
    D: Floats,
    C: Floats,
    unrolled: object,
    initial: float,
    shared_W: Floats,
    shared_D: Floats,
    shared_C: Floats,
) -> None:
    shared = _layer(shared_W, shared_D, shared_C, 0) if shared_W.size else None
    steps = AffineSteps(states[:, 0], F, G, offsets, *np.outer([-bound, bound], np.ones(len(G))))
    states[:], actions[:] = _layer(W, D, C, initial).closed_loop(steps, shared)


def _layer(W: Floats, D: Floats, C: Floats, initial: float) -> Operands:
    return Operands.of(torch.from_numpy(W), torch.from_numpy(D), torch.from_numpy(C), bool(initial))
