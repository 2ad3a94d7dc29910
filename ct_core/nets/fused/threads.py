"""Share a kernel's work among the threads that it may use, where the work is worth it."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ct_core.support import kernel_threads

MIN_WORK = 2**20  # weights x points for a thread: about 0.2 ms, a few times the cost of waking it


def over_seeds(kernel: Callable[..., None], work: int, *arguments: Any) -> None:
    """Call `kernel`, whose first argument has the seed first."""
    in_shares(lambda seeds: kernel(*arguments, seeds=seeds), arguments[0].shape[0], work)


def in_shares(call: Callable[[range], None], count: int, work: int) -> None:
    """`call`, which releases the GIL, with each thread's share of `range(count)`."""
    threads = min(count, work // MIN_WORK)
    if threads < 2 or (threads := min(threads, kernel_threads())) < 2:
        return call(range(count))
    own, *others = (range(count * k // threads, count * (k + 1) // threads) for k in range(threads))
    futures = [_pool().submit(call, share) for share in others]
    try:
        call(own)
    finally:
        errors = [future.exception() for future in futures]  # this waits for all of them
    for error in filter(None, errors):
        raise error


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count())


if hasattr(os, "register_at_fork"):  # a forked child has none of the pool's threads
    os.register_at_fork(after_in_child=_pool.cache_clear)
