"""The parts of a long command, on a process for each core."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ct_core.support import as_bad_input, available_cores, progress_bar, run_on_pool, stop_requests
from custom_envs import checks

Job = TypeVar("Job", bound=Callable[[], object])


def check_workers(workers: int | None) -> None:
    if workers is not None:
        with as_bad_input():
            checks.integer("--workers", workers, 1, 2**16)


def run_parts(jobs: Sequence[Job], workers: int | None) -> list[tuple[Job, str | None]]:
    """Each job, with the reason if its process died. Ctrl-C raises KeyboardInterrupt."""
    endings = {}
    with stop_requests() as stop, progress_bar(auto_refresh=True) as progress:
        bar = progress.add_task("parts", total=len(jobs), note="")
        for job, ending in run_on_pool(jobs, workers or available_cores(), stop):
            endings[id(job)] = ending
            progress.advance(bar)
    if stop.is_set():
        raise KeyboardInterrupt
    return [(job, endings[id(job)]) for job in jobs]
