"""Any torch module as one seed's network: how it is built, and how it is read as f(s, t)."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ct_core.flags import CommonArgs, Sizes
from ct_core.nets.network import Network
from ct_core.nets.per_seed import PerSeed
from ct_core.support import BadInputError, stream_seed, torch_seeded
from custom_envs import checks
from custom_envs.checks import Array

Builder = Callable[..., nn.Module] | nn.Module
StateFunction = Callable[[ArrayLike, ArrayLike], Array]
_Reading = Callable[[Tensor, Tensor], Any]


def build(name: str, builder: Builder, args: CommonArgs, sizes: Sizes, seed: int) -> nn.Module:
    """One seed's network. The builder gets as many of (args, sizes, [seed]) as it requires.

    What it draws from torch's global generator depends on `seed` and `name` alone.
    """
    network: object = builder
    if not isinstance(builder, nn.Module):
        count = _required_arguments(builder, also=("args", "sizes", "seeds"))
        with torch_seeded(stream_seed(seed, name)):
            network = builder(*(args, sizes, [seed])[:count])
    if not isinstance(network, nn.Module):
        raise BadInputError(f"the {name} must be a torch module, got {checks.brief(network)}")
    for key, tensor in network.state_dict().items():
        if nn.parameter.is_lazy(tensor):
            raise BadInputError(f"the {name}'s {key} is lazy: call the module once as it is built")
        if isinstance(network, Network) and tensor.shape[:1] != (1,):
            raise BadInputError(f"the {name}'s {key} must have the seed as its first axis")
    return network


def as_function(
    network: nn.Module, state_dim: int, device: torch.device, outputs: int | None = None
) -> StateFunction:
    """A one-seed `network` as f(s, t): (N, d) -> (N, outputs), NumPy in and out."""
    read = reader(network, state_dim, outputs)

    def function(s: ArrayLike, t: ArrayLike) -> Array:
        states, times = (
            torch.from_numpy(array.astype(np.float32)).to(device)
            for array in checks.states_and_times(s, t, state_dim)
        )
        return read(states, times).numpy(force=True).astype(np.float64)

    return function


def batch_policy(actor: Network | PerSeed, sizes: Sizes) -> Callable[[Tensor, Tensor], Tensor]:
    """All the seeds' actors as one function, from (seeds, N, d) states and a time to actions.

    It serves one episode, in which the actors do not change. So their kernels are checked once.
    """
    if isinstance(actor, PerSeed):
        return partial(_each_actors_own, [reader(own, *sizes) for own in actor])
    kernels_for = cache(actor.kernels_for)
    has_own_output = not actor.keeps("output")

    def policy(states: Tensor, time: Tensor) -> Tensor:
        x = actor.inputs(states, time)
        kernels = None if has_own_output else kernels_for(x.shape)
        return actor.in_plant_units((kernels or actor).output(x))

    return policy


def _each_actors_own(readers: Sequence[_Reading], states: Tensor, time: Tensor) -> Tensor:
    times = time.expand(states.shape[1])
    actions = [read(own, times) for read, own in zip(readers, states, strict=True)]
    return torch.stack(actions).to(states.device)


def reader(
    network: nn.Module, state_dim: int, outputs: int | None
) -> Callable[[Tensor, Tensor], Tensor]:
    """A one-seed `network` as a function of states (N, d) and times (N,), without a graph.

    A plain module is asked through its `predict(states, times)`, if it has one. Otherwise it is
    called with both, with the time as a last column, or with the states alone: whichever it takes.
    Raises a ValueError if none gives (N, outputs), or if two do and disagree.
    """
    if isinstance(network, Network):
        return partial(_of_one_seed, network)
    return torch.no_grad()(differentiable_reader(network, state_dim, outputs))


def differentiable_reader(
    network: nn.Module, state_dim: int, outputs: int | None
) -> Callable[[Tensor, Tensor], Tensor]:
    """`reader`, with a graph if autograd is on."""
    if isinstance(network, Network):
        return lambda s, t: network.in_plant_units(network(network.inputs(s[None], t[None])))[0]
    readings: list[_Reading] = [
        lambda s, t: network(torch.column_stack([s, t])),
        lambda s, _: network(s),
    ]
    if callable(predict := getattr(network, "predict", None)):
        readings = [predict]
    elif _required_arguments(network.forward) == 2:
        readings = [network]
    states = torch.linspace(-1, 2, 7 * state_dim, device="cpu").reshape(7, state_dim)
    fitting, faults = {}, []
    for reading in readings:
        read = partial(_evaluated, network, reading)
        try:
            with torch_seeded(0), torch.no_grad():
                result = read(states, states[:, 0].abs())
            if result.shape != (7, outputs or result.shape[-1]):
                raise ValueError(f"7 states gave shape {tuple(result.shape)}")
            fitting[read] = result
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            faults.append(" ".join(str(error).split()))
    remedy = f"give it a method predict(states, times) that returns (N, {outputs or 'outputs'})"
    if not fitting:
        raise ValueError(f"it is no function of the state and the time ({faults[-1]}): {remedy}")
    if len(fitting) > 1 and not torch.equal(*fitting.values()):
        raise ValueError(f"it takes states both with and without the time: {remedy}")
    return next(iter(fitting))


def _of_one_seed(network: Network, states: Tensor, times: Tensor) -> Tensor:
    return network.in_plant_units(network.output(network.inputs(states[None], times[None])))[0]


def _evaluated(network: nn.Module, reading: _Reading, states: Tensor, times: Tensor) -> Tensor:
    """With dropout and the like switched off, in the module's own precision."""
    like = next((w for w in network.parameters() if w.is_floating_point()), states)
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        result = reading(states.to(like), times.to(like))
    finally:
        for module, mode in modes:
            module.training = mode
    if not isinstance(result, Tensor):
        raise TypeError(f"it returns a {type(result).__name__}")
    result = result[:, None] if result.ndim == 1 else result
    return result.to("cpu", torch.promote_types(result.dtype, torch.float32))


def _required_arguments(function: Callable[..., Any], also: Sequence[str] = ()) -> int:
    """How many positional arguments have no default, or one of the names in `also`."""
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in parameters):
        return len(also)
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return sum(p.default is p.empty or p.name in also for p in positional)
