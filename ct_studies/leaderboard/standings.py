"""Each agent's runs on each problem, and their medians with intervals, for the CSV file."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ct_core import Result
from ct_studies.intervals import Interval, median
from ct_studies.leaderboard.suite import VERSION, Part, Race

GOALS = (0.9, 0.99)
EFFORTS = {"episode": "episodes", "cpu_seconds": "CPU s"}
_FIGURES = ["score", "return", *(f"{x} to {goal}" for goal in GOALS for x in EFFORTS.values())]


class Contest(NamedTuple):
    """One of the two races on one problem."""

    part: Part
    problem: str
    race: Race


class Standing(NamedTuple):
    """One agent in one contest. `remark` says why it has no runs."""

    contest: Contest
    agent: str
    runs: list[Result]
    settings: str = "default"  # or "zoo"
    remark: str = ""

    @property
    def is_stopped(self) -> bool:
        """Whether the clock ended a run, which may then have had more to learn."""
        return any(
            run.scores["cpu_seconds"][-1:].sum() >= (run.args.cpu_limit or math.inf)
            and run.summary["episodes"] < (run.args.episodes or math.inf)
            for run in self.runs
        )

    @property
    def is_unfinished(self) -> bool:
        """Whether it was too slow for the episodes that it is compared on. It has no result."""
        return self.contest.race == "episodes" and self.is_stopped

    def results(self) -> list[float] | None:
        """Each seed's `merit`, or on Gymnasium's envs its return. None if there are none."""
        if self.contest.part == "gymnasium":
            return self._each("return")
        ratios = (run.summary["cost_ratio"] for run in self.runs)
        scores = self._each("score")
        return scores and list(map(merit, scores, ratios))

    def zero_return(self) -> float:
        """That of the zero policy, on one of Gymnasium's envs."""
        zeros = (run.summary["zero_policy_undiscounted"] for run in self.runs)
        return float(np.median([zero for zero in zeros if zero is not None] or [math.nan]))

    def figures(self) -> list[Interval | None]:
        """The score, the return, and each effort to each goal."""
        scores = None if self.contest.part == "gymnasium" else self.results()
        efforts = (
            scores and [effort(run, goal, x) for run in self.runs]
            for goal in GOALS
            for x in EFFORTS
        )
        return [median(own) if own else None for own in (scores, self._each("return"), *efforts)]

    def _each(self, figure: str) -> list[float] | None:
        if figure == "return" and self.contest.part == "gymnasium":
            figure = "undiscounted_return"
        values = [_figure(run, figure) for run in self.runs]
        numbers = [value for value in values if isinstance(value, int | float)]
        is_whole = values and len(numbers) == len(values) and not self.is_unfinished
        return numbers if is_whole else None


def _figure(run: Result, name: str) -> object:
    """A run that is denied a score must not drop out of a mean, which that would raise."""
    if run.status == "diverged" or (name == "score" and _breaks_limits(run)):
        return -math.inf
    return run.summary.get(name)


def _breaks_limits(run: Result) -> bool:
    """Whether it does so too often to get a score."""
    return run.summary["score"] is None and bool(run.summary["breach_share"])


def merit(score: float, cost_ratio: float | None) -> float:
    """Where resting is costly, any policy scores near 1. So ten times the optimal cost has 0."""
    if cost_ratio is None or not cost_ratio > 0:
        return score
    return min(score, 1 - math.log10(cost_ratio))


def effort(run: Result, goal: float, x: str) -> float:
    """The x at which the score reached `goal`, or inf.

    A score during training rests on a few episodes, and may be luck. So the next one must be at the
    goal too, unless it is the final score, which rests on many.
    """
    scores = run.scores
    is_known = ~np.isnan(scores["score"])
    merits = np.array(list(map(merit, scores["score"], scores["cost_ratio"])))
    there = merits[is_known] >= goal
    confirmed = there & np.append(there[1:], run.status == "finished")[: len(there)]
    return float(scores[x][is_known][confirmed][0]) if confirmed.any() else math.inf


def as_numbers(standings: Sequence[Standing]) -> list[Sequence[object]]:
    """For a CSV file, with a column for each end of each interval."""
    names = [f"{name}{end}" for name in _FIGURES for end in ("", " low", " high")]
    labels = "part", "problem", "equal", "agent", "settings"
    rows: list[Sequence[object]] = [(*labels, "seeds", "episodes", *names, "remark", "suite")]
    for standing in standings:
        ends = (own or (None,) * 3 for own in standing.figures())
        figures = [x if x is None else float(x) for own in ends for x in own]
        played = [run.summary["episodes"] for run in standing.runs]
        counts = len(played), round(np.median(played)) if played else None
        remark = "it reached the CPU limit" if standing.is_stopped else standing.remark
        if any(map(_breaks_limits, standing.runs)):
            remark = "it broke the plant's limits too often"
        who = standing.agent, standing.settings
        rows.append((*standing.contest, *who, *counts, *figures, remark, VERSION))
    return rows
