"""Run folders as data: find them, and read their flags, summaries and metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import tyro

from ct_core import BadInputError, CommonArgs, Summary
from ct_core.config import Config, env_keywords, stored_args
from ct_core.report import say
from ct_core.run_folder import RunFolder
from ct_core.seed_log import FIRST_COLUMNS, read_summary
from custom_envs.checks import Array

Folders = Annotated[tyro.conf.Positional[list[Path]], tyro.conf.arg(metavar="FOLDER...")]

_RUN_FILES = ("config.json", "metrics.csv", "checkpoint.pt", "summary.json")


@dataclass(frozen=True, eq=False)
class StoredRun:
    """One seed's folder. It has no summary while it trains, or if it was killed."""

    folder: RunFolder
    args: CommonArgs
    config: Config
    summary: Summary | None

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = RunFolder(path)
        args = stored_args(CommonArgs, folder)
        config = folder.read_json(folder.config)
        config["env_keywords"] = env_keywords(config)
        return cls(folder, args, config, read_summary(folder))

    @property
    def status(self) -> str:
        return self.summary["status"] if self.summary else "interrupted"

    @cached_property
    def metrics(self) -> dict[str, Array]:
        """The columns of metrics.csv."""
        concluded = self.status != "interrupted"
        lines = self.folder.read_metrics(FIRST_COLUMNS, None, last_may_be_torn=not concluded)
        header = lines[0].split(",") if lines else FIRST_COLUMNS
        rows = np.array([line.split(",") for line in lines[1:]], float).reshape(-1, len(header))
        episodes = int(rows[-1, 1]) if len(rows) else 0
        if concluded and self.summary and episodes != self.summary["episodes"]:
            raise BadInputError(
                f"{self.folder.metrics} ends at episode {episodes}, and summary.json has "
                f"{self.summary['episodes']}"
            )
        return dict(zip(header, rows.T, strict=True))


def find_runs(paths: Sequence[Path], with_metrics: bool = False) -> list[StoredRun]:
    """The seed folders in `paths`, or at any depth below them, each once.

    A folder that cannot be read is an error if it was named, and is reported if it was found.
    """
    if not paths:
        raise BadInputError("name at least one run folder")
    runs: dict[Path, StoredRun] = {}
    for path in paths:
        if not path.is_dir():
            raise BadInputError(f"{path} is not a folder")
        named, found = any((path / name).exists() for name in _RUN_FILES), []
        below = (file.parent for name in _RUN_FILES for file in path.rglob(name))
        for folder in [path] if named else sorted(set(below)):
            try:
                run = StoredRun.read(folder)
                if with_metrics:
                    _ = run.metrics
            except BadInputError as error:
                if named:
                    raise
                say(f"Left out {folder}: {error}")
            else:
                found.append(run)
        if not found:
            raise BadInputError(f"{path} holds no run folder that can be read")
        for run in sorted(found, key=lambda run: (run.folder.path.parent, run.args.seed)):
            runs.setdefault(run.folder.path.resolve(), run)
    return list(runs.values())
