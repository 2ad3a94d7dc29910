"""An agent on problems that researchers bring: published plants, and wider systems."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import custom_envs
from ct_core import CommonArgs, Summary
from ct_experiments.benchmark.measurement import measure
from ct_experiments.leaderboard import suite
from ct_experiments.output import Rows

EPISODES = 20_000
LEAST_SCORE, LARGEST_COST_RATIO, LARGEST_HARM = 0.95, 1.5, 0.01

# ds = a dt + dw until |s| >= 1, at the cost 1 + a^2 / 2. The exploration noise is a part of dw.
custom_envs.register_system(
    "benchmark/Exit-v0",
    drift=np.zeros_like,
    control_matrix=1.0,
    diffusion=0.6,
    reward_rate=lambda s, a: -1 - a[:, 0] ** 2 / 2,
    exits=lambda s: np.abs(s[:, 0]) >= 1,
    rewards_are_costs=True,
    x0_mean=0.0,
    T=5.0,
    u_max=10.0,
    exp_noise=0.8,
)


class Case(NamedTuple):
    """A problem's flags, and its bounds. Where there is no score, it must only do no harm."""

    flags: dict[str, Any]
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


_CONTINUING = {"A": 1, "Q": 1, "R": 0.1, "u_max": math.inf, "continuing": True}
CASES = {
    "double-integrator": Case(suite.PROBLEMS["double-integrator"].flags, None, 1.05),
    "terminal-cost": Case({"env_kwargs": {"Q": 0, "Qf": 10, "R": 0.1}}, None, 1.05),
    "continuing": Case({"env_kwargs": _CONTINUING, "beta": 0.5, "episodes": 2400}, None, 1.05),
    "exit": Case(
        {"env_id": f"{__name__}:benchmark/Exit-v0", "beta": 0.0, "episodes": 4800}, None, 1.05
    ),
    "cart-pole": Case({"env_id": "CartPoleSwingUp-v0"}, 0.95),
    "mixed-copies": Case({"env_id": "MixedCopies-v0", "env_kwargs": {"copies": 8}}, 0.9),
    "radial": Case({"env_id": "RadialHJB-v0"}),
}


def _within(episodes: int, **flags: Any) -> dict[str, Any]:
    return flags | {"episodes": episodes}


FEW_EPISODES = {  # for the model-based agent
    "paper": Case(_within(3), None, 1.02),
    "B=-1": Case(_within(3, env_kwargs={"B": -1}), None, 1.02),
    "dt=0.002": Case(_within(3, dt=0.002), None, 1.02),
    "d=8": Case(_within(5, data_dim=8), None, 1.02),
    "d=32": Case(_within(10, data_dim=32), None, 1.02),
    "runaway": Case(_within(5, env_kwargs={"A": 2, "T": 5}), None, 1.05),
    "ModulatedGain-v0": Case(_within(20, env_id="ModulatedGain-v0"), 0.95),
    "ConverseHJB-v0": Case(_within(20, env_id="ConverseHJB-v0"), 0.95),
    "StochasticPendulum-v0": Case(_within(20, env_id="StochasticPendulum-v0"), 0.95),
    "DoubleWell-v0": Case(_within(50, env_id="DoubleWell-v0"), 0.9),
    "cart-pole": Case(_within(30, env_id="CartPoleSwingUp-v0"), 0.9),
}


def cases(plants: Path | None, others: Mapping[str, Case] = CASES) -> dict[str, Case]:
    """A case for each .mat file in the folder `plants`, by its name, and then the `others`."""
    bounds = LEAST_SCORE, LARGEST_COST_RATIO
    found = {name: Case(entry.flags, *bounds) for name, entry in suite.plants(plants).items()}
    return found | dict(others)


def research(usual: CommonArgs, chosen: Mapping[str, Case], episodes: int) -> Rows:
    """`episodes` is the budget of each case that has none of its own."""
    yield (
        *("problem", "episodes", "yardstick", "kind"),
        *("score", "cost ratio", "J / J of zero", "met", "s per seed"),
    )
    for name, case in chosen.items():
        summaries = measure(replace(replace(usual, episodes=episodes), **case.flags)).summaries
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
