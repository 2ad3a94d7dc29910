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

from ct_core.support.terminal import waiting

POLL_SECONDS = 0.1


def can_fork() -> bool:
    """Only Linux forks safely, and torch refuses gradients in a copy once it has GPU threads."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return False
    trial = multiprocessing.get_context("fork").Process(target=_try_a_gradient)
    trial.start()
    trial.join()
    return trial.exitcode == 0


@contextlib.contextmanager
def forked(tasks: Sequence[Callable[[], None]], stop: threading.Event) -> Iterator[None]:
    """Run each task in a copy of this process, beside the block. An error of theirs is raised here.

    A copy's own `stop` is set once this one's is, or if the block fails or this process dies.
    """
    context = multiprocessing.get_context("fork")
    line, lifeline = context.Pipe(duplex=False)
    copies: list[tuple[BaseProcess, Connection]] = []
    try:
        for task in tasks:
            errors, report = context.Pipe(duplex=False)
            copy = context.Process(target=_work, args=(task, stop, line, lifeline, report))
            copy.start()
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


def _try_a_gradient() -> None:
    try:
        with torch.enable_grad():
            torch.ones((), device="cpu", requires_grad=True).backward()
    except RuntimeError:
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
