"""Jobs in other processes, which outlive neither their parent nor its request to stop.

A worker is a fresh process, unless it needs what the user's program has set up, such as an env that
a notebook registered. Then it is a forked copy, which is safe only once `can_fork` has tried one.
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar, cast

import cloudpickle
import torch
from threadpoolctl import ThreadpoolController

from ct_core.support.terminal import waiting

POLL_SECONDS = 0.1
TRIAL_SECONDS = 5.0
OMP_PAUSE_SOFT = 1

Job = TypeVar("Job", bound=Callable[[], object])
Outcome = TypeVar("Outcome")


class DeathError(RuntimeError):
    """A worker has ended without a word."""


def run_on_pool(
    jobs: Sequence[Job], workers: int, stop: threading.Event
) -> Iterator[tuple[Job, str | None]]:
    """Yields each job as it ends, with the reason if its process died. `stop` interrupts them."""
    due = list(reversed(jobs))
    with contextlib.closing(_Workers[Job]()) as pool:
        while (due or pool.running) and not stop.is_set():
            while due and len(pool.running) < workers:
                pool.start_fresh(due.pop())
            for job, error in pool.ended():
                if stop.is_set():
                    return
                if error is not None and not isinstance(error, DeathError):
                    raise error
                yield job, None if error is None else f"its process {error}"


@contextlib.contextmanager
def forked(tasks: Sequence[Job], stop: threading.Event) -> Iterator[None]:
    """Run each task in a copy of this process, beside the block. An error of theirs is raised here.

    A copy's own `stop` is set once this one's is, or if the block fails or this process dies.
    """
    with contextlib.closing(_Workers[Job]()) as pool:
        for task in tasks:
            pool.start_copy(task, stop)
        yield
        with waiting("Waiting for the other seeds"):
            while pool.running:
                if stop.is_set():
                    pool.lifeline.close()
                for _, error in pool.ended():
                    if isinstance(error, DeathError):
                        raise RuntimeError(
                            f"a process that trained some of the seeds {error}: continue with "
                            "--resume and --threads 1"
                        )
                    if error is not None:
                        raise error


class Errand(Generic[Outcome]):
    """A function that a forked copy computes, while this process goes on."""

    def __init__(self, function: Callable[[], Outcome]) -> None:
        self._function = function
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = _start("fork", self._work, theirs)

    def is_done(self) -> bool:
        return self._connection.poll()

    def outcome(self, stop: threading.Event) -> Outcome:
        """If the copy has failed, this process computes it. `stop` raises `InterruptedError`."""
        while not self._connection.poll(POLL_SECONDS):
            if stop.is_set():
                raise InterruptedError
        try:
            return cast(Outcome, pickle.loads(self._connection.recv_bytes()))
        except (EOFError, ConnectionError):
            return self._function()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _work(self, connection: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._connection.close()
        _when_dead(connection, partial(os._exit, 1))
        with contextlib.suppress(Exception), ThreadpoolController().limit(limits=1):
            connection.send_bytes(cloudpickle.dumps(self._function()))


def can_fork(trial: Callable[[], object] = lambda: None) -> bool:
    """Whether a copy gets through a gradient and through `trial` in good time.

    Only Linux forks safely. A copy has none of this process's other threads, so it would wait for
    ever on a library that has started some, as JAX does, and torch refuses it if it has a GPU's.
    """
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return False
    copy = _start("fork", _try, trial)
    copy.join(TRIAL_SECONDS)
    copy.kill()
    copy.join()
    return copy.exitcode == 0


class _Workers(Generic[Job]):
    """They stop once `lifeline` is closed, as it is when this process dies.

    A signal from outside would not do, as on Windows it ends a process before its checkpoint.
    """

    def __init__(self) -> None:
        self._line, self.lifeline = multiprocessing.Pipe(duplex=False)
        self._processes: dict[Connection, BaseProcess] = {}
        self.running: dict[Connection, Job] = {}

    def start_fresh(self, job: Job) -> None:
        idle = self._processes.keys() - self.running.keys()
        connection = idle.pop() if idle else self._new("spawn", _serve)
        self.running[connection] = job
        with contextlib.suppress(ConnectionError):  # `ended` reports its death
            connection.send(job)

    def start_copy(self, job: Job, stop: threading.Event) -> None:
        def work(connection: Connection, line: Connection) -> None:
            for inherited in (self.lifeline, *self._processes):
                inherited.close()
            os.environ["TERM"] = "dumb"  # so that only the first process draws on the terminal
            _when_dead(line, stop.set)
            _report(job, connection)

        self.running[self._new("fork", work)] = job

    def ended(self) -> Iterator[tuple[Job, BaseException | None]]:
        """The jobs that end within a moment, each with its error."""
        ready: list[Any] = wait(self.running, POLL_SECONDS)
        for connection in ready:
            try:
                error = connection.recv()
            except (EOFError, ConnectionError):
                status = self._dismiss(connection)
                error = DeathError(f"died with status {status}, as when the memory runs out")
            yield self.running.pop(connection), error

    def close(self) -> None:
        for connection in self._processes.keys() - self.running.keys():
            self._dismiss(connection)
        self.lifeline.close()
        for connection in self.running:
            self._dismiss(connection)
        self._line.close()

    def _new(self, method: str, target: Callable[[Connection, Connection], None]) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            self._processes[ours] = _start(method, target, theirs, self._line)
        return ours

    def _dismiss(self, connection: Connection) -> int | None:
        """Wait for that worker's exit status."""
        connection.close()
        process = self._processes.pop(connection)
        process.join()
        return process.exitcode


def _start(method: str, target: Callable[..., None], *arguments: object) -> BaseProcess:
    # OpenMP starts its threads again when it needs them, but a copy would wait for the old ones.
    for library in ThreadpoolController().select(user_api="openmp").lib_controllers:
        if method == "fork" and hasattr(library.dynlib, "omp_pause_resource_all"):
            library.dynlib.omp_pause_resource_all(OMP_PAUSE_SOFT)
    context: Any = multiprocessing.get_context(method)
    process: BaseProcess = context.Process(target=target, args=arguments)
    process.start()
    return process


def _try(trial: Callable[[], object]) -> None:
    try:
        with torch.enable_grad():
            torch.ones(2**17, device="cpu", requires_grad=True).sum().backward()
        trial()
    except Exception:  # if it is no fault of the fork, the run will meet it too
        os._exit(1)


def _serve(connection: Connection, line: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets the same Ctrl-C
    _when_dead(line, partial(signal.raise_signal, signal.SIGTERM))  # a run then checkpoints
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _report(connection.recv(), connection)


def _when_dead(line: Connection, act: Callable[[], None]) -> None:
    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            line.recv()
        act()

    threading.Thread(target=watch, daemon=True).start()


def _report(job: Callable[[], object], connection: Connection) -> None:
    try:
        job()
        outcome = None
    except (Exception, KeyboardInterrupt) as error:
        outcome = error
    with contextlib.suppress(ConnectionError):
        connection.send(outcome)
