"""Whether a function in an agent's file is one that a kernel computes."""

import dis
import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any


def is_the_same_program(function: Callable[..., Any], known: Callable[..., Any]) -> bool:
    """Instruction for instruction, and with the same meaning of each global name."""
    if not inspect.isfunction(function) or function.__defaults__ != known.__defaults__:
        return False
    code, own, theirs = known.__code__, function.__globals__, known.__globals__
    return _is_the_same_code(function.__code__, code) and all(
        own.get(name) is theirs.get(name) for name in _global_names(code)
    )


@functools.cache
def _is_the_same_code(one: CodeType, other: CodeType) -> bool:
    first, second = (
        [code.co_argcount, code.co_varnames]
        + [(step.opname, step.argval) for step in dis.get_instructions(code)]
        for code in (one, other)
    )
    return first == second


@functools.cache
def _global_names(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
