"""Whether a network's `forward` is the kernels' layer.

Outputs alone cannot show that: `forward` may read a gain that is 1 for now, or clamp at values that
no probe reaches. So before each kernel, `forward` runs on symbols, which compute nothing and give
its formula, with every number as it is just then. A formula may hold only smooth operations. If it
then equals the layer at random weights, it equals the layer everywhere.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ct_core.nets.network import INITIAL_FUNCTION, Network

# A number, the name of x or of one of the layer's tensors, or (operation, *formulas).
Formula = float | str | tuple[Any, ...]

LAYER_TENSORS = ("first_layer", "displacement", "head", *INITIAL_FUNCTION)
PROBE_WIDTH = 11

_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow", "square", "reciprocal", "matmul", "bmm")
_SMOOTH = (*_ARITHMETIC, "transpose", "exp", "tanh", "sinh", "cosh", "sigmoid")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def difference_from_kernels(network: Network, shape: torch.Size) -> str | None:
    """How `network` differs from the kernels' layer at an x of this shape. None if it does not."""
    name = type(network).__name__
    width = network.width
    # torch has no public list of a module's hooks, and parameters() costs more than a kernel.
    tensors: dict[str, Any] = network._buffers | network._parameters
    weight = network._parameters.get("displacement")
    has_others = len(network._parameters) > 1 or (
        network._modules and len(list(network.parameters())) > 1
    )
    if weight is None or not weight.requires_grad or has_others:
        return f"{name} does not train `displacement` alone"
    if not {"first_layer", "head"} <= tensors.keys():
        return f"{name} lacks the buffers `first_layer` and `head`"
    if tensors["first_layer"].shape[1:] != (shape[-1], width):
        return f"{name}.first_layer is not of shape (seeds, inputs, width)"
    if any(map(vars(network).get, _HOOKS)) or weight._backward_hooks:
        return f"{name} has a hook"
    if type(network).__call__ is not nn.Module.__call__:
        return f"{name} has a __call__ of its own"
    initial_width = tensors["initial_head"].shape[-1] if "initial_head" in tensors else 0
    if initial_width and (tensors["head"].shape[1] > 1 or network.includes_initial_function):
        return f"{name} has an initial function, and is not one output in D alone beside it"

    try:
        formula = _formula_of(network, tensors, shape)
    except Exception as error:  # `forward` may be anyone's, and torch will report a real fault
        return f"{name}.forward is not the linearized tanh layer as the kernels know it ({error})"
    if _is_the_layer(formula, shape[-1], width, network.includes_initial_function, initial_width):
        return None
    return f"{name}.forward is not the linearized tanh layer"


def _formula_of(network: Network, tensors: Mapping[str, Tensor], shape: torch.Size) -> Formula:
    """What `forward` returns in a stand-in for `network`, whose layer's tensors are symbols."""
    symbols = {
        name: _Symbol(name, tensors[name].shape) for name in LAYER_TENSORS if name in tensors
    }
    attributes = vars(network) | symbols
    stand_in: Any = object.__new__(type(network))
    vars(stand_in).update(attributes)
    formula = _operand(stand_in.forward(_Symbol("x", shape)))
    if vars(stand_in) != attributes:
        raise TypeError("it sets an attribute")
    return formula


@functools.lru_cache(maxsize=256)
def _is_the_layer(
    formula: Formula, inputs: int, width: int, includes_initial_function: bool, initial_width: int
) -> bool:
    """In float64, for two seeds of a few random units. A huge D shows a bound that is far off.

    `initial_width` is that of the frozen layer beside the one that trains, or 0.
    """
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(2, *shape, generator=generator, dtype=torch.float64, device="cpu")

    for size in (1, 1e12):
        x = normal(5, inputs) / math.sqrt(inputs)
        W = normal(inputs, PROBE_WIDTH)
        D = normal(inputs, PROBE_WIDTH) * size
        C = normal(1 if initial_width else 3, PROBE_WIDTH)
        W0 = normal(inputs, PROBE_WIDTH + 2)
        C0 = normal(3, PROBE_WIDTH + 2)

        hidden = torch.tanh(x @ W)
        units = includes_initial_function * hidden + (1 - hidden**2) * (x @ D)
        expected = units @ C.mT / math.sqrt(width)
        if initial_width:
            expected = expected + torch.tanh(x @ W0) @ C0.mT / math.sqrt(initial_width)
        tensors = dict(zip(("x", *LAYER_TENSORS), (x, W, D, C, W0, C0), strict=True))
        try:
            actual = torch.as_tensor(_value(formula, tensors), device="cpu")
        except (RuntimeError, IndexError):  # it takes other shapes than the layer's
            return False
        tolerance = 1e-10 * expected.abs().max()
        if actual.shape != expected.shape or not (actual - expected).abs().max() <= tolerance:
            return False
    return True


def _value(formula: Formula, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(formula, tuple):
        operation, *operands = formula
        return operation(*(_value(operand, tensors) for operand in operands))
    return tensors[formula] if isinstance(formula, str) else formula


def _operand(value: object) -> Formula:
    if type(value) is _Symbol:
        return value.formula
    if isinstance(value, int | float):
        return value
    raise TypeError(f"it uses a {type(value).__name__} that is not the layer's")


def _applying(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda left, right: _Symbol((operation, left.formula, _operand(right)))


def _applying_from_the_right(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda right, left: _Symbol((operation, _operand(left), right.formula))


class _Symbol:
    """Stands for a tensor. A smooth operation gives another symbol, and any other raises."""

    def __init__(self, formula: Formula, shape: torch.Size | None = None) -> None:
        self.formula = formula
        self.shape = shape  # known only of x and of the layer's tensors

    __add__ = _applying(operator.add)
    __sub__ = _applying(operator.sub)
    __mul__ = _applying(operator.mul)
    __truediv__ = _applying(operator.truediv)
    __pow__ = _applying(operator.pow)
    __matmul__ = _applying(operator.matmul)
    __radd__ = _applying_from_the_right(operator.add)
    __rsub__ = _applying_from_the_right(operator.sub)
    __rmul__ = _applying_from_the_right(operator.mul)
    __rtruediv__ = _applying_from_the_right(operator.truediv)

    def __neg__(self) -> "_Symbol":
        return _Symbol((operator.neg, self.formula))

    @property
    def mT(self) -> "_Symbol":
        return _Symbol((torch.transpose, self.formula, -1, -2))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _SMOOTH:
            raise AttributeError(f"it uses `{name}`")
        return lambda *others: getattr(torch, name)(self, *others)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, operands: Any = (), keywords: Any = None
    ) -> Any:
        if function.__name__ not in _SMOOTH or keywords:
            raise TypeError(f"it uses `{function.__name__}`")
        return _Symbol((function, *map(_operand, operands)))

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("it compares a tensor, or changes one in place")

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _refuse
