"""The sweep's command line: plan the cells, run those that are not done, and tabulate them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Self

import tyro

from ct_core import parse_flags
from ct_core.support import as_bad_input, flag, print_table, say
from ct_studies import output
from ct_studies.parts import check_workers
from ct_studies.sweep import grid, results
from ct_studies.sweep.cell import Cell, foreseen_refusals, load_agents, make_cells
from ct_studies.sweep.running import train_cells
from ct_studies.sweep.slurm import Slurm
from ct_studies.sweep.sources import Sources

_AGENTS = tyro.constructors.PrimitiveConstructorSpec[str | tuple[str, ...]](
    nargs="*",
    metavar="AGENT...",
    instance_from_str=lambda words: words[0] if len(words) == 1 else tuple(words),
    is_instance=lambda value: isinstance(value, str | tuple),
    str_from_instance=lambda value: [value] if isinstance(value, str) else list(value),
)


@dataclass
class Sweep:
    """Train a grid of runs. Any flag that is not listed here goes to the agent, as do all after --.

    A flag with several values is an axis of the grid, as in
    `--out runs/study --width 256 1024 4096 --data-dim 1 2 --num-seeds 20`.

    Run it again to skip the finished cells and resume the others.
    """

    agent: Annotated[str | tuple[str, ...], _AGENTS] = "ct_ac_linearized"
    """built-in agents' names, or agent files; a flag that only some of them have goes to those"""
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
    allow_changes: bool = False
    """go on although an agent file was edited after it trained some of the runs"""

    @classmethod
    def from_command_line(cls, argv: Sequence[str]) -> Self:
        argv = ["--help" if word == "-h" else word for word in argv]
        end = argv.index("--") if "--" in argv else len(argv)
        own = {
            "help",
            "no_slurm",
            "no_dry_run",
            "no_allow_changes",
            *(item.name for item in fields(cls)),
        }
        groups = grid.group_words(argv[:end])
        mine = [w for name in groups if name in own for w in grid.as_words(name, groups[name])]
        sweep = parse_flags(cls, mine)
        sweep.agent_flags = {name: words for name, words in groups.items() if name not in own}
        sweep.agent_flags |= grid.group_words(argv[end + 1 :])
        return sweep

    def plan(self) -> tuple[list[str], list[Cell]]:
        """The flags that vary, and the cells."""
        check_workers(self.workers)
        if self.slurm:
            with as_bad_input():
                self._cluster.validate()
        with as_bad_input("--agent"):
            agents = load_agents([self.agent] if isinstance(self.agent, str | Path) else self.agent)
        axes, cells = ["agent"] * (len(agents) > 1), []
        shares = grid.shared_out(self.agent_flags, [agent.Args for agent in agents])
        for agent, words in zip(agents, shares, strict=True):
            own_axes, combinations = grid.cells(agent.Args, words)
            axes += [name for name in own_axes if name not in axes]
            shown = ["agent"] * (len(agents) > 1) + own_axes
            for cell in make_cells(agent, combinations, self.out, shown):
                cell.check_stored_flags(agent.Args(**cell.flags))
                cells.append(cell)
        grid.check_count(len(cells))
        return axes, cells

    def run(self) -> bool:
        """Whether every seed of every cell has finished. Raises KeyboardInterrupt if stopped."""
        axes, cells = self.plan()
        if self.dry_run:
            self._show_plan(cells, axes)
            return True
        if self.slurm:
            self._cluster.require()
        title, cluster = partial(results.title, axes=axes), self._cluster if self.slurm else None
        failures = train_cells(cells, self.out, title, self.workers, cluster, self.allow_changes)

        table = results.by_cell(cells, axes, failures)
        print_table("interquartile means over the seeds", table, digits=5)
        output.save(self.out, {"cells": table, "seeds": results.by_seed(cells, axes)}, {})
        for note in results.notes(cells, axes):
            say(note)
        for folder, reason in failures.items():
            say(f"Failed: {folder}: {reason}")
        say(f"Saved in {self.out}")
        return not failures and all(run.status == "finished" for c in cells for run in c.runs())

    def _show_plan(self, cells: list[Cell], axes: list[str]) -> None:
        Sources(self.out, cells).check(self.allow_changes)
        refusals = foreseen_refusals(cells)
        rows: list[Sequence[object]] = [(*map(flag, axes), "seeds", "status", "folder")]
        for cell in cells:
            status = "impossible" if cell.folder in refusals else cell.state()
            rows.append((*results.labels(cell, axes), cell.num_seeds, status, cell.folder))
        print_table("dry run", rows)
        for reason in dict.fromkeys(refusals.values()):
            say(f"Impossible: {reason}")

    @property
    def _cluster(self) -> Slurm:
        limits = self.partition, self.time, self.memory, self.workers
        return Slurm(self.out / "slurm", self.out.resolve().name, *limits)
