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

from benchmarks.measurement import megabytes
from ct_studies.output import Rows

THIS_CHECKOUT = Path(__file__).parents[2]
LINEARIZED = "ct_ac_linearized"
MARTINGALE = "ct_ac_martingale"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
BRIEFLY = "--episodes 8 --eval-episodes 2"


class Command(NamedTuple):
    """An agent and its flags. With `is_evaluated`, what is timed is the evaluation of its runs."""

    agent: str
    flags: str
    is_evaluated: bool = False


COMMANDS = {
    "readme": Command(LINEARIZED, "--width 4096"),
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
            places = [THIS_CHECKOUT, against] if against else [THIS_CHECKOUT]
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
    """Runs commands with the code below `root`, in a folder of its own."""

    def __init__(self, root: Path, folder: Path) -> None:
        self._root = root.resolve()
        self._folder = folder
        folder.mkdir()

    def cost(self, command: Command) -> Cost:
        runs = Path(tempfile.mkdtemp(dir=self._folder))
        flags = *command.flags.split(), "--threads", "1", "--runs-dir", str(runs)
        usage = self._run(f"agents/{command.agent}.py", *flags)
        scores = [json.loads(file.read_bytes())["score"] for file in runs.glob("*/summary.json")]
        if command.is_evaluated:
            usage = self._run("scripts/evaluate.py", str(runs), "--csv", str(runs / "table.csv"))
            with (runs / "table.csv").open(encoding="utf-8", newline="") as stream:
                scores = [float(row["score"]) for row in csv.DictReader(stream)]
        return Cost(*usage, None if None in scores else statistics.median(scores))

    def _run(self, file: str, *flags: str) -> tuple[float, float]:
        """The CPU seconds and the peak memory of one process."""
        arguments = str(self._root / file), *flags
        path = os.pathsep.join([str(self._root / "agents"), str(self._root)])
        settings = ONE_THREAD | {"PYTHONPATH": path}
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
