"""A network's own tangent kernel: the dot products of its outputs' gradients in the weights."""

import torch
from torch import Tensor, nn

from ct_core.nets.modules import differentiable_reader

BLOCK_ENTRIES = 2**26  # of a Jacobian; two such blocks are held at a time


def tangent_kernel(network: nn.Module, outputs: int, x: Tensor, y: Tensor, time: float) -> Tensor:
    """Of a one-seed `network` between states x (N, d) and y (M, d): (N, M, outputs, outputs)."""
    read = differentiable_reader(network, x.shape[1], outputs)
    weights = [weight.requires_grad_() for weight in network.parameters()]
    count = sum(weight.numel() for weight in weights)

    @torch.enable_grad()
    def jacobian(states: Tensor) -> Tensor:
        """(states x outputs, weights)."""
        rows = torch.empty(len(states), outputs, count, dtype=torch.float64)
        for state, own_rows in zip(states, rows, strict=True):
            (values,) = read(state[None], state.new_full((1,), time))
            if not values.requires_grad:
                raise ValueError("its output has no gradient in any weight")
            for value, row in zip(values, own_rows, strict=True):
                parts = torch.autograd.grad(
                    value, weights, retain_graph=True, materialize_grads=True
                )
                row[:] = torch.cat([part.flatten() for part in parts])
        return rows.flatten(0, 1)

    size = max(1, BLOCK_ENTRIES // max(count * outputs, 1))
    rows = [
        torch.cat([left @ jacobian(columns).T for columns in y.split(size)], dim=1)
        for left in map(jacobian, x.split(size))
    ]
    return torch.cat(rows).view(len(x), outputs, len(y), outputs).transpose(1, 2)
