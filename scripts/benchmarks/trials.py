"""A trial is a table's row: an agent's runs, and what they should achieve. A sweep trains them."""

import math
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import custom_envs
from ct_core import Result
from ct_studies.output import Rows
from ct_studies.problems import Flags
from ct_studies.sweep.cell import load_agent, make_cells
from ct_studies.sweep.running import train_cells

Run = Mapping[str, Any]  # a summary, with "over_zero": the cost over the zero policy's

# 1 where more is better.
SIGNS = {"score": 1, "cost_ratio": -1, "over_zero": -1, "return": 1, "undiscounted_return": 1}
LOWEST_SCORE = -1  # in a mean


class Target(NamedTuple):
    """A bound on the median run's figure, and maybe on the worst's.

    With `rivals`, the median's bound is a multiple of the best median among those rows.
    """

    figure: str
    median: float
    worst: float | None = None
    rivals: Sequence[str] = ()

    def is_met(self, runs: Sequence[Run], others: Mapping[str, Sequence[Run]]) -> bool | None:
        """None if no run has the figure, as none has a score where control cannot help."""
        if (found := median_and_worst(runs, self.figure)) is None:
            return None
        theirs = (median_and_worst(others[name], self.figure) for name in self.rivals)
        unit = max((own[0] for own in theirs if own), default=1)
        sign = SIGNS[self.figure]
        is_worst_met = self.worst is None or sign * found[1] >= sign * self.worst
        is_harmless = self.figure == "over_zero" or not any(map(is_below_zero, runs))
        return sign * found[0] >= sign * self.median * unit and is_worst_met and is_harmless


class Trial(NamedTuple):
    agent: str
    problems: Callable[[], list[Flags]]  # some take seconds to draw
    flags: Flags
    targets: Sequence[Target] = ()
    by_the_median_episode: bool = False  # for where a rare runaway rules the mean


def tabulate(trials: Mapping[str, Trial], changes: Flags) -> Rows:
    """Each figure is the median run's, with the worst's in brackets."""
    runs = _train(trials, changes)
    yield (
        *("row", "episodes", "runs", "yardstick", *(name.replace("_", " ") for name in SIGNS)),
        *("mean score", "below zero", "met", "seconds"),
    )
    for name, own in runs.items():
        figures = (median_and_worst(own, figure) for figure in SIGNS)
        scores = [LOWEST_SCORE if run["score"] is None else run["score"] for run in own]
        seconds = [run["train_seconds"] for run in own]
        verdicts = {target.is_met(own, runs) for target in trials[name].targets} - {None}
        yield (
            name,
            f"{max(run['episodes'] for run in own):,}",
            len(own),
            " ".join(sorted({run["oracle_kind"] or "none" for run in own})),
            *(found and f"{found[0]:.5g} ({found[1]:.5g})" for found in figures),
            f"{np.clip(scores, LOWEST_SCORE, None).mean():.3f}",
            sum(map(is_below_zero, own)),
            ("yes" if verdicts == {True} else "NO") if trials[name].targets else None,
            f"{statistics.median(seconds):.1f} ({max(seconds):.1f})",
        )


def median_and_worst(runs: Sequence[Run], figure: str) -> tuple[float, float] | None:
    """A run without the figure counts as infinitely bad, unless none has it."""
    if all(run[figure] is None for run in runs):
        return None
    sign = SIGNS[figure]
    merits = [-math.inf if run[figure] is None else sign * run[figure] for run in runs]
    return sign * statistics.median(merits), sign * min(merits)


def is_below_zero(run: Run) -> bool:
    """Whether a run diverged, or ended below the zero policy."""
    zero = run["zero_policy_return"]  # None if the zero policy diverges
    return run["return"] is None or (zero is not None and run["return"] < zero)


def ratio_of_median_costs(result: Result) -> float:
    with result.make_env() as env:
        own, best = (
            np.median(custom_envs.evaluate_policy(env, policy, episodes=1000).returns)
            for policy in (result.policy, custom_envs.optimal_control(env).policy)
        )
    return float(own / best)


def _train(trials: Mapping[str, Trial], changes: Flags) -> dict[str, list[Run]]:
    with tempfile.TemporaryDirectory() as folder:
        cells = {}
        for name, trial in trials.items():
            shared = trial.flags | changes
            flags = [problem | shared for problem in trial.problems()]
            cells[name] = make_cells(load_agent(trial.agent), flags, Path(folder), ["agent"])
        titles = {cell.folder: name for name, own in cells.items() for cell in own}
        distinct = {cell.folder: cell for own in cells.values() for cell in own}
        failures = train_cells([*distinct.values()], Path(folder), lambda c: titles[c.folder])
        for place, reason in failures.items():
            raise RuntimeError(f"{titles[place]} failed: {reason}")
        return {
            name: [_run(result, trials[name]) for cell in own for result in cell.runs()]
            for name, own in cells.items()
        }


def _run(result: Result, trial: Trial) -> Run:
    run: dict[str, Any] = dict(result.summary)
    learned, zero = run["return"], run["zero_policy_return"]
    run["over_zero"] = learned / zero if learned and zero and zero < 0 else None
    if trial.by_the_median_episode and learned is not None:
        run["cost_ratio"] = ratio_of_median_costs(result)
    return run
