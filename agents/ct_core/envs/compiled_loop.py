"""Let a kernel stand in for an agent's interaction loop, but never for one that was edited."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ct_core.envs.env_batch import EnvBatch, dithered_loop, interaction_loop
from ct_core.envs.programs import is_the_same_program

Loop = TypeVar("Loop", bound=Callable[..., Any])

_KERNELS: dict[str, Callable[..., Any]] = {"play": interaction_loop, "play_dithered": dithered_loop}


def compiled_while_unedited(loop: Loop) -> Loop:
    """Decorates the loop of Algorithm 1 or of the martingale agent, so that it may be one kernel.

    That happens only if its code is, instruction for instruction, the loop that the kernel
    computes. After any edit other than to comments, the function runs as it is written.
    """

    @functools.wraps(loop)
    def play(envs: EnvBatch, *arguments: Any, **keywords: Any) -> Any:
        for method, known in _KERNELS.items() if type(envs) is EnvBatch else ():
            if is_the_same_program(loop, known):
                return getattr(envs, method)(*arguments, **keywords)
        return loop(envs, *arguments, **keywords)

    return cast(Loop, play)
