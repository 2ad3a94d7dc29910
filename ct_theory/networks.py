"""A linearized network as a function in float64, with its derivatives and its own kernels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ct_theory.kernels import checked_points
from custom_envs import checks
from custom_envs.checks import Array

_PROBE_TOLERANCE = 2e-4  # of the largest output, which a run computed in float32
_CHUNK = 2**16  # points x units at a time, so that the temporaries stay in cache


def tanh_derivative(u: Array, order: int) -> Array:
    """tanh at u, or its first, second or third derivative."""
    return _from_tanh(np.tanh(u), order)


def _from_tanh(h: Array, order: int) -> Array:
    if order == 0:
        return h
    slope = 1 - h * h
    return slope if order == 1 else slope * (-2 * h if order == 2 else 4 - 6 * slope)


@dataclass(frozen=True, eq=False)
class LinearizedNetwork:
    """f(x) = sum_k initial_head_k tanh(W_k.x) + head_k (D_k.x) tanh'(W_k.x), with one output.

    In equation 7 both heads are C / sqrt(n); at infinite width they differ. Build one with
    `from_weights` or `from_checkpoint`. Points x and y are (N, inputs) and (M, inputs).
    """

    first_layer: Array  # W, (inputs, units)
    displacement: Array  # D, (inputs, units)
    initial_head: Array  # (units,)
    head: Array  # (units,)

    @classmethod
    def from_weights(
        cls, first_layer: ArrayLike, head: ArrayLike, displacement: ArrayLike | None = None
    ) -> Self:
        """Equation 7, from W (inputs, n), C (n,) and D (inputs, n), which defaults to zero."""
        W, C = checks.real_array("first_layer", first_layer), checks.real_array("head", head)
        D = 0 * W if displacement is None else checks.real_array("displacement", displacement)
        if W.ndim != 2 or not W.size or C.shape != W.shape[1:] or D.shape != W.shape:
            raise ValueError(
                "first_layer, head and displacement must have shapes (inputs, n), (n,) and "
                f"(inputs, n), got {W.shape}, {C.shape} and {D.shape}"
            )
        return cls(W, D, C / math.sqrt(len(C)), C / math.sqrt(len(C)))

    @classmethod
    def from_checkpoint(cls, state: Mapping[str, ArrayLike], output: int = 0) -> Self:
        """One output of `checkpoint["actor"]` or `["critic"]` of Algorithm 1, at any width.

        Raises a ValueError if the run computed another function with these weights, as under
        `--network canonical` or with another activation.
        """
        network = cls._from_state(state, output)
        if (probe := getattr(state, "probe", None)) is not None:
            inputs, outputs = (np.asarray(part, np.float64)[0] for part in probe)
            tolerance = _PROBE_TOLERANCE * np.abs(outputs).max()
            if not np.abs(network(inputs) - outputs[:, output]).max() <= tolerance:
                raise ValueError(
                    "these weights are not of a linearized tanh network: the run computed other "
                    "outputs with them. ct_core.load_policy gives its own function"
                )
        return network

    @classmethod
    def _from_state(cls, state: Mapping[str, ArrayLike], output: int) -> Self:
        if not state.keys() <= {
            "first_layer",
            "head",
            "displacement",
            "initial_layer",
            "initial_head",
        }:
            raise ValueError(f"not a network of Algorithm 1: it holds {', '.join(state)}")
        arrays = {name: np.asarray(tensor)[0] for name, tensor in state.items()}
        checks.integer("output", output, 0, len(arrays.get("initial_head", arrays["head"])) - 1)
        W, C, D = (arrays[name] for name in ("first_layer", "head", "displacement"))
        if "initial_layer" not in arrays:
            return cls.from_weights(W, C[output], D)
        initial = cls.from_weights(arrays["initial_layer"], arrays["initial_head"][output])
        learned = cls.from_weights(W, C[0], D)
        return replace(initial, head=0 * initial.head) + replace(
            learned, initial_head=0 * learned.head
        )

    def __add__(self, other: Self) -> Self:
        """The sum of two functions: their units side by side."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*map(np.hstack, pairs))

    def stepped(self, x: Array, weights: Array) -> Self:
        """The network after D += sum_l grad f(x_l) weights_l."""
        steps = [
            (x.T * weights) @ tanh_derivative(x @ self.first_layer[:, units], 1)
            for units in self._chunks(len(x))
        ]
        return replace(self, displacement=self.displacement + self.head * np.hstack(steps))

    def __call__(self, x: ArrayLike) -> Array:
        """f(x), of shape (N,)."""
        return self.derivative(x)

    def derivative(self, x: ArrayLike, *coordinates: int) -> Array:
        """f differentiated once in each of up to two `coordinates` of x, of shape (N,)."""
        if (order := len(coordinates)) > 2:
            raise ValueError(f"derivatives go up to the second order, got {order} coordinates")
        points, _ = self._checked(x, np.empty((0, *np.shape(x)[1:])), *coordinates)
        total = np.zeros(len(points))
        for units in self._chunks(len(points)):
            W, D, head = self.first_layer[:, units], self.displacement[:, units], self.head[units]
            chain = W[list(coordinates)]
            # By the product rule, each coordinate in turn falls on D.x.
            on_D = sum(D[i] * np.delete(chain, k, 0).prod(0) for k, i in enumerate(coordinates))
            h, on_W = np.tanh(points @ W), chain.prod(axis=0)
            total += _from_tanh(h, order) @ (self.initial_head[units] * on_W + head * on_D)
            total += (_from_tanh(h, order + 1) * (points @ D)) @ (head * on_W)
        return total

    def gradient_and_hessian(self, x: ArrayLike) -> tuple[Array, Array]:
        """All of f's first and second derivatives: (N, inputs) and (N, inputs, inputs)."""
        points, _ = self._checked(x, np.empty((0, *np.shape(x)[1:])))
        gradient, hessian = np.zeros_like(points), np.zeros((*points.shape, points.shape[1]))
        for units in self._chunks(points.size):
            W, D, head = self.first_layer[:, units], self.displacement[:, units], self.head[units]
            h, initial, moved = np.tanh(points @ W), self.initial_head[units], head * (points @ D)
            first, second, third = (_from_tanh(h, order) for order in (1, 2, 3))
            gradient += (initial * first + moved * second) @ W.T + (head * first) @ D.T
            mixed = (head * second)[:, None] * W @ D.T
            hessian += (initial * second + moved * third)[:, None] * W @ W.T + mixed + mixed.mT
        return gradient, hessian

    def nngp_kernel(self, x: ArrayLike, y: ArrayLike) -> Array:
        """The empirical N: (1/n) sum_k C_k^2 tanh(W_k.x) tanh(W_k.y)."""
        return self._gram(*self._checked(x, y), self.initial_head**2, 0, 0)

    def nngp_kernel_derivative(self, x: ArrayLike, y: ArrayLike, coordinate: int = 0) -> Array:
        x, y = self._checked(x, y, coordinate)
        return self._gram(x, y, self.initial_head**2 * self.first_layer[coordinate], 1, 0)

    def tangent_kernel(self, x: ArrayLike, y: ArrayLike) -> Array:
        """The empirical K: the dot product of the gradients in D of f(x) and f(y)."""
        x, y = self._checked(x, y)
        return x @ y.T * self._gram(x, y, self.head**2, 1, 1)

    def tangent_kernel_derivative(self, x: ArrayLike, y: ArrayLike, coordinate: int = 0) -> Array:
        x, y = self._checked(x, y, coordinate)
        curved = self._gram(x, y, self.head**2 * self.first_layer[coordinate], 2, 1)
        return x @ y.T * curved + y[:, coordinate] * self._gram(x, y, self.head**2, 1, 1)

    def _gram(self, x: Array, y: Array, weights: Array, x_order: int, y_order: int) -> Array:
        """sum_k weights_k tanh^(x_order)(W_k.x) tanh^(y_order)(W_k.y)."""
        total = np.zeros((len(x), len(y)))
        for units in self._chunks(len(x) + len(y)):
            W = self.first_layer[:, units]
            left, right = tanh_derivative(x @ W, x_order), tanh_derivative(y @ W, y_order)
            total += (left * weights[units]) @ right.T
        return total

    def _chunks(self, points: int) -> list[slice]:
        size = max(64, _CHUNK // max(points, 1))
        return [slice(first, first + size) for first in range(0, len(self.head), size)]

    def _checked(self, x: ArrayLike, y: ArrayLike, *coordinates: int) -> tuple[Array, Array]:
        x, y = checked_points(x, y, *coordinates)
        if x.shape[1] != (inputs := len(self.first_layer)):
            raise ValueError(f"x must have shape (N, {inputs}), got {x.shape}")
        return x, y
