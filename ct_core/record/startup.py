"""The start of a run: settle its flags, then create or take up its seeds' folders."""

import contextlib
import itertools
import math
import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from ct_core.envs import (
    ChangedProblemError,
    Problem,
    as_named,
    env_source,
    fingerprint,
    make_problem,
    note_as_named,
    stored_problem,
    with_a_fresh_step,
    with_env_file_read,
)
from ct_core.flags import ArgsT, CommonArgs
from ct_core.record.seed_log import SeedLog
from ct_core.record.tracking import Tracker
from ct_core.record.trainee import Trainee
from ct_core.storage import ADJUSTABLE, RunFolder, make_checkpoint, new_configs, resumed_args
from ct_core.support import BadInputError, allow_open_files, as_bad_input, say


class NewFolders:
    """The folders that a run has made, so that it can leave none if it cannot begin."""

    def __init__(self) -> None:
        self.seeds: list[RunFolder] = []
        self._parents: list[Path] = []

    def create(self, runs_dir: Path, env_id: str, name: str, seed: int) -> RunFolder:
        lineage = (runs_dir, *runs_dir.parents)
        self._parents += itertools.takewhile(lambda path: not os.path.lexists(path), lineage)
        self.seeds.append(RunFolder.create(runs_dir, env_id, name, seed))
        return self.seeds[-1]

    def remove(self) -> None:
        for folder in self.seeds:
            shutil.rmtree(folder.path, ignore_errors=True)
        for path in self._parents:
            with contextlib.suppress(OSError):  # another run has put a folder there since
                path.rmdir()


def settle(given: ArgsT, agent: str) -> tuple[ArgsT, Problem, list[RunFolder]]:
    """The flags to run with, their problem, and the folders to resume, if any."""
    with as_bad_input():
        given.validate()
    if given.cuda and not torch.cuda.is_available():
        raise BadInputError("--cuda: torch finds no CUDA device")
    if given.resume is None:
        with as_bad_input(f"--env-id {given.env_id}"):
            args = replace(given, env_source=env_source(given))
        args = with_env_file_read(args)
        with as_bad_input(f"--env-id {given.env_id}"):
            note_as_named(args)
        return *_begin(args), []

    args, folders = resumed_args(given, agent)
    if args.cuda and not torch.cuda.is_available():
        say("Resuming on the CPU: torch finds no CUDA device.")
        args = replace(args, cuda=False)
    first = folders[0].path
    is_named = "env_id" in given.requested()
    named = as_named(args, args.env_id) if is_named else args
    # If a fingerprint can show that the problem is the same, the file's text may have changed.
    checked = replace(args, env_source=named.env_source) if args.env_fingerprint else args
    try:
        problem = stored_problem(checked, first)
    except ChangedProblemError:
        if not is_named or given.next_seed is not None:
            raise
        seeds = [folder.read_json(folder.config)["seed"] for folder in folders]
        if sorted(seeds) != list(range(min(seeds), min(seeds) + len(seeds))):
            raise
        say(f"{args.env_id} has changed, so a new run begins, and {first} stays as it is.")
        fresh = replace(named, seed=min(seeds), runs_dir=first.parent, seed_loop=None)
        return *_begin(fresh), []
    if given.next_seed is not None:
        say(f"Seed {given.next_seed} had not begun, and does so now.")
        return replace(checked, seed=given.next_seed, runs_dir=first.parent), problem, []
    return checked, problem, folders


def _begin(args: ArgsT) -> tuple[ArgsT, Problem]:
    """A new run's flags get a record of the problem, by which it is known again."""
    problem = make_problem(with_a_fresh_step(args))
    return replace(problem.settled(args), env_fingerprint=fingerprint(problem)), problem


def open_logs(
    args: CommonArgs,
    agent: str,
    problem: Problem,
    trainee: Trainee,
    folders: Sequence[RunFolder],
    cleanup: ExitStack,
    new: NewFolders,
    requested: Collection[str],
) -> list[SeedLog]:
    """A log for each of `folders`, or for each seed in a new folder. `cleanup` closes them.

    No stored run is changed until all of them are known to be usable. `requested` has the
    flags that the user gave.
    """
    allow_open_files(args.num_seeds)
    tracker = Tracker() if args.track else None
    if folders:
        changes = {name: getattr(args, name) for name in (*ADJUSTABLE, "env_source")}
        configs = [folder.read_json(folder.config) | changes for folder in folders]
    else:
        configs = new_configs(agent, args, problem.resolved_keywords)
        name = agent if args.exp_name == CommonArgs.exp_name else args.exp_name
        folders = [
            new.create(Path(args.runs_dir), problem.spec.id, name, c["seed"]) for c in configs
        ]

    logs = []
    for folder, item in zip(folders, configs, strict=True):
        logs.append(log := SeedLog(folder, item, problem.steps))
        cleanup.callback(log.close)
        if folder.checkpoint.exists():
            stored = folder.read_json(folder.config)
            changed = any(stored.get(name) != item.get(name) for name in requested)
            checkpoint = folder.read_checkpoint()
            trainee.check(checkpoint, folder.path)
            log.recover(checkpoint, checkpoint["update"] == trainee.updates and not changed)
        elif folder.metrics.exists() and folder.metrics.stat().st_size:
            raise BadInputError(f"--resume {folder.path}: it has no checkpoint.pt")
        if log.update > (trainee.updates or math.inf):
            raise BadInputError(f"--episodes {args.episodes}: {folder.path} is beyond that")
    for log in logs:
        if log.summary is None:
            log.start(tracker)
            if not log.folder.checkpoint.exists():
                networks = trainee.new_networks(log.seed)
                log.folder.write_checkpoint(make_checkpoint(agent, problem.sizes, 0, networks, {}))
    return logs
