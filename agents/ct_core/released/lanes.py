"""A Numba type for `LANES` float32 values that are computed on together, in vector registers.

Left to vectorise a loop itself, LLVM uses half of an AVX-512 register and keeps no block of sums in
registers. Lanes take + - * / with each other or with a float32, and a * b + c may be fused.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Two registers, so that each operation has another to overlap with.
LANES = 32 if binding.get_host_cpu_features().get("avx512f") else 16

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(32)
_LIBERTIES = ["contract"]

Lanes = Any  # as an annotation: the values exist only inside compiled code


# An intrinsic's first parameter is Numba's typing context, which its callers do not pass.
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


class _LanesType(types.Type):
    pass


_lanes = _LanesType("Lanes")


@register_model(_LanesType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)  # type: ignore[no-untyped-call]


def _spread(builder: Any, value: Any) -> Any:
    """Lanes as they are, or a float32 in every lane."""
    if value.type == _VECTOR:
        return value
    first = builder.insert_element(_VECTOR(ir.Undefined), value, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, LANES)([0] * LANES))


def _define(function: Callable[..., Any], build: Callable[[Any, Any, Any], Any]) -> None:
    pairs = (_lanes, _lanes), (_lanes, types.float32), (types.float32, _lanes)
    type_callable(function)(lambda _: lambda a, b: _lanes if (a, b) in pairs else None)
    for pair in pairs:
        lower_builtin(function, *pair)(
            lambda _, builder, __, values: build(builder, *(_spread(builder, x) for x in values))
        )


_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_LIBERTIES))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_LIBERTIES))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_LIBERTIES))
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
# As in Python, a NaN in the first argument comes through.
_define(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
_define(max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    matrix = context.make_array(signature.args[0])(context, builder, values[0])
    pointer = cgutils.get_item_pointer(context, builder, signature.args[0], matrix, values[1:3])
    return builder.bitcast(pointer, _VECTOR.as_pointer())


def _is_matrix(numba_type: Any) -> bool:
    return (numba_type.dtype, numba_type.ndim, numba_type.layout) == (types.float32, 2, "C")


@_intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """matrix[row, column : column + LANES], with no check of the bounds."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return (_lanes(matrix, types.intp, types.intp), build) if _is_matrix(matrix) else None


@_intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """matrix[row, column : column + LANES] = value, with no check of the bounds."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[3], _address(context, builder, signature, values), align=4)

    signature = types.void(matrix, types.intp, types.intp, _lanes)
    return (signature, build) if _is_matrix(matrix) else None


@_intrinsic
def prefetch(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Ask for the cache line of matrix[row, column]. An address beyond the matrix is harmless."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.bitcast(_address(context, builder, signature, values), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INDEX, _INDEX, _INDEX])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INDEX(0), _INDEX(2), _INDEX(1)])  # to read, into L2, data

    return types.void(matrix, types.intp, types.intp), build


@_intrinsic
def zeros(_: Any) -> Any:
    return _lanes(), lambda *_: _VECTOR([0.0] * LANES)


@_intrinsic
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes, by halves."""

    def build(_: Any, builder: Any, __: Any, values: Any) -> Any:
        (vector,) = values
        while (half := vector.type.count // 2) > 0:
            masks = (ir.VectorType(_INDEX, half)(list(range(k, k + half))) for k in (0, half))
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, mask) for mask in masks))
        return builder.extract_element(vector, _INDEX(0))

    return types.float32(_lanes), build
