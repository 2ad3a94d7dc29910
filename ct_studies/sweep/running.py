"""Train the cells of a folder that are not done yet, on this machine or on Slurm."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from ct_core import BadInputError
from ct_core.support import (
    available_cores,
    printable,
    progress_bar,
    run_on_pool,
    say,
    stop_requests,
    writing,
)
from ct_studies import output
from ct_studies.sweep.cell import Cell
from ct_studies.sweep.slurm import Slurm
from ct_studies.sweep.sources import Sources


def train_cells(
    cells: Sequence[Cell],
    out: Path,
    title: Callable[[Cell], str],
    workers: int | None = None,
    cluster: Slurm | None = None,
    allow_changes: bool = False,
) -> dict[Path, str]:
    """Returns why each cell that failed did. Raises KeyboardInterrupt if it is stopped."""
    output.make_folder("--out", out)
    with writing(out):
        try:
            lock = FileLock(out / ".lock", timeout=0).acquire()
        except Timeout:
            raise BadInputError(f"--out {out}: another sweep is using it") from None
    # In `out`, where the nodes of a cluster can see it.
    with (
        lock,
        tempfile.TemporaryDirectory(
            prefix=".oracles", dir=out, ignore_cleanup_errors=True
        ) as oracles,
    ):
        sources = Sources(out, cells)
        sources.check(allow_changes)
        sources.save()
        due = [replace(c, oracles=Path(oracles).resolve()) for c in cells if c.state() != "done"]
        say(f"{len(cells)} cells, of which {len(cells) - len(due)} are done.")
        return _train(due, len(cells), title, workers, cluster)


def _train(
    due: Sequence[Cell],
    total: int,
    title: Callable[[Cell], str],
    workers: int | None,
    cluster: Slurm | None,
) -> dict[Path, str]:
    failures = {}
    for cell in due:
        cell.prepare()
    with stop_requests() as stop, progress_bar(auto_refresh=True) as progress:
        bar = progress.add_task("cells", total=total, completed=total - len(due), note="")
        if cluster is not None:
            ended = cluster.run(due, stop, lambda text: progress.update(bar, note=text))
        else:
            threads = max((cell.flags["threads"] or 1 for cell in due), default=1)
            ended = run_on_pool(due, workers or max(1, available_cores() // threads), stop)
        for cell, ending in ended:
            if cell.state() != "done":
                failures[cell.folder] = cell.error() or ending or "it was interrupted"
            outcome = f"failed: {failures[cell.folder]}" if cell.folder in failures else "done"
            progress.console.out(printable(f"{title(cell)} {outcome}"), highlight=False)
            progress.advance(bar)
    if stop.is_set():
        say("Interrupted. The same command continues the sweep.")
        raise KeyboardInterrupt
    return failures
