"""How well a problem must be solved, and the martingale agent's problems."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ct_core import Summary


class Verdict(NamedTuple):
    median: float
    worst: float
    worse_than_zero: int  # seeds, with those that diverged
    met: bool


class Target(NamedTuple):
    episodes: int
    bound: float  # on the median seed
    figure: Literal["cost_ratio", "score"] = "cost_ratio"
    problem: str | None = None  # if that is not the target's own name
    worst_bound: float | None = None

    def judge(self, summaries: Sequence[Summary]) -> Verdict:
        """A seed that diverged counts as infinitely bad."""
        sign = 1 if self.figure == "cost_ratio" else -1
        losses = [math.inf if (x := seed[self.figure]) is None else sign * x for seed in summaries]
        median = statistics.median(losses)
        failures = sum(map(_is_below_zero, summaries))
        worst = max(losses)
        is_worst_met = self.worst_bound is None or worst <= sign * self.worst_bound
        met = median <= sign * self.bound and is_worst_met and not failures
        return Verdict(sign * median, sign * worst, failures, met)


def _is_below_zero(summary: Summary) -> bool:
    """Whether a run diverged, or ended below the zero policy."""
    if summary["return"] is None:
        return True
    zero = summary["zero_policy_return"]  # None if the zero policy diverges
    return zero is not None and summary["return"] < zero


TARGETS = {
    "paper": Target(2400, 1.02),
    "B=-1": Target(2400, 1.02),
    "s0=-1": Target(2400, 1.02),
    "A=2": Target(2400, 1.02),
    "dt=0.002": Target(2400, 1.02),
    "Q=500000": Target(2400, 1.02),
    "Q=1,R=0.1": Target(2400, 1.02),
    "random-start": Target(8000, 1.03),
    "short-budget": Target(240, 1.1, problem="paper"),
    "d=8": Target(1600, 1.1),
    "d=32": Target(25_600, 1.05),
    **{f"coupled-{seed}": Target(8000, 1.1) for seed in range(5)},
    "ModulatedGain-v0": Target(2400, 1.03),
    "ConverseHJB-v0": Target(19_200, 1.03),
    "DoubleWell-v0": Target(19_200, 0.95, "score"),
    "StochasticPendulum-v0": Target(19_200, 0.95, "score"),
    "ConstantDrift-v0": Target(2400, 1.03),
}
