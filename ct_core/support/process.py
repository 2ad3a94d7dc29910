"""The settings of the whole process that a run changes, and puts back."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from threadpoolctl import threadpool_limits

from ct_core.support.errors import BadInputError

SPARE_FILES = 24  # for all that a run opens besides its seeds' locks

_threads = ContextVar[int | None]("threads", default=None)


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turn SIGINT and SIGTERM into an event, so that a run can stop between two updates.

    A second signal stops it at once, unless it comes within a second: `timeout` and some
    schedulers signal both the process and its group.
    """
    requested, first = threading.Event(), 0.0

    def handle(*_: object) -> None:
        nonlocal first
        if not requested.is_set():
            first = time.monotonic()
            requested.set()
        elif time.monotonic() > first + 1:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                undo.callback(signal.signal, number, signal.signal(number, handle))
        yield requested


@contextlib.contextmanager
def thread_limit(limit: int | None) -> Iterator[None]:
    """Give torch, the kernels and NumPy `limit` threads (None: torch's), at most one per core."""
    before = torch.get_num_threads()
    token = _threads.set(threads := min(limit or before, available_cores()))
    try:
        torch.set_num_threads(threads)
        with threadpool_limits(threads, "blas") if limit else contextlib.nullcontext():
            yield
    finally:
        torch.set_num_threads(before)
        _threads.reset(token)


def kernel_threads() -> int:
    """The threads of the present `thread_limit`, which torch may since have given up."""
    return _threads.get() or torch.get_num_threads()


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allow_open_files(seeds: int) -> None:
    """Make room for each seed's lock, where the soft limit is low (256 on macOS)."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= hard < seeds + SPARE_FILES:
            raise BadInputError(
                f"--num-seeds {seeds} keeps a file open for each seed, and the limit of {hard} "
                f"(ulimit -n) leaves room for {max(0, hard - SPARE_FILES)}: train the seeds in "
                "several commands, with --seed"
            )
        if 0 <= soft < seeds + 256:
            wanted = seeds + 256 if hard < 0 else min(seeds + 256, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
