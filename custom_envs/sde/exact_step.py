"""The exact step of ds = (A s + B u) dt + Sigma dw, for an input u that is held over it:

s' = F s + G u + N(0, W),     F = exp(A dt),   G = int_0^dt exp(A t) dt B,
                              W = int_0^dt exp(A t) Sigma Sigma' exp(A' t) dt
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg

from custom_envs.checks import Array


class LinearDynamics(NamedTuple):
    A: Array
    B: Array
    Sigma: Array


class LinearStep(NamedTuple):
    """s' = F s + G u + noise z, for standard normals z."""

    F: Array
    G: Array
    noise: Array


@np.errstate(all="ignore")
def exact_step(dynamics: LinearDynamics, dt: float) -> LinearStep:
    """Van Loan's exponential holds exp(-A t), which overflows if A is stiff.

    So it is taken over a short part of dt, which is then doubled.
    """
    A, (units, _) = linalg.matrix_balance(dynamics.A, permute=False, separate=True)
    B, Sigma = dynamics.B / units[:, None], dynamics.Sigma / units[:, None]
    d, noise_size = len(A), np.abs(Sigma).max() or 1.0
    doublings = max(0, math.frexp(np.linalg.norm(A, 1) * dt)[1])
    short, zero, source = math.ldexp(dt, -doublings), np.zeros_like(A), Sigma / noise_size

    integral = short * linalg.expm(np.block([[A * short, np.eye(d)], [zero, zero]]))[:d, d:]
    blocks = linalg.expm(np.block([[-A * short, source @ source.T], [zero, A.T * short]]))
    W = short * blocks[d:, d:].T @ blocks[:d, d:]
    change, G = A @ integral, integral @ B  # F - I, in which a slow mode keeps its digits
    for _ in range(doublings):
        F = np.eye(d) + change
        change, G, W = change + F @ change, G + F @ G, W + F @ W @ F.T
    if not all(np.isfinite(matrix).all() for matrix in (change, G, W)):
        raise ValueError(f"exp(A dt) overflows: the plant grows too fast for dt = {dt:g}")
    return LinearStep(
        F=np.eye(d) + units[:, None] * change / units,
        G=units[:, None] * G,
        noise=units[:, None] * noise_size * _root_near(W, source),
    )


def _root_near(covariance: Array, target: Array) -> Array:
    """The L with L L' = `covariance` that is nearest to a multiple of `target`.

    So one seed gives nearly the same path under both integrators, if `target` is square.
    """
    size = len(covariance)
    target = np.pad(target, ((0, 0), (0, size)))[:, :size]
    deviations = np.sqrt(np.maximum(np.diag(covariance), 0))[:, None]
    scale = np.where(deviations > 0, deviations, 1)
    variances, axes = np.linalg.eigh(covariance / scale / scale.T)
    root = axes * np.sqrt(np.maximum(variances, 0))
    left, _, right = np.linalg.svd(root.T @ (target / scale))
    return np.asarray(deviations * (root @ left @ right))
