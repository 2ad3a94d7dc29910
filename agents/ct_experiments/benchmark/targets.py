"""The problems that the martingale agent must solve with its defaults, and how well."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ct_core import Summary


class Verdict(NamedTuple):
    median: float
    worst: float
    worse_than_zero: int  # seeds, with those that diverged
    met: bool


class Target(NamedTuple):
    episodes: int
    bound: float  # on the median seed
    env_kwargs: dict[str, Any]
    env_id: str = "LQRd-v1"
    figure: Literal["cost_ratio", "score"] = "cost_ratio"

    def judge(self, summaries: Sequence[Summary]) -> Verdict:
        """A seed that diverged counts as infinitely bad."""
        sign = 1 if self.figure == "cost_ratio" else -1
        losses = [math.inf if (x := seed[self.figure]) is None else sign * x for seed in summaries]
        median = statistics.median(losses)
        failures = sum((score := seed["score"]) is None or score < 0 for seed in summaries)
        met = median <= sign * self.bound and not failures
        return Verdict(sign * median, sign * max(losses), failures, met)


def coupled_problem(seed: int) -> dict[str, Any]:
    """Four states and two actions, with entries of A ~ N(0, 1/4) and of B ~ N(0, 1/2)."""
    generator = np.random.default_rng(seed)
    return {
        "A": generator.normal(0, math.sqrt(1 / 4), (4, 4)).tolist(),
        "B": generator.normal(0, math.sqrt(1 / 2), (4, 2)).tolist(),
        "Q": 1,
        "R": 0.1,
        "x0_mean": 0,
        "x0_std": 1,
        "u_max": math.inf,
        "exp_noise": 0.3,
    }


TARGETS = {
    "paper": Target(2400, 1.02, {}),
    "B=-1": Target(2400, 1.02, {"B": -1}),
    "s0=-1": Target(2400, 1.02, {"x0_mean": -1}),
    "A=2": Target(2400, 1.02, {"A": 2}),
    "dt=0.002": Target(2400, 1.02, {"dt": 0.002}),
    "Q=500000": Target(2400, 1.02, {"Q": 500_000}),
    "Q=1,R=0.1": Target(2400, 1.02, {"Q": 1, "R": 0.1}),
    "random-start": Target(8000, 1.03, {"x0_mean": 0, "x0_std": 1}),
    "short-budget": Target(240, 1.1, {}),
    "d=8": Target(1600, 1.1, {"state_dim": 8}),
    "d=32": Target(25_600, 1.05, {"state_dim": 32}),
    **{f"coupled-{seed}": Target(8000, 1.1, coupled_problem(seed)) for seed in range(5)},
    "ModulatedGain-v0": Target(2400, 1.03, {}, "ModulatedGain-v0"),
    "ConverseHJB-v0": Target(19_200, 1.03, {}, "ConverseHJB-v0"),
    "DoubleWell-v0": Target(19_200, 0.95, {}, "DoubleWell-v0", "score"),
    "StochasticPendulum-v0": Target(19_200, 0.95, {}, "StochasticPendulum-v0", "score"),
    "ConstantDrift-v0": Target(2400, 1.03, {}, "ConstantDrift-v0"),
}
