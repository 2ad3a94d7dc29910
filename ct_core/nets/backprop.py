"""A plain network's gradients and Adam's step, without autograd.

For two small hidden layers, autograd and `torch.optim` take longer to keep their books than
to do the arithmetic. Here all the weights are one vector, and the norms, the ReLUs and Adam are
compiled.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters


def _kernels() -> Any:
    from ct_core.nets.fused import plain  # only now, as LLVM takes a moment to load

    return plain


class _Linear:
    def __init__(self, layer: nn.Linear) -> None:
        self._weight = layer.weight.detach()
        self._transposed = self._weight.T
        self._bias = layer.bias.detach()
        self._weight_gradient = layer.weight.grad
        self._bias_gradient = layer.bias.grad

    def forward(self, x: Tensor) -> Tensor:
        self._x = x
        return torch.addmm(self._bias, x, self._transposed)

    def backward(self, slopes: Tensor) -> Tensor:
        return torch.mm(slopes, self._weight)

    def set_gradient(self, slopes: Tensor) -> None:
        torch.mm(slopes.T, self._x, out=self._weight_gradient)
        torch.sum(slopes, dim=0, out=self._bias_gradient)


class _Activation:
    def __init__(self, width: int, norm_epsilon: float | None, has_relu: bool) -> None:
        plain = _kernels()
        shape = plain.Activation(width, norm_epsilon, has_relu)
        self._activate = plain.activate(shape)
        self._pull_back = plain.pull_back(shape)

    def forward(self, x: Tensor) -> Tensor:
        self._x = x
        self._gains = x.new_empty(x.shape[0])
        y = torch.empty_like(x)
        self._activate(x, self._gains, y)
        return y

    def backward(self, slopes: Tensor) -> Tensor:
        earlier = torch.empty_like(self._x)
        self._pull_back(self._x, self._gains, slopes, earlier)
        return earlier


def _layers(modules: nn.Sequential) -> Iterator[_Linear | _Activation]:
    """A norm and the ReLU after it make one layer."""
    left = list(modules)
    while left:
        module = left.pop(0)
        if type(module) is nn.Linear and module.bias is not None:
            width = module.out_features
            yield _Linear(module)
        elif type(module) is nn.ReLU:
            yield _Activation(width, None, has_relu=True)
        elif type(module) is nn.LayerNorm and not module.elementwise_affine:
            has_relu = bool(left) and type(left[0]) is nn.ReLU
            left = left[has_relu:]
            yield _Activation(width, module.eps, has_relu)
        else:
            raise ValueError(
                f"Backprop cannot take {module}: it knows Linear with a bias, ReLU, and LayerNorm "
                "with elementwise_affine=False. Train any other network with autograd"
            )


class Backprop:
    """Runs and trains a `Sequential` that begins with a `Linear`, and shares its weights.

        outputs = network(inputs)                    # (points, outputs)
        network.adam_step(outputs - targets, 1e-3)   # the loss's slopes in those outputs

    Attributes:
        weights: All of them, as one vector.
        gradient: That of the last step, in the same order.
    """

    def __init__(self, layers: nn.Sequential) -> None:
        if type(layers[0]) is not nn.Linear:
            raise ValueError(f"Backprop needs a Linear as its first layer, not {layers[0]}")
        parameters = list(layers.parameters())
        self.weights = parameters_to_vector(parameters).detach()
        if self.weights.dtype != torch.float32 or not self.weights.is_cpu:
            raise ValueError("Backprop needs weights in float32, on the CPU")
        vector_to_parameters(self.weights, parameters)  # which makes them views of the vector
        self.gradient = torch.zeros_like(self.weights)
        parts = self.gradient.split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)
        self._layers = list(_layers(layers))
        self._adam = _kernels().adam(len(self.weights))
        self._betas = _kernels().ADAM_BETAS
        self._factors = torch.zeros(1, 2)
        self._mean = torch.zeros_like(self.weights)
        self._square = torch.zeros_like(self.weights)
        self._steps = 0

    def __call__(self, inputs: Tensor) -> Tensor:
        """The outputs. The other methods refer to the last call, so leave its tensors unchanged."""
        for layer in self._layers:
            inputs = layer.forward(inputs)
        self._outputs = inputs
        return inputs

    def input_slopes(self, slopes: Tensor) -> Tensor:
        """A loss's slopes in the inputs, from those in the outputs."""
        slopes = self._checked(slopes)
        for layer in reversed(self._layers):
            slopes = layer.backward(slopes)
        return slopes

    def adam_step(self, slopes: Tensor, learning_rate: float) -> None:
        """Descend the loss that has these slopes in the outputs."""
        slopes = self._checked(slopes)
        for layer in reversed(self._layers):
            if isinstance(layer, _Linear):
                layer.set_gradient(slopes)
            if layer is not self._layers[0]:
                slopes = layer.backward(slopes)
        self._steps += 1
        first, second = (1 - beta**self._steps for beta in self._betas)
        self._factors.numpy()[0] = learning_rate / first, 1 / second
        self._adam(self._factors, self.weights, self.gradient, self._mean, self._square)

    def state_dict(self) -> dict[str, Any]:
        return {"vectors": [self.weights, self._mean, self._square], "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for own, stored in zip(self.state_dict()["vectors"], state["vectors"], strict=True):
            own.copy_(stored)
        self._steps = state["steps"]

    def _checked(self, slopes: Tensor) -> Tensor:
        """The kernels read raw memory."""
        if slopes.shape != self._outputs.shape or slopes.dtype != torch.float32:
            raise ValueError(f"the slopes must be float32, of shape {tuple(self._outputs.shape)}")
        return slopes.contiguous()
