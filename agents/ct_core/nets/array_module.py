"""Networks for an agent that computes with NumPy, and fits them by kernel regression."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from scipy import linalg
from torch import Tensor, nn

from custom_envs.checks import Array

SMALLEST_SMOOTHING_RIDGE = 0.05


class ArrayModule(nn.Module):
    """A module whose state is its NumPy attributes. Unlike buffers, these may change in shape."""

    def get_extra_state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if differing := state.keys() ^ self.get_extra_state().keys():
            raise ValueError(f"only one of the two has {', '.join(sorted(differing))}")
        vars(self).update(state)


def embedded(states: Array, periods: Array) -> Array:
    """(..., d) states, with each angle's sine in its place and its cosine at the end."""
    if not (angles := (periods < np.inf).nonzero()[0]).size:
        return states
    phases = states[..., angles] * (2 * np.pi / periods[angles])
    inputs = np.concatenate([states, np.cos(phases)], axis=-1)
    inputs[..., angles] = np.sin(phases)
    return inputs


def size_of(values: Array) -> Array:
    """The RMS over all axes but the last, or 1 where that is 0."""
    size = np.sqrt(np.square(values).reshape(-1, values.shape[-1]).mean(axis=0))
    return np.where(size > 0, size, 1)


class KernelNetwork(ArrayModule):
    """f_j(x) = n^(-1/2) sum_k C_k (D_kj.x) tanh'(W_k.x), with x = (s, t, 1) in a batch's units.

    Each output is a two-layer network, linearized in its first layer and less its value at D = 0.
    Half of the W_k ignore s, so those units are linear in it. They have C_k = 1, and the others
    have C_k = `curved`. With a small one, a fit is as linear as it can be, and extrapolates well.
    """

    def __init__(self, width: int, state_dim: int, outputs: int, curved: float = 1.0) -> None:
        super().__init__()
        self.periods, self.shift = np.full(state_dim, np.inf), np.zeros(state_dim)
        self.units = np.ones(state_dim + 1)
        self.first_layer = np.zeros((state_dim + 2, width), np.float32)
        self.head = np.where(np.arange(width) % 2, curved, 1) / math.sqrt(width)
        self.displacement = np.zeros((width, state_dim + 2, outputs))

    @property
    def is_blank(self) -> bool:
        """Whether it is the zero function that it was built as, and awaits `restart`."""
        return not self.first_layer.any()

    def restart(self, states: Array, periods: Array, horizon: float, rng: Generator) -> None:
        """Become 0, with new hidden units for these states. An infinite horizon drops the time."""
        x, (n, _, outputs) = embedded(states, periods), self.displacement.shape
        x = x.reshape(-1, d := x.shape[-1])
        self.periods, self.shift = periods, x.mean(axis=0)
        self.units = np.append(size_of(x - self.shift), horizon)
        of_state = rng.normal(size=(d, n)) * np.logspace(-0.5, 0.4, n) * (np.arange(n) % 2)
        of_time = rng.permutation(np.logspace(-0.5, 1.7, n)) * (horizon < np.inf)
        bias = rng.normal(size=n) / 2 - of_time * rng.uniform(0, 1, n)
        self.first_layer = np.vstack([of_state / math.sqrt(d), of_time, bias]).astype(np.float32)
        self.displacement = np.zeros((n, d + 2, outputs))

    def output(self, states: Array, times: Array | float, variants: Array | None = None) -> Array:
        """f at (..., d) states. With V `variants` in place of D, the states are (V, N, d)."""
        x, slopes = self._layer(states, times)
        weights = self.displacement if variants is None else variants
        gains = slopes @ weights.reshape(*weights.shape[:-2], -1)
        return np.asarray(x[..., None, :] @ gains.reshape(*x.shape, -1))[..., 0, :]

    def predict(self, states: Tensor, times: Tensor) -> Tensor:
        return torch.from_numpy(self.output(states.double().numpy(), times.double().numpy()))

    def changes(
        self, points: tuple[Array, Array, Array, Array], ridges: Sequence[float], centres: int
    ) -> Array:
        """For each ridge, the change of D that moves the outputs by their targets.

        `points` are the states, times, targets and weights, in random order. The kernel is formed
        at the first `centres` of them. A small ridge fits those alone. A large one is for noisy
        targets, and first projects the targets of all the points onto them.
        """
        states, times, targets, weights = points
        if not len(states):
            return np.zeros((len(ridges), *self.displacement.shape))
        (x, slopes), few = self._layer(states, times), slice(centres)
        roots = np.sqrt(weights / weights.mean())[:, None]
        x, targets = x * roots, targets * roots
        # Whitened, so that a small deviation from a large path still gets its feedback gain.
        scaled = x / size_of(x)
        moments = scaled.T @ scaled / len(x) + 1e-3 * np.eye(x.shape[1])
        whitened = scaled @ np.linalg.inv(moments) / size_of(x)

        def gradient(duals: Array) -> Array:
            products = whitened[: len(duals), :, None] * duals[:, None]
            return np.asarray(slopes[: len(duals)].T @ products.reshape(len(duals), -1))

        kernel, changes = (slopes[few] @ slopes[few].T) * (whitened[few] @ x[few].T), []
        identity = np.eye(len(kernel)) * (kernel.diagonal().mean() or 1)
        for ridge in ridges:
            factor = linalg.cho_factor(kernel + ridge * identity, check_finite=False)
            wanted = targets[few]
            if ridge >= SMALLEST_SMOOTHING_RIDGE:
                gains = (slopes[few] @ gradient(targets)).reshape(*x[few].shape, -1)
                overall = (x[few, None] @ gains)[:, 0] * len(kernel) / len(x)
                wanted = linalg.cho_solve(factor, overall, check_finite=False)
            changes.append(gradient(linalg.cho_solve(factor, wanted, check_finite=False)))
        return np.reshape(changes, (len(ridges), *self.displacement.shape))

    def _layer(self, states: Array, times: Array | float) -> tuple[Array, Array]:
        """x, and each unit's slope times its C_k / sqrt(n)."""
        x = np.ones((*states.shape[:-1], len(self.first_layer)))
        x[..., :-2], x[..., -2] = embedded(states, self.periods) - self.shift, times
        x[..., :-1] /= self.units
        units = x.reshape(-1, x.shape[-1]).astype(np.float32) @ self.first_layer  # a quicker tanh
        slopes = (1 - np.square(np.tanh(units, out=units), out=units)) * self.head
        return x, slopes.reshape(*x.shape[:-1], len(self.head))
