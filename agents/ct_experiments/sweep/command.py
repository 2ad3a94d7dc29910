"""The sweep's command line: plan the cells, run those that are not done, and tabulate them all."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Self

import tyro
from filelock import FileLock, Timeout

from ct_core import BadInputError, parse_flags
from ct_core.support import as_bad_input, flag, printable, progress_bar, say, stop_requests
from ct_experiments import output
from ct_experiments.sweep import grid, results
from ct_experiments.sweep.cell import Cell, foreseen_refusals, load_agent, make_cells
from ct_experiments.sweep.pool import available_cores, run_on_pool
from ct_experiments.sweep.slurm import Slurm
from custom_envs import checks


@dataclass
class Sweep:
    """Train a grid of runs. Any flag that is not listed here goes to the agent, as do all after --.

    A flag with several values is an axis of the grid, as in
    `--out runs/study --width 256 1024 4096 --data-dim 1 2 --num-seeds 20`.

    Run it again to skip the finished cells and resume the others.
    """

    agent: str = "ct_ac_linearized"
    """a built-in agent's name, or the path of an agent file"""
    out: Path = Path("runs/sweep")
    """the folder for the runs, cells.csv and seeds.csv"""
    workers: int | None = None
    """the most cells at a time; None means one per core, or no limit on Slurm"""
    dry_run: bool = False
    """list the cells and how far each has got; train and write nothing"""
    slurm: bool = False
    """submit the cells as Slurm job arrays, and wait for them"""
    partition: str | None = None
    """the Slurm partition"""
    time: int = 60
    """the Slurm time limit of a cell, in minutes"""
    memory: str = "4G"
    """the Slurm memory limit of a cell"""
    agent_flags: tyro.conf.Suppress[dict[str, list[str]]] = field(default_factory=dict)
    """each flag's values as they are typed, by its field's name"""

    @classmethod
    def from_command_line(cls, argv: Sequence[str]) -> Self:
        argv = ["--help" if word == "-h" else word for word in argv]
        end = argv.index("--") if "--" in argv else len(argv)
        own = {"help", "no_slurm", "no_dry_run", *(item.name for item in fields(cls))}
        groups = grid.group_words(argv[:end])
        mine = [w for name in groups if name in own for w in grid.as_words(name, groups[name])]
        sweep = parse_flags(cls, mine)
        sweep.agent_flags = {name: words for name, words in groups.items() if name not in own}
        sweep.agent_flags |= grid.group_words(argv[end + 1 :])
        return sweep

    def plan(self) -> tuple[list[str], list[Cell]]:
        """The flags that vary, and the cells."""
        with as_bad_input():
            if self.workers is not None:
                checks.integer("--workers", self.workers, 1, 2**16)
            if self.slurm:
                self._cluster.validate()
        with as_bad_input("--agent"):
            agent = load_agent(self.agent)
        axes, combinations = grid.cells(agent.Args, self.agent_flags)
        cells = make_cells(agent, combinations, self.out, axes)
        for cell in cells:
            cell.check_stored_flags(agent.Args(**cell.flags))
        return axes, cells

    def run(self) -> bool:
        """Whether every seed of every cell has finished. Raises KeyboardInterrupt if stopped."""
        axes, cells = self.plan()
        if self.dry_run:
            self._show_plan(cells, axes)
            return True
        if self.slurm:
            self._cluster.require()
        output.make_folder("--out", self.out)
        with output.writing(self.out):
            try:
                lock = FileLock(self.out / ".lock", timeout=0).acquire()
            except Timeout:
                raise BadInputError(f"--out {self.out}: another sweep is using it") from None
        # In --out, where the nodes of a cluster can see it.
        with (
            lock,
            tempfile.TemporaryDirectory(
                ".oracles", dir=self.out, ignore_cleanup_errors=True
            ) as oracles,
        ):
            failures = self._train(
                [replace(cell, oracles=Path(oracles).resolve()) for cell in cells], axes
            )

        table = results.by_cell(cells, axes, failures)
        output.print_table("interquartile means over the seeds", table, digits=5)
        output.save(self.out, {"cells": table, "seeds": results.by_seed(cells, axes)}, {})
        for note in results.notes(cells, axes):
            say(note)
        for folder, reason in failures.items():
            say(f"Failed: {folder}: {reason}")
        say(f"Saved in {self.out}")
        return not failures and all(run.status == "finished" for c in cells for run in c.runs())

    def _show_plan(self, cells: list[Cell], axes: list[str]) -> None:
        refusals = foreseen_refusals(load_agent(self.agent), cells)
        rows: list[Sequence[object]] = [(*map(flag, axes), "seeds", "status", "folder")]
        for cell in cells:
            status = "impossible" if cell.folder in refusals else cell.state()
            rows.append((*results.labels(cell, axes), cell.num_seeds, status, cell.folder))
        output.print_table("dry run", rows)
        for reason in dict.fromkeys(refusals.values()):
            say(f"Impossible: {reason}")

    @property
    def _cluster(self) -> Slurm:
        limits = self.partition, self.time, self.memory, self.workers
        return Slurm(self.out / "slurm", self.out.resolve().name, *limits)

    def _train(self, cells: list[Cell], axes: list[str]) -> dict[Path, str]:
        """Returns why each cell that failed did."""
        due, failures = [cell for cell in cells if cell.state() != "done"], {}
        for cell in due:
            cell.prepare()
        say(f"{len(cells)} cells, of which {len(cells) - len(due)} are done.")
        with stop_requests() as stop, progress_bar(auto_refresh=True) as progress:
            bar = progress.add_task(
                "cells", total=len(cells), completed=len(cells) - len(due), note=""
            )
            if self.slurm:
                ended = self._cluster.run(due, stop, lambda text: progress.update(bar, note=text))
            else:
                threads = max(cell.flags["threads"] or 1 for cell in cells)
                ended = run_on_pool(due, self.workers or max(1, available_cores() // threads), stop)
            for cell, ending in ended:
                if cell.state() != "done":
                    failures[cell.folder] = cell.error() or ending or "it was interrupted"
                outcome = f"failed: {failures[cell.folder]}" if cell.folder in failures else "done"
                line = printable(f"{results.title(cell, axes)} {outcome}")
                progress.console.out(line, highlight=False)
                progress.advance(bar)
        if stop.is_set():
            say("Interrupted. The same command continues the sweep.")
            raise KeyboardInterrupt
        return failures
