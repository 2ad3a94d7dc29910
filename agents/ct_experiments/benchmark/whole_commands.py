"""Whole commands, from the start of the process to its exit, here and in another checkout."""

import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ct_ac_linearized
from ct_experiments.benchmark.measurement import megabytes
from ct_experiments.output import Rows

LINEARIZED, MARTINGALE = "ct_ac_linearized", "ct_ac_martingale"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# What scripts/evaluate.py does. An installed wheel has no such file.
EVALUATE = "import ct_core, ct_experiments.evaluate as e; ct_core.parse_flags(e.Evaluate).run()"
BRIEFLY = "--episodes 8 --eval-episodes 2"


class Command(NamedTuple):
    """An agent and its flags. With `is_evaluated`, what is timed is the evaluation of its runs."""

    agent: str
    flags: str
    is_first_run: bool = False  # no earlier run has filled a cache
    is_evaluated: bool = False


COMMANDS = {
    "readme": Command(LINEARIZED, "--width 4096", is_first_run=True),
    "200-seeds": Command(LINEARIZED, "--num-seeds 200 --episodes 100"),
    "evaluate": Command(LINEARIZED, f"--width 4096 --num-seeds 20 {BRIEFLY}", is_evaluated=True),
    "martingale-d=8": Command(MARTINGALE, "--data-dim 8"),
    "martingale-pendulum": Command(MARTINGALE, "--env-id StochasticPendulum-v0"),
    "d=32": Command(LINEARIZED, "--data-dim 32"),
    "d=320": Command(LINEARIZED, "--data-dim 320"),
}


class Cost(NamedTuple):
    cpu_seconds: float
    megabytes: float
    score: float | None  # the median over the seeds


def commands(names: Sequence[str], repeats: int, against: Path | None) -> Rows:
    yield (
        *("command", "CPU s", "peak MB", "score"),
        *(("other: CPU s", "peak MB", "score", "speed-up", "memory ratio") if against else ()),
    )
    for name in names or COMMANDS:
        with tempfile.TemporaryDirectory() as folder:
            places = [None, against] if against else [None]
            checkouts = [_Checkout(root, Path(folder, str(k))) for k, root in enumerate(places)]
            rounds = [[one.cost(COMMANDS[name]) for one in checkouts] for _ in range(repeats)]
        here, *others = (
            min(costs, key=lambda c: c.cpu_seconds) for costs in zip(*rounds, strict=True)
        )
        row = [name, *_cells(here)]
        for other in others:
            row += *_cells(other), other.cpu_seconds / here.cpu_seconds
            row.append(here.megabytes / other.megabytes)
        yield row


def _cells(cost: Cost) -> list[object]:
    score = None if cost.score is None else f"{cost.score:.4f}"
    return [cost.cpu_seconds, round(cost.megabytes), score]


class _Checkout:
    """Runs commands with the code below `root`, or else with this code, in a folder of its own."""

    def __init__(self, root: Path | None, folder: Path) -> None:
        self._sources = (
            root.resolve() / "agents" if root else Path(ct_ac_linearized.__file__).parent
        )
        self._folder, self._runs, self._is_other = folder, 0, root is not None
        folder.mkdir()

    def cost(self, command: Command) -> Cost:
        agent = [
            str(self._sources / f"{command.agent}.py"),
            *command.flags.split(),
            "--threads",
            "1",
        ]
        self._runs += 1
        cache = f"cache-{self._runs * command.is_first_run}"
        if (
            self._is_other
            and self._runs == 1
            and not (command.is_first_run or command.is_evaluated)
        ):
            self._run(cache, *agent, *BRIEFLY.split(), "--num-seeds", "1")  # it may have a cache
        runs = self._folder / f"runs-{self._runs}"
        usage = self._run(cache, *agent, "--runs-dir", str(runs))
        scores = [json.loads(file.read_bytes())["score"] for file in runs.glob("*/summary.json")]
        if command.is_evaluated:
            usage = self._run(cache, "-c", EVALUATE, str(runs), "--csv", str(runs / "table.csv"))
            with (runs / "table.csv").open(encoding="utf-8-sig", newline="") as stream:
                scores = [float(row["score"]) for row in csv.DictReader(stream)]
        return Cost(*usage, None if None in scores else statistics.median(scores))

    def _run(self, cache: str, *arguments: str) -> tuple[float, float]:
        """The CPU seconds and the peak memory of one process."""
        path = os.pathsep.join(map(str, (self._sources, self._sources.parent)))
        settings = ONE_THREAD | {"PYTHONPATH": path, "NUMBA_CACHE_DIR": str(self._folder / cache)}
        with (log := self._folder / "log.txt").open("wb") as stream:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self._folder,
                env=os.environ | settings,
                stdout=stream,
                stderr=stream,
            )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise RuntimeError(f"{' '.join(arguments)} failed: {log.read_text()[-1000:]}")
        return usage.ru_utime + usage.ru_stime, megabytes(usage.ru_maxrss)
