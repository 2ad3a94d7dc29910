"""Cells as Slurm job arrays, submitted through submitit and watched through squeue.

submitit's own job states come from sacct, and are UNKNOWN for ever on a cluster without accounting.
"""

import getpass
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from ct_core import BadInputError
from ct_core.support import say
from ct_studies.output import require_extra
from ct_studies.sweep.cell import Cell
from custom_envs import checks

ENDED = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL"}
ENDED |= {"DEADLINE", "OUT_OF_MEMORY", "REVOKED", "SPECIAL_EXIT"}
LONGEST_PAUSE = 30.0  # seconds between two calls of squeue
PATIENCE = 600.0  # seconds for which squeue may fail
FILE_SYSTEM_LAG = 60.0  # seconds until a node's files show on a shared file system
DEFAULT_ARRAY_SIZE = 1001  # Slurm's MaxArraySize
# sbatch lets these beat the batch script, and so the sweep's own flags.
OVERRIDES = ("JOB_NAME", "ARRAY_INX", "OUTPUT", "ERROR", "TIMELIMIT", "MEM_PER_NODE", "WAIT")


@dataclass(frozen=True)
class Slurm:
    folder: Path  # for the batch scripts and Slurm's own logs
    name: str
    partition: str | None
    minutes: int
    memory: str
    parallel: int | None

    def validate(self) -> None:
        checks.integer("--time", self.minutes, 1, 10**6)
        if not re.fullmatch(r"\d{1,9}[KMGT]?", self.memory):
            raise ValueError(f"--memory must be like 4G or 500M, got {self.memory!r}")
        if self.partition is not None and not re.fullmatch(r"[\w.,-]+", self.partition):
            raise ValueError(f"--partition {self.partition!r} is not a partition's name")
        if re.search(r"[%\\'\"\x00-\x1f\udc80-\udcff]", str(self.folder.resolve())):
            raise ValueError(
                "--out: Slurm misreads a path with %, \\, a quote, a line break or a byte that is "
                "not UTF-8"
            )

    def require(self) -> None:
        require_extra("--slurm", "submitit", extra="slurm")
        if missing := [tool for tool in ("sbatch", "squeue", "srun") if not shutil.which(tool)]:
            raise BadInputError(f"--slurm: {missing[0]} is not on the PATH")

    def run(
        self, cells: Sequence[Cell], stop: threading.Event, note: Callable[[str], None]
    ) -> Iterator[tuple[Cell, str | None]]:
        """Yields each cell as its job ends, with how it did. A job that is still alive is kept."""
        queue = self._queue(patience=0, stop=stop)
        stored = {_stored_job(cell): cell for cell in cells}
        jobs = {
            job: cell for job, cell in stored.items() if job in queue and queue[job][0] not in ENDED
        }
        if jobs:
            say(f"Waiting for {len(jobs)} jobs that an earlier command submitted.")
        jobs |= self._submit([cell for cell in cells if cell not in jobs.values()])

        began = time.monotonic()
        ended_at: dict[str, float] = {}
        while jobs and not stop.wait(min(0.5 + (time.monotonic() - began) / 20, LONGEST_PAUSE)):
            queue = self._queue(PATIENCE, stop)
            for job, cell in list(jobs.items()):
                state = queue[job][0] if job in queue else "gone from the queue, as after scancel"
                if (job in queue and state not in ENDED) or stop.is_set():
                    continue
                lag = time.monotonic() - ended_at.setdefault(job, time.monotonic())
                unexplained = cell.state() != "done" and cell.error() is None
                if not (unexplained and state == "COMPLETED" and lag < FILE_SYSTEM_LAG):
                    yield jobs.pop(job), f"its Slurm job {job} is {state}; see {self.folder}"
            note(", ".join(sorted({" ".join(queue[job]).strip() for job in jobs if job in queue})))
        if jobs:
            arrays = " ".join(sorted({job.partition("_")[0] for job in jobs}))
            say(f"The Slurm jobs go on. To stop them too: scancel {arrays}")

    @property
    def _job_name(self) -> str:
        return "sweep-" + re.sub(r"[^\w-]+", "-", self.name, flags=re.ASCII)[:40]

    def _submit(self, cells: Sequence[Cell]) -> dict[str, Cell]:
        jobs: dict[str, Cell] = {}
        size, previous = _largest_array(), None
        for first in range(0, len(cells), size):
            # Slurm limits each array on its own, so under --workers they take turns.
            array = self._submit_array(
                cells[first : first + size], previous if self.parallel else None
            )
            previous = next(iter(array)).partition("_")[0]
            say(f"Submitted {len(array)} cells as Slurm job {previous}.")
            jobs |= array
        return jobs

    def _submit_array(self, cells: Sequence[Cell], after: str | None) -> dict[str, Cell]:
        import submitit

        # scancel and a time limit signal the batch shell alone, so Python takes its place.
        executor = submitit.SlurmExecutor(self.folder, python=f"exec {shlex.quote(sys.executable)}")
        executor.update_parameters(
            job_name=self._job_name,
            partition=self.partition,
            time=self.minutes,
            mem=self.memory,
            cpus_per_task=max(cell.flags["threads"] or 1 for cell in cells),
            gpus_per_node=1 if any(cell.flags.get("cuda") for cell in cells) else None,
            array_parallelism=self.parallel or len(cells),
            dependency=after and f"afterany:{after}",
            stderr_to_stdout=True,
            # Under srun, submitit's warning signal would end a run without a checkpoint.
            use_srun=False,
        )
        try:
            with mock.patch.dict(os.environ):
                for name in (*OVERRIDES, *["PARTITION"] * (self.partition is not None)):
                    os.environ.pop(f"SBATCH_{name}", None)
                submitted = executor.map_array(_run_in_job, cells)
        except submitit.core.utils.FailedJobError as error:
            raise BadInputError(f"--slurm: {error}") from error
        for job, cell in zip(submitted, cells, strict=True):
            (cell.folder / "slurm_job.txt").write_text(job.job_id)
        return {job.job_id: cell for job, cell in zip(submitted, cells, strict=True)}

    def _queue(self, patience: float, stop: threading.Event) -> dict[str, tuple[str, str]]:
        """The state of each of the user's sweep jobs, and what a pending one waits for."""
        command = [
            "squeue",
            "--noheader",
            "--array",
            "--all",
            "--states=all",
            "--format=%i|%T|%r|%j",
        ]
        # Each SQUEUE_ variable is a filter, behind which a live job would look gone.
        unfiltered = {key: x for key, x in os.environ.items() if not key.startswith("SQUEUE_")}
        deadline = time.monotonic() + patience
        while True:
            result = subprocess.run(
                [*command, f"--user={getpass.getuser()}"],
                capture_output=True,
                text=True,
                errors="replace",
                env=unfiltered,
            )
            if not result.returncode:
                break
            if time.monotonic() >= deadline:
                raise BadInputError(f"--slurm: {result.stderr.strip() or 'squeue failed'}")
            if stop.wait(LONGEST_PAUSE):
                return {}
        rows = (line.split("|", 3) for line in result.stdout.splitlines())
        return {
            row[0]: (row[1], f"({row[2]})" if row[1] == "PENDING" else "")
            for row in rows
            if len(row) == 4 and row[3].startswith("sweep-")
        }


def _largest_array() -> int:
    """The most tasks that this cluster takes in one array."""
    settings = ""
    if shutil.which("scontrol"):
        result = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True)
        settings = result.stdout
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", settings)
    return max(1, min(map(int, limits), default=DEFAULT_ARRAY_SIZE))


def _stored_job(cell: Cell) -> str:
    file = cell.folder / "slurm_job.txt"
    return file.read_text().strip() if file.exists() else ""


def _run_in_job(cell: Cell) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, and so scancel
    cell()
