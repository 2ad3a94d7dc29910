"""Training runs in processes of their own: their results, time and peak memory."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch

import ct_ac_linearized
from benchmarks.baseline import Baseline
from ct_core import CommonArgs, Summary
from ct_studies.output import without_a_trace

T = TypeVar("T")


class Measurement(NamedTuple):
    milliseconds: float  # per seed-episode, with the env and logging, without start-up
    megabytes: float  # the peak resident memory of the whole process
    summaries: list[Summary]


def measure(args: CommonArgs, *, baseline: bool = False) -> Measurement:
    """Run the agent that `args` belongs to, or Algorithm 1's baseline."""
    return in_fresh_process(_measure_here, args, baseline)


def measure_jax(args: ct_ac_linearized.Args, *, vmap: bool) -> Measurement:
    return in_fresh_process(_measure_jax_here, args, vmap)


def fastest(cases: Sequence[Callable[[], Measurement]], repeats: int) -> list[Measurement]:
    """Other load only ever adds time, and taking turns spreads its changes over all cases."""
    rounds = [[case() for case in cases] for _ in range(repeats)]
    return [
        Measurement(
            min(run.milliseconds for run in runs),
            max(run.megabytes for run in runs),
            runs[0].summaries,
        )
        for runs in zip(*rounds, strict=True)
    ]


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """Peak memory cannot be reset, and the caller's threads would count as CPU time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _measure_here(args: CommonArgs, baseline: bool) -> Measurement:
    with without_a_trace() as folder:
        if baseline and isinstance(args, ct_ac_linearized.Args):
            torch.set_num_threads(args.threads or torch.get_num_threads())
            summaries: list[Summary] = []
            seconds, episodes = Baseline(args, folder).time_training(), args.updates
        else:
            agent = sys.modules[type(args).__module__]
            summaries = [result.summary for result in agent.train(replace(args, runs_dir=folder))]
            seconds = max(summary["train_seconds"] for summary in summaries)
            episodes = sum(summary["episodes"] for summary in summaries)
    return Measurement(1000 * seconds / episodes, _peak_megabytes(), summaries)


def _measure_jax_here(args: ct_ac_linearized.Args, vmap: bool) -> Measurement:
    # XLA sizes its thread pool by the cores that it may use, and leaves AVX-512 off unless asked.
    if args.threads and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    os.environ["XLA_FLAGS"] = "--xla_cpu_prefer_vector_width=512"
    os.environ["JAX_PLATFORMS"] = "cpu"
    from benchmarks.jax_peer import JaxPeer

    with without_a_trace() as folder:
        seconds = (twin := JaxPeer(args, vmap)).time_training(folder)
    episodes = twin.args.updates * twin.args.episodes_per_update * args.num_seeds
    return Measurement(1000 * seconds / episodes, _peak_megabytes(), [])


def _peak_megabytes() -> float:
    if sys.platform == "win32":
        return float("nan")
    import resource

    return megabytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def megabytes(maxrss: int) -> float:
    return maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
