"""Whether a network's `forward` is the kernels' layer, and stays so.

A comparison of outputs alone cannot show that: `forward` may read a gain that is 1 for now, or
clamp at values that no probe reaches. So its code is read too. It may use only the layer's tensors,
smooth operations, and plain values. A smooth function that equals the layer at random points equals
it everywhere, and the plain values are checked before every call of a kernel.
"""

import copy
import dis
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CodeType
from typing import Any, Self

import torch
from torch import Tensor, nn

from ct_core.nets.network import INITIAL_FUNCTION, Network

Reader = Callable[[Network], object]

LAYER_TENSORS = ("first_layer", "displacement", "head", *INITIAL_FUNCTION)
PROBE_WIDTH = 11

# fmt: off
_SMOOTH = {
    "add", "sub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "exp",
    "tanh", "sinh", "cosh", "sigmoid", "matmul", "bmm", "einsum", "sum", "addcmul", "func", "jvp",
    "mT", "transpose", "permute", "unsqueeze", "contiguous", "shape", "size", "ones_like", "super",
}
# fmt: on
_PLAIN = (bool, int, float, str, type(None))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class _UnknownCodeError(Exception):
    """`forward` does something that this module cannot vouch for."""


class Watch:
    """All that a network's `forward` reads besides the layer's tensors, as it is now.

    It keeps no network, so it also serves a copy, such as a target network.
    """

    def __init__(self, network: Network) -> None:
        self._readings: list[tuple[str, Reader, object]] = []
        _CodeReader(network, self._readings).follow_attribute("forward")

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"_readings": [("process", id, None)]}  # what it has read does not travel

    def change(self, network: Network) -> str | None:
        """What is no longer as it was, if anything."""
        for name, read, value in self._readings:
            if (now := read(network)) is not value and (
                type(now) is not type(value) or now != value
            ):
                return f"{type(network).__name__}'s `{name}` has changed"
        # torch has no public list of a module's hooks, and parameters() costs more than a kernel.
        attributes, weight = vars(network), network._parameters.get("displacement")
        if weight is None or not weight.requires_grad or len(network._parameters) > 1:
            return f"{type(network).__name__} no longer trains `displacement` alone"
        if weight.shape[-1] != network.width:
            return f"{type(network).__name__}'s `width` is not that of its tensors"
        if any(map(attributes.get, _HOOKS)) or weight._backward_hooks:
            return f"{type(network).__name__} has a hook"
        return None


class _CodeReader:
    """Follows every name in `forward`, and in the functions that it calls, into `readings`."""

    def __init__(self, network: Network, readings: list[tuple[str, Reader, object]]) -> None:
        self._network, self._readings, self._seen = network, readings, set[object]()

    def follow_attribute(self, name: str) -> None:
        if name in LAYER_TENSORS:
            return
        self._follow(name, partial(_attribute, name))
        if inspect.ismethod(getattr(self._network, name)):  # super() may reach a parent's
            for cls in itertools.takewhile(
                lambda c: c is not Network, type(self._network).mro()[1:]
            ):
                if name in vars(cls):
                    self._follow(name, partial(_entry, vars(cls), name))

    def _follow(self, name: str, read: Reader) -> None:
        self._readings.append((name, read, value := read(self._network)))
        known = getattr(value, "__name__", "")
        libraries = torch, torch.func, math
        if isinstance(value, _PLAIN) or any(
            value is library or (known in _SMOOTH and value is getattr(library, known, None))
            for library in libraries
        ):
            return
        if not inspect.isfunction(value):
            raise _UnknownCodeError(f"reads `{name}`")
        if value not in self._seen:
            self._seen.add(value)
            self._read_code(value)

    def _read_code(self, function: Any) -> None:
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._follow("a default argument", partial(_entry, {"": default}, ""))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name != "__class__":
                self._follow(name, partial(lambda cell, _: cell.cell_contents, cell))
        for previous, instruction in itertools.pairwise(_instructions(function.__code__)):
            operation, name = instruction.opname, instruction.argval
            against_text = previous.opname == "LOAD_CONST" and isinstance(previous.argval, str)
            if operation in ("COMPARE_OP", "CONTAINS_OP") and not against_text:
                raise _UnknownCodeError("compares numbers")
            if operation == "BINARY_OP" and instruction.argrepr.rstrip("=") in ("%", "//"):
                raise _UnknownCodeError(f"uses {instruction.argrepr}")
            if instruction.opcode not in dis.hasname:
                continue
            if not operation.startswith("LOAD"):
                raise _UnknownCodeError(f"sets `{name}`")
            if operation == "LOAD_GLOBAL" and name in function.__globals__:
                self._follow(name, partial(_entry, function.__globals__, name))
            elif operation != "LOAD_GLOBAL" and hasattr(self._network, name):
                self.follow_attribute(name)
            elif name not in _SMOOTH:
                raise _UnknownCodeError(f"uses `{name}`")


