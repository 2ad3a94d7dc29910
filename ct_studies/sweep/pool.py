"""Jobs on this machine, in processes that outlive neither a crash of another nor their parent."""

import contextlib
import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import TypeVar

from ct_core.support import available_cores

Job = TypeVar("Job", bound=Callable[[], object])
__all__ = ["available_cores", "run_on_pool"]


def run_on_pool(
    jobs: Sequence[Job], workers: int, stop: threading.Event
) -> Iterator[tuple[Job, str | None]]:
    """Yields each job as it ends, with the reason if its process died. `stop` interrupts them.

    Each worker is an executor of its own, because one dead process breaks a whole executor.
    """
    # Workers stop when this line goes dead: by the `finally` below, or with this process. A signal
    # from outside would not do, as on Windows it ends a process before its checkpoint.
    line, lifeline = multiprocessing.Pipe(duplex=False)
    waiting, idle = list(reversed(jobs)), [_worker(line) for _ in range(min(workers, len(jobs)))]
    running: dict[Future[object], tuple[Job, ProcessPoolExecutor]] = {}
    try:
        while (waiting or running) and not stop.is_set():
            while waiting and idle:
                job, worker = waiting.pop(), idle.pop()
                running[worker.submit(job)] = job, worker
            for future in wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done:
                job, worker = running.pop(future)
                died = isinstance(future.exception(), BrokenProcessPool)
                idle.append(_worker(line) if died else worker)
                if died and not stop.is_set():
                    yield job, "its process died, as when the memory runs out"
                elif not stop.is_set():
                    future.result()
                    yield job, None
    finally:
        for worker in idle:
            worker.shutdown()
        lifeline.close()
        for _, worker in running.values():
            worker.shutdown()
        line.close()


def _worker(line: Connection) -> ProcessPoolExecutor:
    # Not fork, which can kill a child once torch's or the kernels' threads have started.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _obey_the_parent, (line,))


def _obey_the_parent(line: Connection) -> None:
    def stop_when_told() -> None:
        with contextlib.suppress(EOFError, OSError):
            line.recv()
        signal.raise_signal(signal.SIGTERM)  # a run takes this as a request for a checkpoint
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        while not threading.Event().wait(10):  # nobody is left to end the process after its run
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets the same Ctrl-C
    threading.Thread(target=stop_when_told, daemon=True).start()
