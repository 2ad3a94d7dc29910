"""Work in copies of this process. A copy has all that the user's program has set up, such as an
env that a notebook registered, and needs no time to start.
"""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import torch
from threadpoolctl import ThreadpoolController

from ct_core.support.terminal import waiting

POLL_SECONDS = 0.1
TRIAL_SECONDS = 5.0
OMP_PAUSE_SOFT = 1


def can_fork(trial: Callable[[], object] = lambda: None) -> bool:
    """Whether a copy gets through a gradient and through `trial` in good time.

    Only Linux forks safely. A copy has none of this process's other threads, so it would wait for
    ever on a library that has started some, as JAX does, and torch refuses it if it has a GPU's.
    """
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return False
    copy = _start(_try, trial)
    copy.join(TRIAL_SECONDS)
    copy.kill()
    copy.join()
    return copy.exitcode == 0


@contextlib.contextmanager
def forked(tasks: Sequence[Callable[[], None]], stop: threading.Event) -> Iterator[None]:
    """Run each task in a copy of this process, beside the block. An error of theirs is raised here.

    A copy's own `stop` is set once this one's is, or if the block fails or this process dies.
    """
    line, lifeline = multiprocessing.Pipe(duplex=False)
    copies: list[tuple[BaseProcess, Connection]] = []
    try:
        for task in tasks:
            errors, report = multiprocessing.Pipe(duplex=False)
            copy = _start(_work, task, stop, line, lifeline, report)
            report.close()
            copies.append((copy, errors))
        yield
        with waiting("Waiting for the other seeds"):
            for process, errors in copies:
                while not errors.poll(POLL_SECONDS):
                    if stop.is_set():
                        lifeline.close()
                _raise_any(process, errors)
    finally:
        lifeline.close()
        for process, errors in copies:
            errors.close()
            process.join()
        line.close()


def _start(target: Callable[..., None], *arguments: object) -> BaseProcess:
    # OpenMP starts its threads again when it needs them, but a copy would wait for the old ones.
    for library in ThreadpoolController().select(user_api="openmp").lib_controllers:
        if hasattr(library.dynlib, "omp_pause_resource_all"):
            library.dynlib.omp_pause_resource_all(OMP_PAUSE_SOFT)
    copy = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    copy.start()
    return copy


def _try(trial: Callable[[], object]) -> None:
    try:
        with torch.enable_grad():
            torch.ones(2**17, device="cpu", requires_grad=True).sum().backward()
        trial()
    except Exception:  # if it is no fault of the fork, the run will meet it too
        os._exit(1)


def _work(
    task: Callable[[], None],
    stop: threading.Event,
    line: Connection,
    lifeline: Connection,
    report: Connection,
) -> None:
    def stop_when_told() -> None:
        line.poll(None)  # until the other end is closed
        stop.set()

    lifeline.close()
    os.environ["TERM"] = "dumb"  # so that only the first process draws on the terminal
    threading.Thread(target=stop_when_told, daemon=True).start()
    try:
        task()
        outcome = None
    except (Exception, KeyboardInterrupt) as error:
        outcome = error
    with contextlib.suppress(BrokenPipeError):
        report.send(outcome)


def _raise_any(process: BaseProcess, errors: Connection) -> None:
    try:
        error = errors.recv()
    except EOFError:
        process.join()
        raise RuntimeError(
            f"a process that trained some of the seeds died with status {process.exitcode}, as "
            "when the memory runs out: continue with --resume and --threads 1"
        ) from None
    if error is not None:
        raise error
