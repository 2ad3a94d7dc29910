"""Share a kernel's seeds among the threads that it may use, where the work is worth it."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from ct_core.support import kernel_threads

MIN_WORK = 2**20  # weights x points for a thread: about 0.2 ms, a few times the cost of waking it


def over_seeds(kernel: Callable[..., None], work: int, *arguments: Any) -> None:
    """Call `kernel`, which releases the GIL. Its 3-D arguments have the seed first."""
    if work < 2 * MIN_WORK:
        return kernel(*arguments)
    seeds = len(arguments[0])
    if (threads := min(kernel_threads(), seeds, work // MIN_WORK)) < 2:
        return kernel(*arguments)
    parts = [slice(seeds * k // threads, seeds * (k + 1) // threads) for k in range(threads)]
    own, *others = ([x[part] if np.ndim(x) == 3 else x for x in arguments] for part in parts)
    futures = [_pool().submit(kernel, *share) for share in others]
    try:
        kernel(*own)
    finally:
        wait(futures)
    for future in futures:
        future.result()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count())


if hasattr(os, "register_at_fork"):  # a forked child has none of the pool's threads
    os.register_at_fork(after_in_child=_pool.cache_clear)
