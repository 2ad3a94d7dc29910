"""Least squares in a linearized network's weights, for each seed, without forming a matrix.

F is the Jacobian of the network's outputs at some points in its one trained tensor.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ct_core.nets.network import Network


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Each seed's inner product, of shape (seeds, 1, 1)."""
    return (a * b).sum(dim=(1, 2), keepdim=True)


def ratio(a: Tensor | float, b: Tensor) -> Tensor:
    """a / b, or 0 where b = 0: a seed with nothing to learn stays where it is."""
    return torch.where(b == 0, 0, a / b)


class Weights(NamedTuple):
    """For (seeds, episodes x steps, size) values: a weight for each step's mean over the episodes,
    and one for how each episode differs from it. Both are (seeds, 1, steps, size or 1).
    """

    of_mean: Tensor
    of_difference: Tensor

    def times(self, values: Tensor) -> Tensor:
        values = values.unflatten(1, (-1, self.of_mean.shape[2]))
        mean = values.mean(dim=1, keepdim=True)
        return (self.of_mean * mean + self.of_difference * (values - mean)).flatten(1, 2)


def least_squares(
    network: Network,
    x: Tensor,
    target: Tensor,
    damping: float,
    iterations: int,
    weights: Weights | None = None,
    preconditioner: Tensor | None = None,
) -> Tensor:
    """Conjugate-gradient steps on (F'WF + mu P^-1) solution = target, from 0.

    W is `weights`, or else 1. The `preconditioner` P acts on the inputs, so it is (seeds, inputs,
    inputs). mu is `damping` times the curvature along the first step, so it has no units.
    """

    def preconditioned(v: Tensor) -> Tensor:
        return v if preconditioner is None else (preconditioner @ v.double()).to(v)

    if preconditioner is not None:  # sizes are divided out, as squares could overflow
        preconditioner = ratio(preconditioner, preconditioner.abs().amax(dim=(1, 2), keepdim=True))
    size = target.abs().amax(dim=(1, 2), keepdim=True)
    residual = unwhitened = ratio(target, size)  # the second is P^-1 direction
    is_plain = weights is None or type(weights) is Weights
    if is_plain and network.keeps("weight_derivative", "weight_gradient"):
        fused = network.kernels_for(x.shape)
        settings = damping, iterations, weights, preconditioner
        if fused and (solution := fused.least_squares(x, residual, *settings)) is not None:
            return solution * size
    solution = torch.zeros_like(target)
    direction = preconditioned(residual)
    error = dot(residual, direction)
    for iteration in range(iterations):
        outputs = network.weight_derivative(x, [direction])
        weighted = outputs if weights is None else weights.times(outputs)
        if iteration == 0:
            mu = damping * ratio(dot(outputs, weighted), error)
        image = network.weight_gradient(x, weighted)[0] + mu * unwhitened
        length = ratio(error, dot(direction, image))
        solution = solution + length * direction
        residual = residual - length * image
        downhill = preconditioned(residual)
        previous = error
        error = dot(residual, downhill)
        direction = downhill + ratio(error, previous) * direction
        unwhitened = residual + ratio(error, previous) * unwhitened
    return solution * size
