"""The start of a run: settle its flags, then create or take up its seeds' folders."""

from collections.abc import Sequence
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
) -> list[SeedLog]:
    """A log for each of `folders`, or for each seed in a new folder. `cleanup` closes them.

    No stored run is changed until all of them are known to be usable.
    """
    process.allow_open_files(args.num_seeds)  # for the locks
    if folders:
        changes = {name: getattr(args, name) for name in config.ADJUSTABLE}
        configs = [folder.read_json(folder.config) | changes for folder in folders]
    else:
        configs = config.new_configs(agent, args, problem.resolved_keywords)
        names = (Path(args.runs_dir), problem.spec.id, args.exp_name)
        folders = [RunFolder.create(*names, item["seed"]) for item in configs]

    logs = []
    for folder, item in zip(folders, configs, strict=True):
        logs.append(log := SeedLog(folder, item))
        cleanup.callback(log.close)
        if folder.checkpoint.exists():
            log.recover(batch.stored_update(log), args.updates * args.episodes_per_update)
        elif folder.metrics.exists() and folder.metrics.stat().st_size:
            raise BadInputError(f"--resume {folder.path}: it has no checkpoint.pt")
        if log.update > args.updates:
            raise BadInputError(f"--episodes {args.episodes}: {folder.path} is beyond that")
    for log in logs:
        if log.summary is None:
            log.start(log.update * args.episodes_per_update * problem.steps)
            if not log.folder.checkpoint.exists():
                batch.save_initial(log)
    return logs
