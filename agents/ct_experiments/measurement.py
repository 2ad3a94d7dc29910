"""The time and peak memory of one training run, in a process of its own."""

import contextlib
import io
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from ct_ac_linearized import Args, train
from ct_core import Summary
from ct_experiments.baseline import Baseline


class Measurement(NamedTuple):
    milliseconds: float  # per seed-episode, with the env and logging, without start-up
    megabytes: float  # the peak resident memory of the whole process
    summaries: list[Summary]


def measure(args: Args, *, baseline: bool = False) -> Measurement:
    """Run the agent, or the baseline, in a fresh process: peak memory cannot be reset."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_here, args, baseline).result()


def _measure_here(args: Args, baseline: bool) -> Measurement:
    quiet = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(quiet),
        contextlib.redirect_stderr(quiet),
    ):
        if baseline:
            torch.set_num_threads(args.threads or torch.get_num_threads())
            summaries: list[Summary] = []
            seconds, episodes = Baseline(args, Path(folder)).time_training(), args.updates
        else:
            summaries = [result.summary for result in train(replace(args, runs_dir=Path(folder)))]
            seconds = max(summary["train_seconds"] for summary in summaries)
            episodes = sum(summary["episodes"] for summary in summaries)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Measurement(
        1000 * seconds / episodes,
        peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
        summaries,
    )
