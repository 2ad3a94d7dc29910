"""The agents at their defaults, on problems that the defaults were not tuned on."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

import custom_envs
from benchmarks.linear_plants import linear_plant
from benchmarks.measurement import Job, on_all_cores
from benchmarks.targets import Target
from ct_core import Result, Summary
from ct_studies.output import Rows
from ct_studies.problems import FIRST_UNSEEN, PROBLEMS, Flags, random_system

RANDOM_SYSTEMS = 30
LINEAR_PLANTS = 20
AGENTS = {
    "martingale": "ct_ac_martingale",
    "model-based": "ct_ac_model_based",
    "q-learning": "ct_q_learning",
}


def _random_systems(units: str) -> list[Flags]:
    return [random_system(FIRST_UNSEEN + i, units) for i in range(RANDOM_SYSTEMS)]


def _linear_plants() -> list[Flags]:
    return [{"env_kwargs": linear_plant(FIRST_UNSEEN + i)} for i in range(LINEAR_PLANTS)]


def by_the_median_episode(result: Result) -> Summary:
    """The summary, with the ratio of two median costs, for where a rare runaway rules the mean."""
    with result.make_env() as env:
        yardstick = custom_envs.optimal_control(env).policy
        own, best = (
            np.median(custom_envs.evaluate_policy(env, policy, episodes=1000).returns)
            for policy in (result.policy, yardstick)
        )
    return result.summary | {"cost_ratio": float(own / best)}


class Group(NamedTuple):
    """Several problems with one seed each, or one problem with several seeds."""

    problems: Callable[[], list[Flags]]
    targets: dict[str, Target]  # by agent
    summarise: Callable[[Result], Summary] = attrgetter("summary")


def _only(name: str) -> Callable[[], list[Flags]]:
    return lambda: [PROBLEMS[name]]


_FOR_RANDOM_SYSTEMS = {
    "martingale": Target(6400, 1.03, worst_bound=1.2),
    "model-based": Target(20, 1.08, worst_bound=1.5),
    "q-learning": Target(2000, 1.1, worst_bound=2),
}
_FOR_LINEAR_PLANTS = {
    "martingale": Target(20_000, 0.98, "score", worst_bound=0.8),
    "model-based": Target(10, 0.99, "score", worst_bound=0.9),
}
_FOR_A_REAL_PLANT = {
    "martingale": Target(20_000, 1.1),
    "model-based": Target(20, 1.1),
    "q-learning": Target(20_000, 1.5),
}
_FOR_TRACKING = {
    "martingale": Target(20_000, 0.95, "score"),
    "model-based": Target(20, 0.99, "score"),
    "q-learning": Target(20_000, 0.9, "score"),
}
GROUPS = {
    "scrambled": Group(lambda: _random_systems("scrambled"), _FOR_RANDOM_SYSTEMS),
    "plain": Group(lambda: _random_systems("plain"), _FOR_RANDOM_SYSTEMS),
    "linear": Group(_linear_plants, _FOR_LINEAR_PLANTS),
    "reactor": Group(_only("CSTR-v0"), _FOR_A_REAL_PLANT, by_the_median_episode),
    "tanks": Group(_only("QuadrupleTank-v0"), _FOR_A_REAL_PLANT),
    "quadrotor": Group(_only("PlanarQuadrotor-v0"), _FOR_A_REAL_PLANT),
    "shares": Group(_only("OptimalExecution-v0"), _FOR_A_REAL_PLANT),
    "tracking": Group(_only("Tracking-v0"), _FOR_TRACKING),
}
ROWS = [f"{agent}/{name}" for agent in AGENTS for name in GROUPS if agent in GROUPS[name].targets]


def unseen(rows: Sequence[str], num_seeds: int) -> Rows:
    yield "row", "episodes", "runs", "figure", "median", "worst", "below zero", "met"
    for row in rows or ROWS:
        agent, name = row.split("/")
        group = GROUPS[name]
        target = group.targets[agent]
        problems = group.problems()
        flags = {"episodes": target.episodes, "num_seeds": num_seeds if len(problems) == 1 else 1}
        jobs = [Job(AGENTS[agent], own | flags, group.summarise) for own in problems]
        summaries = [summary for own in on_all_cores(jobs) for summary in own]
        verdict = target.judge(summaries)
        yield (
            row,
            f"{target.episodes:,}",
            len(summaries),
            target.figure.replace("_", " "),
            f"{verdict.median:.3f}",
            f"{verdict.worst:.3f}",
            verdict.worse_than_zero,
            "yes" if verdict.met else "NO",
        )
