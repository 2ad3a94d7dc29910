"""An agent on problems that researchers bring: published plants, and wider systems."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.measurement import measure
from ct_core import CommonArgs, Summary
from ct_studies.output import Rows
from ct_studies.problems import PROBLEMS, Flags, plants

EPISODES = 20_000
LEAST_SCORE = 0.95  # this and the next are for a plant
LARGEST_COST_RATIO = 1.5
LARGEST_HARM = 0.01


class Case(NamedTuple):
    """A problem's bounds, and any budget of its own. Without a score, it must only do no harm."""

    episodes: int | None = None
    least_score: float | None = None
    largest_cost_ratio: float | None = None

    def judge(self, summaries: Sequence[Summary]) -> tuple[list[float | None], bool]:
        """The medians of the score, the cost ratio and J / J_zero, and whether they will do."""
        score = _median([summary["score"] for summary in summaries], -math.inf)
        cost_ratio = _median([summary["cost_ratio"] for summary in summaries], math.inf)
        returns = [(summary["return"], summary["zero_policy_return"]) for summary in summaries]
        to_zero = _median([J / zero if J and zero else None for J, zero in returns], math.inf)
        verdicts = [] if to_zero is None else [to_zero <= 1 + LARGEST_HARM]
        if self.least_score is not None and score is not None:
            verdicts.append(score >= self.least_score)
        if self.largest_cost_ratio is not None and cost_ratio is not None:
            verdicts.append(cost_ratio <= self.largest_cost_ratio)
        return [score, cost_ratio, to_zero], bool(verdicts) and all(verdicts)


CASES = {
    "double-integrator": Case(largest_cost_ratio=1.05),
    "terminal-cost": Case(largest_cost_ratio=1.05),
    "continuing": Case(2400, largest_cost_ratio=1.05),
    "exit": Case(4800, largest_cost_ratio=1.05),
    "CartPoleSwingUp-v0": Case(least_score=0.95),
    "mixed-copies": Case(least_score=0.9),
    "radial": Case(),
    "CSTR-v0": Case(largest_cost_ratio=1.1),
    "QuadrupleTank-v0": Case(largest_cost_ratio=1.1),
    "PlanarQuadrotor-v0": Case(largest_cost_ratio=1.1),
    "OptimalExecution-v0": Case(largest_cost_ratio=1.05),
    "Tracking-v0": Case(least_score=0.95),
    "RandomSystem-v0": Case(largest_cost_ratio=1.1),
}
FEW_EPISODES = {  # for the model-based agent
    "paper": Case(3, largest_cost_ratio=1.02),
    "B=-1": Case(3, largest_cost_ratio=1.02),
    "dt=0.002": Case(3, largest_cost_ratio=1.02),
    "d=8": Case(5, largest_cost_ratio=1.02),
    "d=32": Case(10, largest_cost_ratio=1.02),
    "runaway": Case(5, largest_cost_ratio=1.05),
    "ModulatedGain-v0": Case(20, least_score=0.95),
    "ConverseHJB-v0": Case(20, least_score=0.95),
    "StochasticPendulum-v0": Case(20, least_score=0.95),
    "DoubleWell-v0": Case(50, least_score=0.9),
    "CartPoleSwingUp-v0": Case(30, least_score=0.9),
}


def cases(folder: Path | None, others: Mapping[str, Case] = CASES) -> dict[str, tuple[Flags, Case]]:
    """A case for each .mat file in `folder`, by its name, and then the `others`."""
    of_a_plant = Case(None, LEAST_SCORE, LARGEST_COST_RATIO)
    found = {name: (flags, of_a_plant) for name, flags in plants(folder).items()}
    return found | {name: (PROBLEMS[name], case) for name, case in others.items()}


def research(usual: CommonArgs, chosen: Mapping[str, tuple[Flags, Case]], episodes: int) -> Rows:
    """`episodes` is the budget of each case that has none of its own."""
    yield (
        *("problem", "episodes", "yardstick", "kind"),
        *("score", "cost ratio", "J / J of zero", "met", "s per seed"),
    )
    for name, (flags, case) in chosen.items():
        summaries = measure(replace(usual, episodes=case.episodes or episodes, **flags)).summaries
        medians, met = case.judge(summaries)
        first, optimum = summaries[0], summaries[0]["optimal_return"]
        yield (
            name,
            f"{first['episodes']:,}",
            None if optimum is None else f"{optimum:.7g}",
            first["oracle_kind"],
            *(None if median is None else f"{median:.4f}" for median in medians),
            "yes" if met else "NO",
            f"{max(summary['train_seconds'] for summary in summaries) / len(summaries):.0f}",
        )


def _median(values: Sequence[float | None], worst: float) -> float | None:
    """A seed without the figure counts as `worst`, unless none has it."""
    if all(value is None for value in values):
        return None
    return statistics.median(worst if value is None else value for value in values)
