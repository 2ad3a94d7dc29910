"""Python functions that write vector code, which LLVM compiles for this CPU.

A kernel's function runs once, on stand-ins. Arithmetic on a `Value` adds an instruction, and a loop
over `span` adds a loop. All else is plain Python, and is over by the time the kernel runs. So a
kernel is made for one layer's exact shape, in a tenth of a second, and needs no cache on disk.
"""

import ctypes
import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from llvmlite import binding, ir
from torch import Tensor

from ct_core.nets.fused.cpu import FEATURES
from ct_core.support import off_the_clock

SINGLE, DOUBLE, INTEGER = ir.FloatType(), ir.DoubleType(), ir.IntType(64)
_INDEX = ir.IntType(32)


class _Thread(threading.local):
    code: Any = None  # the builder of the kernel that this thread is writing
    scratch: Any = None  # that kernel's pointer to `memory`, and the floats of it that are taken
    taken = 0
    memory = torch.empty(0)


_this = _Thread()


class Value:
    """A number or a vector in a kernel. A number beside a vector stands in each of its lanes."""

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm

    def __add__(self, other: "Number") -> "Value":
        return _arithmetic("add", self, other)

    def __sub__(self, other: "Number") -> "Value":
        return _arithmetic("sub", self, other)

    def __rsub__(self, other: "Number") -> "Value":
        return _arithmetic("sub", other, self)

    def __mul__(self, other: "Number") -> "Value":
        return _arithmetic("mul", self, other)

    def __truediv__(self, other: "Number") -> "Value":
        return Value(_this.code.fdiv(*_alike(self, other)))

    def __rtruediv__(self, other: "Number") -> "Value":
        return Value(_this.code.fdiv(*_alike(other, self)))

    def __and__(self, other: int) -> "Value":
        return Value(_this.code.and_(*_alike(self, other)))

    __radd__, __rmul__ = __add__, __mul__

    def to(self, element: Any) -> "Value":
        """In `SINGLE` or `DOUBLE` precision."""
        convert = _this.code.fpext if element == DOUBLE else _this.code.fptrunc
        return Value(convert(self.llvm, _vector_of(element, self.lanes)))

    def pieces(self, lanes: int) -> list["Value"]:
        starts, mask = range(0, self.lanes, lanes), ir.VectorType(_INDEX, lanes)
        indices = (mask(list(range(start, start + lanes))) for start in starts)
        return [Value(_this.code.shuffle_vector(self.llvm, self.llvm, i)) for i in indices]

    def followed_by(self, other: "Value") -> "Value":
        indices = ir.VectorType(_INDEX, 2 * self.lanes)(list(range(2 * self.lanes)))
        return Value(_this.code.shuffle_vector(self.llvm, other.llvm, indices))

    @property
    def lanes(self) -> int:
        return getattr(self.llvm.type, "count", 1)

    def sqrt(self) -> "Value":
        kind = self.llvm.type
        name = f"llvm.sqrt.v{self.lanes}f32" if self.lanes > 1 else "llvm.sqrt.f32"
        return Value(_this.code.call(_intrinsic(name, kind, kind), [self.llvm]))

    def total(self) -> "Value":
        """The sum of the lanes, by halves."""
        if (half := self.lanes // 2) == 0:
            return Value(_this.code.extract_element(self.llvm, _INDEX(0)))
        low, high = self.pieces(half)
        return (low + high).total()


Number = Value | float
Index = Value | int


def constant(values: list[float], element: Any = SINGLE) -> Value:
    kind = _vector_of(element, len(values))
    return Value(kind(values if len(values) > 1 else values[0]))


def where(left: Value, relation: str, right: Number, then: Number, otherwise: Value) -> Value:
    """`then` where `left relation right` holds. It never holds of a NaN."""
    code, sides = _this.code, _alike(left, right)
    compare = code.icmp_signed if sides[0].type == INTEGER else code.fcmp_ordered
    return Value(code.select(compare(relation, *sides), *_alike(then, otherwise)))


def at_most(value: Any, limit: Any) -> Any:
    """A NaN in `value` comes through, here and in `at_least`."""
    if not isinstance(value, Value):
        return at_most(limit, value) if isinstance(limit, Value) else min(value, limit)
    return where(value, ">", limit, limit, value)


def at_least(value: Value, limit: Number) -> Value:
    return where(value, "<", limit, limit, value)


class Variable:
    """A value that a loop may change. It starts as `lanes` zeros."""

    def __init__(self, lanes: int = 1, element: Any = SINGLE) -> None:
        with _this.code.goto_entry_block():
            self._slot = _this.code.alloca(_vector_of(element, lanes))
        self.value = constant([0] * lanes, element)

    @property
    def value(self) -> Value:
        return Value(_this.code.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        _this.code.store(value.llvm, self._slot)


def span(stop: Index, step: Index = 1, unroll: int = 1) -> Iterator[Any]:
    """`range(0, stop, step)` as a loop in the kernel. Up to `unroll` rounds are written out."""
    if isinstance(stop, int) and isinstance(step, int) and stop <= unroll * step:
        yield from range(0, stop, step)
        return
    code, before = _this.code, _this.code.block
    head, body, after = (code.append_basic_block() for _ in range(3))
    code.branch(head)
    code.position_at_end(head)
    index = Value(code.phi(INTEGER))
    index.llvm.add_incoming(INTEGER(0), before)
    code.cbranch(code.icmp_signed("<", *_alike(index, stop)), body, after)
    code.position_at_end(body)
    yield index
    index.llvm.add_incoming((index + step).llvm, code.block)
    code.branch(head)
    code.position_at_end(after)


@dataclass(frozen=True)
class Floats:
    """A C-ordered array, with no check of its bounds. `sizes` are of all its axes but the first."""

    pointer: Any
    sizes: tuple[Index, ...] = ()
    element = SINGLE

    def shaped(self, *sizes: Index) -> Self:
        return type(self)(self.pointer, sizes)

    def starting(self, *index: Index) -> Self:
        """The rest of the array, from this entry on."""
        offset: Index = 0
        for position, size in zip((*index, *[0] * len(self.sizes)), (*self.sizes, 1), strict=False):
            offset = (offset + position) * size
        moved = offset.llvm if isinstance(offset, Value) else INTEGER(offset)
        return type(self)(_this.code.gep(self.pointer, [moved]), self.sizes)

    def part(self, index: Index, *sizes: Index) -> Self:
        """The `index`-th array of these sizes."""
        return self.shaped(*sizes).starting(index).shaped(*sizes[1:])

    def load(self, lanes: int, *index: Index) -> Value:
        return Value(_this.code.load(self._address(index, lanes), align=4))

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Value:
        return self.load(1, *index if isinstance(index, tuple) else (index,))

    def __setitem__(self, index: Index | tuple[Index, ...], value: Value) -> None:
        """A vector fills as many entries as it has lanes."""
        index = index if isinstance(index, tuple) else (index,)
        _this.code.store(value.llvm, self._address(index, value.lanes), align=4)

    def prefetch(self, lanes: int, *index: Index) -> None:
        """Ask for these entries' cache lines. An address beyond the array is harmless."""
        code, bytes_at = _this.code, ir.IntType(8).as_pointer()
        function = _intrinsic("llvm.prefetch.p0", ir.VoidType(), bytes_at, _INDEX, _INDEX, _INDEX)
        for line in range(0, lanes, 16):
            address = code.bitcast(self.starting(*index[:-1], index[-1] + line).pointer, bytes_at)
            code.call(function, [address, _INDEX(0), _INDEX(2), _INDEX(1)])  # to read, to L2, data

    def _address(self, index: tuple[Index, ...], lanes: int) -> Any:
        kind = _vector_of(self.element, lanes).as_pointer()
        return _this.code.bitcast(self.starting(*index).pointer, kind)


class Doubles(Floats):
    element = DOUBLE


def scratch(*shape: int) -> Floats:
    """An array for the kernel's own use. It starts on a cache line, and holds anything."""
    start, _this.taken = _this.taken, _this.taken + 16 * math.ceil(math.prod(shape) / 16)
    return Floats(_this.scratch).starting(start).shaped(*shape[1:])


Kernel = Callable[..., None]


def kernel(write: Callable[..., None]) -> Callable[[Any], Kernel]:
    """Turn `write(shape, seed, ...)` into a function from a shape to its compiled kernel.

    The kernel takes the other arguments: a contiguous CPU tensor for each `Floats` or `Doubles`,
    and an int for each `Index`. It runs without the GIL, for each seed of the first tensor or for
    a range of `seeds`.
    """
    kinds = [item.annotation for item in inspect.signature(write).parameters.values()][2:]
    types = [INTEGER if kind == Index else kind.element.as_pointer() for kind in kinds]

    @functools.cache
    @off_the_clock()
    def for_shape(shape: Any) -> Kernel:
        signature = ir.FunctionType(ir.VoidType(), [SINGLE.as_pointer(), INTEGER, INTEGER, *types])
        function = ir.Function(ir.Module(), signature, "kernel")
        entry, start = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(start)  # the entry is left for the variables
        _this.code, _this.taken = ir.IRBuilder(start), 0
        _this.scratch, first_seed, seeds, *given = function.args
        arguments = [Value(x) if k == Index else k(x) for k, x in zip(kinds, given, strict=True)]
        for seed in span(Value(seeds)):
            write(shape, seed + Value(first_seed), *arguments)
        _this.code.ret_void()
        return _Compiled(function, _this.taken)

    return functools.wraps(write)(for_shape)


class _Compiled:
    _one_at_a_time = threading.Lock()

    def __init__(self, function: Any, floats: int) -> None:
        with self._one_at_a_time:
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            machine = binding.Target.from_default_triple().create_target_machine(
                binding.get_host_cpu_name(), FEATURES.flatten(), opt=2, jit=True
            )
            module = binding.parse_assembly(str(function.module))
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            options = binding.create_pipeline_tuning_options(speed_level=1)
            options.loop_unrolling = False
            passes = binding.create_pass_builder(machine, options)
            passes.getModulePassManager().run(module, passes)
            self._engine = binding.create_mcjit_compiler(module, machine)  # it owns the code
            self._engine.finalize_object()
        types = [ctypes.c_int64 if x.type == INTEGER else ctypes.c_void_p for x in function.args]
        self._run = ctypes.CFUNCTYPE(None, *types)(self._engine.get_function_address("kernel"))
        self._floats = floats

    def __call__(self, *arguments: Any, seeds: range | None = None) -> None:
        seeds = range(arguments[0].shape[0]) if seeds is None else seeds
        if _this.memory.numel() < self._floats:
            _this.memory = torch.empty(self._floats, dtype=torch.float32, device="cpu")
        plain = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
        self._run(_this.memory.data_ptr(), seeds.start, len(seeds), *plain)


def _intrinsic(name: str, result: Any, *arguments: Any) -> Any:
    module = _this.code.module
    return module.globals.get(name) or ir.Function(module, ir.FunctionType(result, arguments), name)


def _vector_of(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _arithmetic(name: str, left: Number, right: Number) -> Value:
    a, b = _alike(left, right)
    if a.type == INTEGER:
        return Value(getattr(_this.code, name)(a, b, flags=["nsw"]))
    return Value(getattr(_this.code, f"f{name}")(a, b, flags=["contract"]))  # a * b + c may fuse


def _alike(*numbers: Number) -> list[Any]:
    """All in the type of the widest."""
    kinds = [x.llvm.type for x in numbers if isinstance(x, Value)]
    kind = next((kind for kind in kinds if isinstance(kind, ir.VectorType)), kinds[0])
    element, code, results = getattr(kind, "element", kind), _this.code, []
    for number in numbers:
        value = number.llvm if isinstance(number, Value) else element(number)
        if kind is not element and not isinstance(value.type, ir.VectorType):
            first = code.insert_element(kind(ir.Undefined), value, _INDEX(0))
            value = code.shuffle_vector(first, first, ir.VectorType(_INDEX, kind.count)(None))
        results.append(value)
    return results
