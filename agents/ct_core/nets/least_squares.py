"""Least squares in a linearized network's weights, for each seed, without forming a matrix.

F is the Jacobian of the network's outputs at some points in its one trained tensor.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ct_core.nets.network import Network


def rms(tensor: Tensor) -> Tensor:
    """Each seed's root mean square, of shape (seeds, 1, 1)."""
    return tensor.flatten(1).square().mean(dim=1).sqrt()[:, None, None]


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Each seed's inner product, of shape (seeds, 1, 1)."""
    return (a * b).sum(dim=(1, 2), keepdim=True)


def ratio(a: Tensor | float, b: Tensor) -> Tensor:
    """a / b, or 0 where b = 0: a seed with nothing to learn stays where it is."""
    return torch.where(b == 0, 0, a / b)


def centred(tensor: Tensor) -> Tensor:
    """Less the mean over the episodes."""
    return tensor - tensor.mean(dim=1, keepdim=True)


def size_by_step(tensor: Tensor) -> Tensor:
    """The RMS over the episodes and the neighbouring steps, (seeds, 1, steps, size)."""
    squares = tensor.square().mean(dim=1, keepdim=True)
    padded = torch.cat([squares[:, :, :1], squares, squares[:, :, -1:]], dim=2)
    return ((padded[:, :, :-2] + 2 * squares + padded[:, :, 2:]) / 4).sqrt()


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

    def whitening(self, x: Tensor, ridge: float) -> Tensor:
        roots = Weights(*(weight.mean(dim=-1, keepdim=True).sqrt() for weight in self))
        return whitening(roots.times(x), ridge)


def whitening(x: Tensor, ridge: float) -> Tensor:
    """The inverse of x'x, for (seeds, points, inputs). `ridge` is added to its correlations."""
    moments = x.double().mT @ x.double()
    scale = ratio(1, moments.diagonal(dim1=1, dim2=2).sqrt())[..., None]
    units = torch.eye(x.shape[-1], dtype=moments.dtype, device=x.device)
    inverse: Tensor = torch.linalg.inv((scale * moments * scale.mT).nan_to_num() + ridge * units)
    return scale * inverse * scale.mT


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

    W is `weights`, or else 1. The `preconditioner` P acts on the inputs, as a `whitening`
    does. mu is `damping` times the curvature along the first step, so it has no units of its own.
    """

    def preconditioned(v: Tensor) -> Tensor:
        return v if preconditioner is None else (preconditioner @ v.double()).to(v)

    if preconditioner is not None:  # sizes are divided out, as squares could overflow
        preconditioner = ratio(preconditioner, preconditioner.abs().amax(dim=(1, 2), keepdim=True))
    size = target.abs().amax(dim=(1, 2), keepdim=True)
    residual = unwhitened = ratio(target, size)  # the second is P^-1 direction
    is_plain = weights is None or type(weights) is Weights
    if is_plain and network.keeps("weight_derivative", "weight_gradient") and network.fused:
        settings = damping, iterations, weights, preconditioner
        if (solution := network.fused.least_squares(x, residual, *settings)) is not None:
            return solution * size
    solution, direction = torch.zeros_like(target), preconditioned(residual)
    error = dot(residual, direction)
    for iteration in range(iterations):
        outputs = network.weight_derivative(x, [direction])
        weighted = outputs if weights is None else weights.times(outputs)
        if iteration == 0:
            mu = damping * ratio(dot(outputs, weighted), error)
        image = network.weight_gradient(x, weighted)[0] + mu * unwhitened
        length = ratio(error, dot(direction, image))
        solution, residual = solution + length * direction, residual - length * image
        error, previous = dot(residual, downhill := preconditioned(residual)), error
        direction = downhill + ratio(error, previous) * direction
        unwhitened = residual + ratio(error, previous) * unwhitened
    return solution * size
