"""The tables of docs/ct_ac_martingale.md. The first row of each is its header."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.measurement import measure
from benchmarks.targets import TARGETS
from ct_ac_martingale import Args
from ct_studies.output import Rows
from ct_studies.problems import PROBLEMS


def solve(usual: Args, problems: Sequence[str]) -> Rows:
    yield "problem", "episodes", "bound", "median", "worst", "below zero", "met", "s", "peak MB"
    for name in problems or TARGETS:
        target = TARGETS[name]
        result = measure(
            replace(usual, **PROBLEMS[target.problem or name], episodes=target.episodes)
        )
        verdict = target.judge(result.summaries)
        yield (
            name,
            f"{target.episodes:,}",
            f"{target.figure.replace('_', ' ')} {target.bound:.2f}",
            f"{verdict.median:.3f}",
            f"{verdict.worst:.3f}",
            str(verdict.worse_than_zero),
            "yes" if verdict.met else "NO",
            f"{max(summary['train_seconds'] for summary in result.summaries):.0f}",
            f"{result.megabytes:.0f}",
        )


def memory(usual: Args, episodes: int) -> Rows:
    yield "updates", "peak MB", "memory ratio"
    runs = [replace(usual, episodes=factor * episodes, batch_size=4) for factor in (1, 10, 100)]
    peaks = [measure(args).megabytes for args in runs]
    for args, peak in zip(runs, peaks, strict=True):
        yield f"{args.updates:,}", f"{peak:.0f}", f"{peak / peaks[0]:.2f}"
