"""The start of a run: settle its flags, then create or take up its seeds' folders."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from ct_core import config, process, report
from ct_core.args import CommonArgs
from ct_core.config import ArgsT
from ct_core.errors import BadInputError, as_bad_input
from ct_core.problem import Problem, with_env_file_read
from ct_core.run_folder import RunFolder
from ct_core.seed_batch import SeedBatch
from ct_core.seed_log import SeedLog
from ct_core.tracking import Tracker


class NewFolders:
    """The folders that a run has made, so that it can leave none if it cannot begin."""

    def __init__(self) -> None:
        self.seeds: list[RunFolder] = []
        self._parents: list[Path] = []

    def create(self, args: CommonArgs, env_id: str, seed: int) -> RunFolder:
        runs_dir = Path(args.runs_dir)
        lineage = (runs_dir, *runs_dir.parents)
        self._parents += itertools.takewhile(lambda path: not os.path.lexists(path), lineage)
        self.seeds.append(RunFolder.create(runs_dir, env_id, args.exp_name, seed))
        return self.seeds[-1]

    def remove(self) -> None:
        for folder in self.seeds:
            shutil.rmtree(folder.path, ignore_errors=True)
        for path in self._parents:
            with contextlib.suppress(OSError):  # another run has put a folder there since
                path.rmdir()


def checked_args(args: ArgsT, agent: str) -> tuple[ArgsT, list[RunFolder]]:
    """The flags to run with, and the folders to resume, if any."""
    with as_bad_input():
        args.validate()
    if args.cuda and not torch.cuda.is_available():
        raise BadInputError("--cuda: torch finds no CUDA device")
    if args.resume is None:
        return with_env_file_read(args), []
    args, folders = config.resumed_args(args, agent)
    if args.cuda and not torch.cuda.is_available():
        report.say("Resuming on the CPU: torch finds no CUDA device.")
        args = replace(args, cuda=False)
    return args, folders


def open_logs(
    args: CommonArgs,
    agent: str,
    problem: Problem,
    batch: SeedBatch,
    folders: Sequence[RunFolder],
    cleanup: ExitStack,
    new: NewFolders,
    requested: Collection[str],
) -> list[SeedLog]:
    """A log for each of `folders`, or for each seed in a new folder. `cleanup` closes them.

    No stored run is changed until all of them are known to be usable. `requested` has the
    flags that the user gave.
    """
    process.allow_open_files(args.num_seeds)
    tracker = Tracker() if args.track else None
    if folders:
        changes = {name: getattr(args, name) for name in config.ADJUSTABLE}
        configs = [folder.read_json(folder.config) | changes for folder in folders]
    else:
        configs = config.new_configs(agent, args, problem.resolved_keywords)
        folders = [new.create(args, problem.spec.id, item["seed"]) for item in configs]

    logs = []
    for folder, item in zip(folders, configs, strict=True):
        logs.append(log := SeedLog(folder, item))
        cleanup.callback(log.close)
        if folder.checkpoint.exists():
            stored = folder.read_json(folder.config)
            changed = any(stored.get(name) != item.get(name) for name in requested)
            log.recover(batch.stored_update(log), args.updates * args.episodes_per_update, changed)
        elif folder.metrics.exists() and folder.metrics.stat().st_size:
            raise BadInputError(f"--resume {folder.path}: it has no checkpoint.pt")
        if log.update > args.updates:
            raise BadInputError(f"--episodes {args.episodes}: {folder.path} is beyond that")
    for log in logs:
        if log.summary is None:
            log.start(args.episodes_per_update * problem.steps, tracker)
            if not log.folder.checkpoint.exists():
                batch.save_initial(log)
    return logs
