"""Numba's cache on disk, made safe for many processes, for a read-only install and for edits."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from filelock import FileLock
from numba import njit

from ct_core.nets.fused import lanes

Function = TypeVar("Function", bound=Callable[..., Any])

_LANES_DIGEST = hashlib.sha256(Path(lanes.__file__).read_bytes()).hexdigest()[:12]


def cached_kernel(function: Function) -> Function:
    """`function`, compiled on first use, and kept for later processes where that is possible."""
    # Numba watches only the function's own file, and names the cache after the function.
    function.__qualname__ += f"_{_LANES_DIGEST}"
    kernel: Any = njit(nogil=True, error_model="numpy")(function)
    try:
        kernel.enable_caching()
    except RuntimeError:  # no folder is writable
        return cast(Function, kernel)
    load_or_compile, lock = kernel.compile, Path(kernel.stats.cache_path, "kernels.lock")

    def one_process_at_a_time(signature: Any) -> Any:
        """Two that save at once can each take the other's file for their own signature."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):  # a file system without locks
                held.enter_context(FileLock(lock))
            try:
                return load_or_compile(signature)
            except OSError:  # the disk is full; the kernel is compiled by then
                return load_or_compile(signature)

    kernel.compile = one_process_at_a_time
    return cast(Function, kernel)
