"""A plain network's gradients and Adam's step, without autograd.

For two hidden layers of 96 units, autograd and `torch.optim` take longer to keep their books than
to do the arithmetic. Here all the weights are one vector, and a step takes under half the time.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

ADAM_BETAS = 0.9, 0.99
ADAM_EPSILON = 1e-8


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


class _ReLU:
    def forward(self, x: Tensor) -> Tensor:
        self._y = x.relu_()
        return self._y

    def backward(self, slopes: Tensor) -> Tensor:
        masked: Tensor = torch.ops.aten.threshold_backward.default(slopes, self._y, 0)
        return masked


class _LayerNorm:
    def __init__(self, layer: nn.LayerNorm) -> None:
        self._shape = layer.normalized_shape
        self._epsilon = layer.eps

    def forward(self, x: Tensor) -> Tensor:
        self._x = x
        y, *self._statistics = torch.native_layer_norm(x, self._shape, None, None, self._epsilon)
        return y

    def backward(self, slopes: Tensor) -> Tensor:
        wanted = [True, False, False]  # the slopes in the input, the weight and the bias
        found: list[Tensor] = torch.ops.aten.native_layer_norm_backward.default(
            slopes, self._x, self._shape, *self._statistics, None, None, wanted
        )
        return found[0]


def _layer(module: nn.Module) -> _Linear | _ReLU | _LayerNorm:
    if type(module) is nn.Linear and module.bias is not None:
        return _Linear(module)
    if type(module) is nn.ReLU:
        return _ReLU()
    if type(module) is nn.LayerNorm and not module.elementwise_affine:
        return _LayerNorm(module)
    raise ValueError(
        f"Backprop cannot take {module}: it knows Linear with a bias, ReLU, and LayerNorm with "
        "elementwise_affine=False. Train any other network with autograd"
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
        vector_to_parameters(self.weights, parameters)  # which makes them views of the vector
        self.gradient = torch.zeros_like(self.weights)
        parts = self.gradient.split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)
        self._layers = [_layer(module) for module in layers]
        self._mean = torch.zeros_like(self.weights)
        self._square = torch.zeros_like(self.weights)
        self._steps = 0

    def __call__(self, inputs: Tensor) -> Tensor:
        """The outputs. The other methods refer to the last call, so leave its tensors unchanged."""
        for layer in self._layers:
            inputs = layer.forward(inputs)
        return inputs

    def input_slopes(self, slopes: Tensor) -> Tensor:
        """A loss's slopes in the inputs, from those in the outputs."""
        for layer in reversed(self._layers):
            slopes = layer.backward(slopes)
        return slopes

    def adam_step(self, slopes: Tensor, learning_rate: float) -> None:
        """Descend the loss that has these slopes in the outputs."""
        for layer in reversed(self._layers):
            if isinstance(layer, _Linear):
                layer.set_gradient(slopes)
            if layer is not self._layers[0]:
                slopes = layer.backward(slopes)
        self._steps += 1
        first, second = ADAM_BETAS
        self._mean.lerp_(self.gradient, 1 - first)
        self._square.lerp_(self.gradient * self.gradient, 1 - second)
        root = self._square.sqrt().div_((1 - second**self._steps) ** 0.5).add_(ADAM_EPSILON)
        self.weights.addcdiv_(self._mean, root, value=-learning_rate / (1 - first**self._steps))

    def state_dict(self) -> dict[str, Any]:
        return {"vectors": [self.weights, self._mean, self._square], "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for own, stored in zip(self.state_dict()["vectors"], state["vectors"], strict=True):
            own.copy_(stored)
        self._steps = state["steps"]
