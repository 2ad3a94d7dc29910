"""The fused backend: a `Network`'s operations by the kernels, if they are the same layer."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ct_core.nets.fused import kernels, solver
from ct_core.nets.fused.codegen import Kernel
from ct_core.nets.fused.layer_check import difference_from_kernels
from ct_core.nets.fused.threads import in_shares, over_seeds
from ct_core.nets.fused.tiles import UNITS, Shape
from ct_core.nets.network import INITIAL_FUNCTION, Network, Scaled
from custom_envs.checks import Array
from custom_envs.sde import AffineSteps


class Operands(NamedTuple):
    """A layer's tensors as the kernels read them. They check no bounds, so this does."""

    shape: Shape
    W: Tensor
    D: Tensor
    C: Tensor

    @classmethod
    def of(cls, W: Tensor, D: Tensor, C: Tensor, initial: bool) -> Self:
        if W.ndim != 3 or D.shape != W.shape or C.shape[::2] != W.shape[::2]:
            raise ValueError(f"W, D and C do not fit together: {W.shape}, {D.shape}, {C.shape}")
        _, inputs, n = W.shape
        shape = Shape(inputs, C.shape[1], max(n, UNITS), n**-0.5, initial)
        return cls(shape, *(_widened(weights.detach(), shape.width) for weights in (W, D, C)))

    def points(self, x: Tensor) -> Tensor:
        if (size := x.shape)[::2] != (wanted := self.W.shape[:2]) or len(size) != 3:
            raise ValueError(f"x must be ({wanted[0]}, points, {wanted[1]}), got {tuple(size)}")
        return _plain(x)

    def output(self, x: Tensor) -> Tensor:
        x = self.points(x)
        seeds, count, _ = x.shape
        kernel = (kernels.single_output if count == 1 else kernels.output)(self.shape)
        out = x.new_empty((seeds, count, self.shape.outputs))

        def at(points: range) -> None:
            own = x
            result = out
            if len(points) < count:  # a slice costs more than a small kernel
                own = x[:, points.start :]
                result = out[:, points.start :]
            kernel(own, len(points), self.W, self.D, self.C, result)

        if seeds == 1:  # as when a policy is scored
            in_shares(at, count, self.W.numel() * count)
        else:
            self.run(kernel, x, self.W, self.D, self.C, out)
        return out

    def output_and_derivative(self, x: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
        x, inputs = self.points(x), self.shape.inputs
        along = _plain(direction if direction.numel() == inputs else direction.expand(inputs))
        out = x.new_empty(size := (*x.shape[:2], self.shape.outputs))
        rate = x.new_empty(size)
        kernel = kernels.output_and_derivative(self.shape)
        self.run(kernel, x, along.view(-1), self.W, self.D, self.C, out, rate)
        return out, rate

    def weight_gradient(self, x: Tensor, coefficients: Tensor) -> Tensor:
        return self.add_gradient(x, coefficients, torch.zeros_like(self.W))

    def add_gradient(self, x: Tensor, coefficients: Tensor, gradient: Tensor) -> Tensor:
        x, shape, C = self.points(x), self.shape, self.C
        if coefficients.shape[-1] == 1 < shape.outputs:  # then the outputs' sum is one output
            shape, C = shape._replace(outputs=1), C.sum(dim=1, keepdim=True)
        if coefficients.shape != (size := (*x.shape[:2], shape.outputs)):
            coefficients = coefficients.expand(size)
        self.run(kernels.weight_gradient(shape), x, _plain(coefficients), self.W, C, gradient)
        return gradient

    def closed_loop(
        self, steps: AffineSteps, shared: "Operands | None" = None, scaled: Scaled | None = None
    ) -> tuple[Array, NDArray[np.float32]]:
        rows, count, d = steps.offsets.shape
        m = steps.G.shape[1]
        seeds, inputs, _ = self.W.shape
        if rows % seeds or m != self.shape.outputs or (d > inputs if scaled else d != inputs):
            raise ValueError("the actor's seeds, inputs and outputs must be those of the envs")
        states, actions = np.empty((rows, count + 1, d)), np.empty((rows, count, m), np.float32)
        states[:, 0], copies = steps.start, rows // seeds
        F, G, offsets, low, high = (np.ascontiguousarray(x, np.float64) for x in steps[1:])
        *paths, noise = (array.reshape(seeds, copies, -1) for array in (states, actions, offsets))
        arrays = *paths, F, G, noise, low, high
        tensors = list(map(torch.from_numpy, arrays))
        rest = [self.W] * len(Scaled._fields)  # unread if not scaled
        if scaled is not None:
            sizes = (1, d), (1, d), (1, m), (1, m), (count, inputs), (copies, count, m)
            rest = [
                _plain(tensor.expand(seeds, *size)).view(seeds, size[0], -1)
                for tensor, size in zip(scaled, sizes, strict=True)
            ]
        loop = kernels.Loop(
            self.shape, shared and shared.shape, d, copies, scaled is not None, len(F) > 1
        )
        arguments = *tensors[:2], count, *tensors[2:], *self[1:], *(shared or self)[1:], *rest
        over_seeds(kernels.closed_loop(loop), self.W.numel() * count * copies, *arguments)
        return states, actions

    def run(self, kernel: Kernel, x: Tensor, *arguments: Any) -> None:
        count = x.shape[1]
        over_seeds(kernel, self.W.numel() * count, x, count, *arguments)


class FusedLayer:
    """Runs the kernels on a network's `first_layer` (W), `displacement` (D) and `head` (C)."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._places: list[object] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_places": []}  # a copy's tensors might get the same addresses

    def difference(self, shape: torch.Size) -> str | None:
        return difference_from_kernels(self._network, shape)

    def output(self, x: Tensor) -> Tensor:
        return self._operands().output(x)

    def weight_derivative(self, x: Tensor, direction: Tensor) -> Tensor:
        shape, W, _, C = self._operands()
        if direction.shape != self._size:
            raise ValueError(
                f"the direction must have D's shape {tuple(self._size)}, got {direction.shape}"
            )
        along = _widened(direction, shape.width)
        return Operands(shape._replace(initial=False), W, along, C).output(x)

    def output_and_derivative(self, x: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
        return self._operands().output_and_derivative(x, direction)

    def weight_gradient(self, x: Tensor, coefficients: Tensor) -> Tensor:
        return _widened(self._operands().weight_gradient(x, coefficients), self._size[2])

    def ascend(self, x: Tensor, coefficients: Tensor) -> None:
        layer, D = self._operands(), self._tensors()[1]
        layer.add_gradient(x, coefficients, layer.D)
        if layer.D.data_ptr() != D.data_ptr():  # the kernel had a copy
            D.detach().copy_(layer.D[..., : D.shape[2]])
        torch.autograd.graph.increment_version(D)  # as any operation in place does

    def least_squares(
        self,
        x: Tensor,
        target: Tensor,
        damping: float,
        iterations: int,
        weights: tuple[Tensor, Tensor] | None,
        preconditioner: Tensor | None,
    ) -> Tensor | None:
        """See `ct_core.nets.least_squares`. None if the slopes would take too much memory."""
        layer = self._operands()
        seeds, count, d = (x := layer.points(x)).shape
        shape = layer.shape._replace(width=layer.shape.width + -layer.shape.width % UNITS)
        steps = count if weights is None else weights[0].shape[2]
        if not 0 < count * shape.width <= solver.MOST_SLOPES:
            return None
        by_step = x.view(seeds, -1, steps, d).transpose(1, 2).reshape(x.shape)
        matrix = torch.eye(d, device="cpu") if preconditioner is None else preconditioner
        solution = x.new_zeros((seeds, d, shape.width))
        fit = solver.Fit(shape, count // steps)
        over_seeds(
            solver.conjugate_gradients(fit),
            solution.numel() * count * iterations,
            by_step.contiguous(),
            steps,
            math.ceil(steps / fit.steps),
            iterations,
            x.new_tensor([damping]),
            *(
                _plain(weight.expand(seeds, 1, steps, shape.outputs)[:, 0])
                for weight in weights or [x.new_ones(())] * 2
            ),
            matrix.to("cpu", torch.float64).expand(seeds, d, d).contiguous(),
            *(_widened(w, shape.width) for w in (layer.W, layer.C, target.expand(self._size))),
            solution,
        )
        return _widened(solution, self._size[2])

    def closed_loop(
        self, steps: AffineSteps, scaled: Scaled | None
    ) -> tuple[Array, NDArray[np.float32]]:
        return self._operands().closed_loop(steps, None, scaled)

    def _has_initial_term(self) -> bool:
        return bool(self._network.includes_initial_function)

    def _tensors(self) -> list[Any]:
        network = self._network  # its own look-up of an attribute costs as much as a small kernel
        held = network._buffers | network._parameters
        return [held["first_layer"], held["displacement"], held["head"]]

    def _operands(self) -> Operands:
        # They are kept until a tensor is replaced, as an update rule may do.
        W, D, C = self._tensors()
        initial = self._has_initial_term()
        if [W.data_ptr(), D.data_ptr(), C.data_ptr(), D.shape, initial] != self._places:
            self._layer = Operands.of(W, D, C, initial)
            self._size = D.shape
            # Their own addresses: one that had to be copied never passes for current.
            self._places = [*(tensor.data_ptr() for tensor in self._layer[1:]), D.shape, initial]
        return self._layer


class _InitialLayer(FusedLayer):
    """A network's `initial_layer` and `initial_head`: equation 7 at D = 0."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self._zeros = torch.empty(0)

    def _has_initial_term(self) -> bool:
        return True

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
        return super().weight_gradient(x, self._summed(coefficients))

    def ascend(self, x: Tensor, coefficients: Tensor) -> None:
        super().ascend(x, self._summed(coefficients))

    def least_squares(self, *_: Any) -> None:
        return None

    def closed_loop(
        self, steps: AffineSteps, scaled: Scaled | None
    ) -> tuple[Array, NDArray[np.float32]]:
        return self._start._operands().closed_loop(steps, self._operands(), scaled)

    def _summed(self, coefficients: Tensor) -> Tensor:
        return coefficients.expand(-1, -1, self._outputs).sum(dim=-1, keepdim=True)


def layer_for(network: Network) -> FusedLayer:
    in_two_parts = all(hasattr(network, name) for name in INITIAL_FUNCTION)
    return FusedSum(network) if in_two_parts else FusedLayer(network)


def _plain(tensor: Tensor) -> Tensor:
    if tensor.dtype is torch.float32 and tensor.is_cpu and tensor.is_contiguous():
        return tensor  # even an idle conversion is slow
    return tensor.detach().to("cpu", torch.float32).contiguous()


def _widened(weights: Tensor, width: int) -> Tensor:
    """With `width` units: the last ones are cut off, or silent ones are added."""
    extra = width - weights.shape[2]
    return _plain(nn.functional.pad(weights.detach(), (0, extra)) if extra else weights)
