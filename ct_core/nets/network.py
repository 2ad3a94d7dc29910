"""The linearized layer's interface: a few operations on a batch of seeds, on either backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.func import functional_call

from ct_core.nets.units import Units
from ct_core.support import say
from custom_envs.checks import Array
from custom_envs.sde import AffineSteps

State = Mapping[str, Tensor]

# The torch backend takes the points in chunks, so that seeds x points x width stays below this.
CHUNK_UNITS = {"cpu": 2**19, "cuda": 2**26}

# The buffers of a frozen tanh layer that a network may add to the one that trains.
INITIAL_FUNCTION = ("initial_layer", "initial_head")


class Scaled(NamedTuple):
    """What a closed loop needs for an actor whose inputs are more than the plain state."""

    origin: Tensor  # (seeds, 1, d), as is the next
    size: Tensor
    nominal: Tensor  # (seeds, 1, m), as is the next
    push: Tensor
    at_zero: Tensor  # (seeds, steps, inputs): x at s = 0
    dither: Tensor  # (seeds, copies, steps, m), added to the actions before the clip

    @classmethod
    def of(cls, actor: "Network", at_zero: Tensor, dither: Tensor | None) -> Self:
        """The actor's `units` may be missing."""
        zero = at_zero.new_zeros(1, 1, 1)
        one = zero + 1
        dither = zero if dither is None else dither
        units = getattr(actor, "units", None)
        if isinstance(units, Units):
            return cls(units.origin, units.size, units.nominal, units.push, at_zero, dither)
        return cls(zero, one, zero, one, at_zero, dither)

    def inputs(self, states: Tensor) -> Tensor:
        """x as the closed loop forms it, at (seeds, copies, steps, d) states."""
        _, copies, _, d = states.shape
        others = self.at_zero[:, None, :, d:].expand(-1, copies, -1, -1)
        return torch.cat([(states - self.origin[:, None]) / self.size[:, None], others], dim=-1)


class Backend(Protocol):
    """A quicker way to a `Network`'s operations, for a network with one trained tensor."""

    def difference(self, shape: torch.Size) -> str | None: ...
    def output(self, x: Tensor) -> Tensor: ...
    def output_and_derivative(self, x: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]: ...
    def weight_derivative(self, x: Tensor, direction: Tensor) -> Tensor: ...
    def weight_gradient(self, x: Tensor, coefficients: Tensor) -> Tensor: ...
    def ascend(self, x: Tensor, coefficients: Tensor) -> None: ...
    def closed_loop(
        self, steps: AffineSteps, scaled: Scaled | None
    ) -> tuple[Array, NDArray[np.float32]]: ...
    def least_squares(
        self,
        x: Tensor,
        target: Tensor,
        damping: float,
        iterations: int,
        weights: tuple[Tensor, Tensor] | None,
        preconditioner: Tensor | None,
        /,
    ) -> Tensor | None: ...


