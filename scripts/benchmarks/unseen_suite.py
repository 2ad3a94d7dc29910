"""The agents at their defaults, on problems that the defaults were not tuned on."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from benchmarks.linear_plants import linear_plant
from benchmarks.measurement import Job, on_all_cores
from ct_core import Summary
from ct_studies.output import Rows
from ct_studies.problems import PROBLEMS, Flags

FIRST_UNSEEN = 1000  # no problem seed from here on may be used for tuning
RANDOM_SYSTEMS = 30
LINEAR_PLANTS = 20
AGENTS = {
    "martingale": "ct_ac_martingale",
    "model-based": "ct_ac_model_based",
    "q-learning": "ct_q_learning",
}


def random_system(seed: int, units: str = "scrambled") -> Flags:
    return {"env_id": "RandomSystem-v0", "env_kwargs": {"problem_seed": seed, "units": units}}


def _random_systems(units: str) -> list[Flags]:
    return [random_system(FIRST_UNSEEN + i, units) for i in range(RANDOM_SYSTEMS)]


def _linear_plants() -> list[Flags]:
    return [{"env_kwargs": linear_plant(FIRST_UNSEEN + i)} for i in range(LINEAR_PLANTS)]


class Goal(NamedTuple):
    episodes: int
    median: float
    worst: float | None = None


class Group(NamedTuple):
    """Several problems with one seed each, or one problem with several seeds."""

    problems: Callable[[], list[Flags]]
    figure: Literal["cost_ratio", "score"]
    goals: dict[str, Goal]  # by agent


def _plant(env_id: str) -> Group:
    goals = {"martingale": Goal(20_000, 1.1), "model-based": Goal(20, 1.1)}
    goals["q-learning"] = Goal(20_000, 1.5)
    return Group(lambda: [PROBLEMS[env_id]], "cost_ratio", goals)


_RANDOM_GOALS = {
    "martingale": Goal(6400, 1.03, 1.2),
    "model-based": Goal(20, 1.08, 1.5),
    "q-learning": Goal(2000, 1.1, 2),
}
GROUPS = {
    "scrambled": Group(lambda: _random_systems("scrambled"), "cost_ratio", _RANDOM_GOALS),
    "plain": Group(lambda: _random_systems("plain"), "cost_ratio", _RANDOM_GOALS),
    "linear": Group(
        _linear_plants,
        "score",
        {"martingale": Goal(20_000, 0.98, 0.8), "model-based": Goal(10, 0.99, 0.9)},
    ),
    "reactor": _plant("CSTR-v0"),
    "tanks": _plant("QuadrupleTank-v0"),
    "quadrotor": _plant("PlanarQuadrotor-v0"),
    "shares": _plant("OptimalExecution-v0"),
    "tracking": Group(
        lambda: [PROBLEMS["Tracking-v0"]],
        "score",
        {
            "martingale": Goal(20_000, 0.95),
            "model-based": Goal(20, 0.99),
            "q-learning": Goal(20_000, 0.9),
        },
    ),
}
ROWS = [f"{agent}/{name}" for agent in AGENTS for name in GROUPS if agent in GROUPS[name].goals]


def unseen(rows: Sequence[str], num_seeds: int) -> Rows:
    yield "row", "episodes", "runs", "figure", "median", "worst", "below zero", "met"
    for row in rows or ROWS:
        agent, name = row.split("/")
        group = GROUPS[name]
        goal = group.goals[agent]
        problems = group.problems()
        flags = {"episodes": goal.episodes, "num_seeds": num_seeds if len(problems) == 1 else 1}
        outcomes = on_all_cores([Job(AGENTS[agent], own | flags) for own in problems])
        summaries = [summary for own in outcomes for summary in own]
        median, worst, is_met = judged(summaries, group.figure, goal)
        below = sum(map(is_below_zero, summaries))
        yield (
            *(row, f"{goal.episodes:,}", len(summaries), group.figure.replace("_", " ")),
            *(f"{median:.3f}", f"{worst:.3f}", below, "yes" if is_met and not below else "NO"),
        )


def judged(
    summaries: Sequence[Summary], figure: Literal["cost_ratio", "score"], goal: Goal
) -> tuple[float, float, bool]:
    """The median, the worst, and whether both will do. A run without the figure is the worst."""
    sign = 1 if figure == "cost_ratio" else -1
    losses = [math.inf if (x := run[figure]) is None else sign * x for run in summaries]
    median = statistics.median(losses)
    worst = max(losses)
    is_met = median <= sign * goal.median and (goal.worst is None or worst <= sign * goal.worst)
    return sign * median, sign * worst, is_met


def is_below_zero(summary: Summary) -> bool:
    """Whether a run diverged, or ended below the zero policy."""
    score = summary["score"]
    if score is None:
        return summary["status"] != "finished"
    return score < 0
