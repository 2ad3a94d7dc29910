"""The fused backend: a `Network`'s operations by the Numba kernels, if they are the same layer."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ct_core.nets.fused import tanh_layer
from ct_core.nets.fused.layer_check import PROBE_WIDTH, Watch, narrow_copy
from ct_core.nets.fused.tanh_layer import Floats
from ct_core.nets.fused.threads import over_seeds
from ct_core.nets.network import INITIAL_FUNCTION, Network
from ct_core.support import say
from custom_envs.checks import Array
from custom_envs.sde import AffineSteps


class FusedLayer:
    """Runs the kernels on a network's `first_layer` (W), `displacement` (D) and `head` (C)."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._addresses: list[int] = []
        self._watch: Watch | None = None
        self._initial = np.float32(network.includes_initial_function)

    def watch(self) -> Self:
        """Note what `forward` reads, for `is_current`."""
        self._watch = Watch(self._network)
        return self

    def is_current(self) -> bool:
        """Whether `forward` is still what it was at `watch`. If not, this says so."""
        if self._watch is not None and (change := self._watch.change(self._network)) is not None:
            say(f"Going on with the torch backend: {change}.")
            return False
        return True

    def output(self, x: Tensor) -> Tensor:
        points, W, D, C, unrolled = self._operands(x)
        out = np.zeros((*points.shape[:2], C.shape[1]), np.float32)
        self._run(tanh_layer.output, points, W, D, C, unrolled, self._initial, out)
        return torch.from_numpy(out)

    def weight_derivative(self, x: Tensor, direction: Tensor) -> Tensor:
        points, W, _, C, unrolled = self._operands(x)
        if direction.shape != self._shape:
            raise ValueError(
                f"the direction must have D's shape {self._shape}, got {direction.shape}"
            )
        out = np.zeros((*points.shape[:2], C.shape[1]), np.float32)
        self._run(tanh_layer.output, points, W, _floats(direction), C, unrolled, np.float32(0), out)
        return torch.from_numpy(out)

    def output_and_derivative(self, x: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
        points, W, D, C, unrolled = self._operands(x)
        along = _floats(_expanded(direction, *direction.shape[:-1], W.shape[1])).reshape(
            1, W.shape[1]
        )
        out, rate = np.zeros((2, *points.shape[:2], C.shape[1]), np.float32)
        self._run(
            tanh_layer.output_and_derivative,
            points,
            along,
            W,
            D,
            C,
            unrolled,
            self._initial,
            out,
            rate,
        )
        return torch.from_numpy(out), torch.from_numpy(rate)

    def weight_gradient(self, x: Tensor, coefficients: Tensor) -> Tensor:
        points, W, _, C, unrolled = self._operands(x)
        if coefficients.shape[-1] == 1 < C.shape[1]:  # then the outputs' sum is one output
            C = C.sum(axis=1, keepdims=True)
        scaled = _floats(_expanded(coefficients, *points.shape[:2], C.shape[1])) * self._scale
        gradient = np.zeros(W.shape, np.float32)
        self._run(tanh_layer.weight_gradient, points, scaled, W, C, unrolled, gradient)
        return torch.from_numpy(gradient)

    def closed_loop(self, start: Tensor, steps: AffineSteps) -> tuple[Array, Floats]:
        """The (seeds, steps + 1, d) states and (seeds, steps, m) actions of one episode a seed."""
        layer, shared = self._closed_loop_layers(start)
        seeds, count, d = steps.offsets.shape
        states, actions = (
            np.zeros((seeds, count + 1, d)),
            np.zeros((seeds, count, len(steps.G)), np.float32),
        )
        if (len(start), d, len(steps.G)) != (seeds, layer[0].shape[1], layer[2].shape[1]):
            raise ValueError("the actor's seeds, inputs and outputs must be those of the envs")
        states[:, 0] = steps.start
        work = (layer[0].size + shared[0].size) * count
        over_seeds(tanh_layer.closed_loop, work, states, actions, *steps[1:], *layer, *shared)
        return states, actions

    def _closed_loop_layers(self, x: Tensor) -> tuple[tuple[Any, ...], tuple[Floats, ...]]:
        nothing = np.zeros((len(x), 0, 0), np.float32)
        return (*self._operands(x)[1:], self._initial), (nothing, nothing, nothing)

    def _run(self, kernel: Callable[..., None], points: Floats, *arguments: Any) -> None:
        over_seeds(kernel, self._weights[0].size * points.shape[1], points, *arguments)

    def _tensors(self) -> list[Any]:
        return [self._network.first_layer, self._network.displacement, self._network.head]

    def _operands(self, x: Tensor) -> tuple[Floats, Floats, Floats, Floats, tanh_layer.Unrolled]:
        # The NumPy views are kept until a tensor is replaced, as an update rule may do.
        W, D, C = self._tensors()
        if [W.data_ptr(), D.data_ptr(), C.data_ptr()] != self._addresses:
            if D.shape != W.shape or C.shape[::2] != W.shape[::2]:
                raise ValueError(f"W, D and C do not fit together: {W.shape}, {D.shape}, {C.shape}")
            arrays = _floats(W), _floats(D), _floats(C)
            # The arrays' own addresses: one that had to be copied never passes for current.
            self._addresses = [array.ctypes.data for array in arrays]
            self._shape, self._scale = tuple(W.shape), np.float32(W.shape[2] ** -0.5)
            self._weights = *arrays, tanh_layer.unrolled_for(W.shape[1], C.shape[1])
        points = _floats(x)
        if points.ndim != 3 or points.shape[::2] != self._shape[:2]:  # the kernels check no bounds
            raise ValueError(
                "x must be ({}, points, {}), got {}".format(*self._shape[:2], points.shape)
            )
        return points, *self._weights


class _InitialLayer(FusedLayer):
    """A network's `initial_layer` and `initial_head`: equation 7 at D = 0."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._initial, self._zeros = np.float32(1), torch.empty(0)

    def _tensors(self) -> list[Any]:
        layer: Any = self._network.initial_layer
        if self._zeros.shape != layer.shape:
            self._zeros = torch.zeros_like(layer)
        return [layer, self._zeros, self._network.initial_head]


class FusedSum(FusedLayer):
    """An initial function, plus a layer whose one output is added to each of that function's."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._start = _InitialLayer(network)
        self._outputs = network.get_buffer("initial_head").shape[1]

    def output(self, x: Tensor) -> Tensor:
        return self._start.output(x).add_(super().output(x))

    def weight_derivative(self, x: Tensor, direction: Tensor) -> Tensor:
        return super().weight_derivative(x, direction).repeat(1, 1, self._outputs)

    def output_and_derivative(self, x: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
        output, rate = super().output_and_derivative(x, direction)
        initial_output, initial_rate = self._start.output_and_derivative(x, direction)
        return initial_output + output, initial_rate + rate

    def weight_gradient(self, x: Tensor, coefficients: Tensor) -> Tensor:
        summed = coefficients.expand(-1, -1, self._outputs).sum(dim=-1, keepdim=True)
        return super().weight_gradient(x, summed)

    def _closed_loop_layers(self, x: Tensor) -> tuple[tuple[Any, ...], tuple[Floats, ...]]:
        return self._start._closed_loop_layers(x)[0], self._operands(x)[1:4]


def layer_for(network: Network) -> FusedLayer:
    in_two_parts = all(hasattr(network, name) for name in INITIAL_FUNCTION)
    return FusedSum(network) if in_two_parts else FusedLayer(network)


def _expanded(tensor: Tensor, *shape: int) -> Tensor:
    return tensor if tensor.shape == shape else tensor.expand(shape)  # even an idle one is slow


def _floats(tensor: Tensor) -> Floats:
    detached = tensor.detach() if tensor.requires_grad else tensor
    return np.ascontiguousarray(detached.numpy(), np.float32)


def compile_for(network: Network) -> None:
    """Load or compile the kernels for this layer's shape, outside the first update's time."""
    small = narrow_copy(network, PROBE_WIDTH, torch.float32)
    x, layer = torch.zeros_like(small.get_buffer("first_layer")).mT, layer_for(small)
    layer.output_and_derivative(x, x[0, 0])
    layer.weight_gradient(x, layer.output(x))
