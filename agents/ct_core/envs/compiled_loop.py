"""Let a kernel stand in for an agent's interaction loop, but never for one that was edited."""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ct_core.envs.env_batch import EnvBatch, interaction_loop
from ct_core.nets import Network

Loop = TypeVar("Loop", bound=Callable[..., Tensor])


def compiled_while_unedited(loop: Loop) -> Loop:
    """Decorates the loop of Algorithm 1, so that `EnvBatch.play` may run it as one kernel.

    That happens only if its code is, instruction for instruction, the loop that the kernel
    computes. After any edit other than to comments, the function runs as it is written.
    """
    if not inspect.isfunction(loop) or _program(loop) != _program(interaction_loop):
        return loop

    @functools.wraps(loop)
    def play(envs: EnvBatch, actor: Network) -> Tensor:
        is_plain = type(envs) is EnvBatch and loop.__globals__.get("torch") is torch
        return envs.play(actor) if is_plain else loop(envs, actor)

    return cast(Loop, play)


def _program(function: Any) -> list[object]:
    code = function.__code__
    steps = [(step.opname, step.argval) for step in dis.get_instructions(code)]
    return [code.co_argcount, code.co_varnames, function.__defaults__, *steps]