def _attribute(name: str, network: Network) -> object:
    value = getattr(network, name, None)
    return value.__func__ if inspect.ismethod(value) and value.__self__ is network else value


def _entry(namespace: Mapping[str, object], name: str, _network: Network) -> object:
    return namespace.get(name)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def difference_from_kernels(network: Network, input_dim: int | None) -> str | None:
    """How a one-seed CPU `network` differs from the kernels' layer, or None if it does not."""
    name = type(network).__name__
    trained = [key for key, weight in network.named_parameters() if weight.requires_grad]
    frozen = dict(network.named_buffers())
    if trained != ["displacement"] or len(list(network.parameters())) > 1:
        return f"{name} has other parameters than `displacement`"
    if not {"first_layer", "head"} <= frozen.keys():
        return f"{name} lacks the buffers `first_layer` and `head`"
    shape = frozen["first_layer"].shape
    if len(shape) != 3 or shape != (1, input_dim or shape[1], network.width):
        return f"{name}.first_layer is not of shape (seeds, inputs, width)"
    if "initial_head" in frozen and (
        frozen["head"].shape[1] > 1 or network.includes_initial_function
    ):
        return f"{name} has an initial function, and is not one output in D alone beside it"
    if type(network).__call__ is not nn.Module.__call__:
        return f"{name} has a __call__ of its own"
    try:
        if (change := Watch(network).change(network)) is not None:
            return change
    except _UnknownCodeError as error:
        return f"{name}.forward is not the linearized tanh layer as the kernels know it: it {error}"
    # `forward` may take n from the tensors' shapes, or from a number that it was given.
    if not any(_is_the_layer(narrow_copy(network, n)) for n in (network.width, PROBE_WIDTH)):
        return f"{name}.forward is not the linearized tanh layer"
    return None


def narrow_copy(network: Network, width: int, dtype: torch.dtype = torch.float64) -> Network:
    """`network` with two seeds of a few random units, so a probe costs the same at any width."""
    generator, stand_ins = torch.Generator().manual_seed(0), dict[int, Any]()
    for name, tensor in network.state_dict(keep_vars=True).items():
        stand_ins[id(tensor)] = tensor
        if name in LAYER_TENSORS:
            shape = 2, tensor.shape[1], PROBE_WIDTH + 2 * (name in INITIAL_FUNCTION)
            draw = torch.randn(shape, generator=generator, dtype=dtype, device="cpu")
            stand_ins[id(tensor)] = nn.Parameter(draw) if name == "displacement" else draw
    result = copy.deepcopy(network, stand_ins)
    result.width, result.fused = width, None
    return result


@torch.no_grad()
def _is_the_layer(network: Network) -> bool:
    W, D, C = (getattr(network, name) for name in LAYER_TENSORS[:3])
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(2, 5, W.shape[1], generator=generator, dtype=W.dtype, device="cpu")
    x /= math.sqrt(W.shape[1])
    hidden = torch.tanh(x @ W)
    units = network.includes_initial_function * hidden + (1 - hidden**2) * (x @ D)
    expected: Tensor = units @ C.mT / math.sqrt(network.width)
    if all(hasattr(network, name) for name in INITIAL_FUNCTION):
        W0, C0 = (getattr(network, name) for name in INITIAL_FUNCTION)
        expected = expected + torch.tanh(x @ W0) @ C0.mT / math.sqrt(W0.shape[-1])
    try:
        actual = network(x)
    except (RuntimeError, IndexError):  # it takes other shapes than the layer's
        return False
    tolerance = 1e-10 * float(expected.abs().max())
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, tolerance)