class Network(nn.Module):
    """One network per seed. A subclass defines `inputs` and `forward`.

    Every parameter and buffer has the seed as its first axis. `output`, `output_and_derivative`,
    `weight_derivative`, `weight_gradient` and `ascend` use `forward` and autograd, unless the run
    has attached the fused kernels.

    Attributes:
        includes_initial_function: Which of the kernels' two layers `forward` is: equation 7, or
            equation 7 less its value at D = 0.
    """

    includes_initial_function = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.fused: Backend | None = None

    def kernels_for(self, shape: torch.Size) -> Backend | None:
        """The kernels, for as long as they compute what `forward` does at an x of this shape."""
        if self.fused is not None and (difference := self.fused.difference(shape)) is not None:
            say(f"Going on with the torch backend: {difference}.")
            self.fused = None
        return self.fused

    def keeps(self, *methods: str) -> bool:
        """Whether no subclass or patch has changed these, so that a kernel may stand in."""
        return all(getattr(self, name) == MethodType(_AS_DEFINED[name], self) for name in methods)

    def inputs(self, states: Tensor, times: Tensor) -> Tensor:
        """x, from states (seeds, points, d) and times that broadcast to (seeds, points)."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """f(x): (seeds, points, inputs) -> (seeds, points, outputs)."""
        raise NotImplementedError

    def in_plant_units(self, outputs: Tensor) -> Tensor:
        """The actions that (seeds, points, m) outputs stand for, by the network's `Units` if any.

        A network whose outputs are no actions, such as a critic, overrides this.
        """
        units = self._modules.get("units")
        return units.plant_actions(outputs) if isinstance(units, Units) else outputs

    def output(self, x: Tensor) -> Tensor:
        """f(x), without a graph."""
        if (fused := self.kernels_for(x.shape)) is not None:
            return fused.output(x)
        with torch.no_grad():
            return torch.cat([self(chunk) for (chunk,) in self._chunks(x)], dim=1)

    def output_and_derivative(self, x: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
        """f(x), and its derivative as x moves along `direction`, of shape (inputs,)."""
        if (fused := self.kernels_for(x.shape)) is not None:
            return fused.output_and_derivative(x, direction)
        outputs, rates = [], []
        for (chunk,) in self._chunks(x.detach()):
            with torch.enable_grad():
                output = self(chunk.requires_grad_())
                # Each output depends on its own point alone, so a sum gives every point's slope.
                slopes = [
                    torch.autograd.grad(component.sum(), chunk, retain_graph=True)[0]
                    for component in output.unbind(dim=-1)
                ]
            outputs.append(output.detach())
            rates.append(torch.stack(slopes, dim=-2) @ direction)
        return torch.cat(outputs, dim=1), torch.cat(rates, dim=1)

    def weight_derivative(self, x: Tensor, directions: Sequence[Tensor]) -> Tensor:
        """The derivative of f(x) as each of `parameters()` moves along its direction."""
        if (fused := self.kernels_for(x.shape)) is not None:
            return fused.weight_derivative(x, *directions)
        weights = {name: weight.detach() for name, weight in self.named_parameters()}
        along = dict(zip(weights, directions, strict=True))
        derivatives = [
            torch.func.jvp(partial(functional_call, self, args=chunk), (weights,), (along,))[1]
            for chunk in self._chunks(x)
        ]
        return torch.cat(derivatives, dim=1)

    def weight_gradient(self, x: Tensor, coefficients: Tensor) -> list[Tensor]:
        """The gradient of sum(coefficients * f(x)) in each of `parameters()`.

        `coefficients` is (seeds, points, outputs), or (seeds, points, 1) for all outputs alike.
        """
        if (fused := self.kernels_for(x.shape)) is not None:
            return [fused.weight_gradient(x, coefficients)]
        totals = {weight: torch.zeros_like(weight) for weight in self.parameters()}
        trained = [weight for weight in totals if weight.requires_grad]
        for chunk, chunk_coefficients in self._chunks(x, coefficients):
            with torch.enable_grad():
                objective = (chunk_coefficients * self(chunk)).sum()
            gradients = torch.autograd.grad(objective, trained, materialize_grads=True)
            for weight, gradient in zip(trained, gradients, strict=True):
                totals[weight] += gradient
        return list(totals.values())

    def ascend(self, x: Tensor, coefficients: Tensor) -> None:
        """Add `weight_gradient` to the parameters."""
        if self.keeps("weight_gradient") and (fused := self.kernels_for(x.shape)) is not None:
            return fused.ascend(x, coefficients)
        steps = self.weight_gradient(x, coefficients)
        for weight, step in zip(self.parameters(), steps, strict=True):
            weight.detach().add_(step)

    def seed_state(self, index: int) -> dict[str, Tensor]:
        """A CPU copy of one seed's tensors, each with a first axis of length 1."""
        return {
            name: tensor[index : index + 1].to("cpu", copy=True)
            for name, tensor in self.state_dict().items()
        }

    def load_seed(self, state: State) -> None:
        """Load a `seed_state`. Its initial function may have another number of units."""
        for name, own in self.named_buffers():
            if name in INITIAL_FUNCTION and name in state:
                own.data = own.new_empty(*own.shape[:-1], state[name].shape[-1])
        self.load_state_dict(state)

    def set_seeds(self, states: Sequence[State], device: torch.device) -> None:
        """Become the batch of these `seed_state`s, on `device`."""
        self.to(device)
        for name, tensor in self.state_dict(keep_vars=True).items():
            # Only a change of dtype makes autograd forget the old shape, to which it would sum.
            tensor.data = tensor.new_empty(0, dtype=torch.complex64)
            tensor.data = torch.cat([state[name] for state in states]).to(device)

    def _chunks(self, x: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
        units = CHUNK_UNITS["cuda" if x.is_cuda else "cpu"]
        widest = max([self.width, *(buffer.shape[-1] for buffer in self.buffers())])
        points = max(1, units // (len(x) * widest))
        return zip(*(tensor.split(points, dim=1) for tensor in (x, *others)), strict=True)


_AS_DEFINED = dict(vars(Network))


def value_and_slope(activation: Callable[[Tensor], Tensor], u: Tensor) -> tuple[Tensor, Tensor]:
    """Any elementwise `activation` at u, and its derivative there."""
    if activation is torch.tanh:  # in the form that the fused backend knows
        value = torch.tanh(u)
        return value, 1 - value**2
    value, slope, *_ = torch.func.jvp(activation, (u,), (torch.ones_like(u),))
    return value, slope


def share_seed(batch: Network, index: int, view: Network) -> None:
    """Make the tensors of the one-seed `view`, and their gradients, one row of those of `batch`."""
    rows = view.state_dict(keep_vars=True)
    for name, tensor in batch.state_dict(keep_vars=True).items():
        rows[name].data = tensor.data[index : index + 1]
        rows[name].grad = None if tensor.grad is None else tensor.grad[index : index + 1]
