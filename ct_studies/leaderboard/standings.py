"""From the runs of a leaderboard to its table: medians over the seeds, with their intervals."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ct_core import Result
from ct_studies.intervals import Interval, median
from ct_studies.leaderboard.suite import VERSION

GOALS = (0.9, 0.99)
EFFORTS = {"episode": "episodes", "cpu_seconds": "CPU s"}
_FIGURES = ["score", *(f"{unit} to {goal}" for goal in GOALS for unit in EFFORTS.values())]


class Standing(NamedTuple):
    """One agent on one problem. `remark` says why it has no runs, or what cut them short."""

    problem: str
    agent: str
    runs: list[Result]
    remark: str = ""

    def figures(self) -> list[Interval] | None:
        """The final score, and each effort to each goal. None if there is no score."""
        scores = [-math.inf if r.status == "diverged" else r.summary["score"] for r in self.runs]
        if not scores or None in scores:
            return None
        efforts = ([effort(run, goal, x) for run in self.runs] for goal in GOALS for x in EFFORTS)
        return [median(np.array(values, float)) for values in (scores, *efforts)]


def effort(run: Result, goal: float, x: str) -> float:
    """The x at which the score reached `goal`, or inf.

    A score during training rests on a few episodes, and may be luck. So the next one must be at the
    goal too, unless it is the final score, which rests on many.
    """
    scores = run.scores
    is_known = ~np.isnan(scores["score"])
    there = scores["score"][is_known] >= goal
    confirmed = there & np.append(there[1:], run.status == "finished")[: len(there)]
    return float(scores[x][is_known][confirmed][0]) if confirmed.any() else math.inf


def as_numbers(standings: Sequence[Standing]) -> list[Sequence[object]]:
    """For a CSV file, with a column for each end of each interval."""
    names = [f"{name}{part}" for name in _FIGURES for part in ("", " low", " high")]
    rows: list[Sequence[object]] = [
        ("problem", "agent", "seeds", "episodes", *names, "remark", "suite")
    ]
    for standing in standings:
        figures: list[object] = [
            float(x) for interval in standing.figures() or () for x in interval
        ]
        counts = len(standing.runs), _episodes(standing.runs)
        rows.append(
            (*standing[:2], *counts, *(figures or [None] * len(names)), standing.remark, VERSION)
        )
    return rows


def as_text(standings: Sequence[Standing]) -> list[Sequence[object]]:
    """For a reader. Each problem's agents are in the order of their scores."""
    rows: list[Sequence[object]] = [("problem", "agent", "episodes", *_FIGURES)]
    for problem, own in by_problem(standings).items():
        ranked = [(standing, standing.figures()) for standing in own]
        for standing, figures in sorted(
            ranked, key=lambda x: -x[1][0].centre if x[1] else math.inf
        ):
            cells = [standing.remark.partition(":")[0] or "no score", *[""] * (len(_FIGURES) - 1)]
            if figures is not None:
                cells = [_cell(figures[0], is_score=True), *map(_cell, figures[1:])]
            episodes = _episodes(standing.runs)
            played = "" if episodes is None else f"{episodes:,}" + "*" * bool(standing.remark)
            rows.append((problem, standing.agent, played, *cells))
    return rows


def by_problem(standings: Sequence[Standing]) -> Mapping[str, list[Standing]]:
    groups: dict[str, list[Standing]] = {}
    for standing in standings:
        groups.setdefault(standing.problem, []).append(standing)
    return groups


def _episodes(runs: Sequence[Result]) -> int | None:
    return round(np.median([run.summary["episodes"] for run in runs])) if runs else None


def _cell(interval: Interval, is_score: bool = False) -> str:
    def text(value: float) -> str:
        if math.isinf(value):
            return "diverged" if is_score else "never"
        if is_score:
            return f"{value:.3f}" if abs(value) < 10 else f"{value:.2g}"
        return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"

    if np.isnan(interval.low):  # a single seed
        return text(float(interval.centre))
    ends = interval if is_score else np.maximum(interval, 0)  # an effort is never negative
    centre, low, high = (text(float(x)) for x in ends)
    return centre if low == high else f"{centre} ({low} to {high})"
