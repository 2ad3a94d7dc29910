"""Share a kernel's seeds among the threads that it may use, where the work is worth it."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ct_core.support import kernel_threads

MIN_WORK = 2**20  # weights x points for a thread: about 0.2 ms, a few times the cost of waking it


def over_seeds(kernel: Callable[..., None], work: int, *arguments: Any) -> None:
    """Call `kernel`, which releases the GIL. Its first argument has the seed first."""
    seeds = arguments[0].shape[0]
    threads = min(seeds, work // MIN_WORK)
    if threads < 2 or (threads := min(threads, kernel_threads())) < 2:
        return kernel(*arguments)
    own, *others = (range(seeds * k // threads, seeds * (k + 1) // threads) for k in range(threads))
    futures = [_pool().submit(kernel, *arguments, seeds=share) for share in others]
    try:
        kernel(*arguments, seeds=own)
    finally:
        errors = [future.exception() for future in futures]  # this waits for all of them
    for error in filter(None, errors):
        raise error


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count())


if hasattr(os, "register_at_fork"):  # a forked child has none of the pool's threads
    os.register_at_fork(after_in_child=_pool.cache_clear)
