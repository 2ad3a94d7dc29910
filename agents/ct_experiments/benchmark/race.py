"""The episodes and CPU time that a learner takes to come within 10% of the optimal cost.

`ticks leaderboard` does this job. This module and peers.py serve programs that call them.
"""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import ct_ac_martingale
import ct_core
from ct_ac_martingale import Args
from ct_core.envs import make_problem
from ct_core.record import Scorer
from ct_core.support import thread_limit
from ct_experiments.benchmark.measurement import without_a_trace
from custom_envs import Policy

GOAL = 1.1  # a cost ratio
EVALUATION_EPISODES = 100
EVALUATION_SPACING = 1.1  # a policy is scored whenever the CPU time has grown by this factor

# A learner reports its episodes and a way to its policy: once when it is set up, and then after
# each piece of training. The report raises when the race is over.
Report = Callable[[int, Callable[[], Policy | None]], None]
Entrant = Callable[[Args, Report], None]


class _RaceOverError(Exception):
    pass


class Finish(NamedTuple):
    """Where a learner reached the goal, or else where it stopped."""

    episodes: int
    cpu_seconds: float
    best_cost_ratio: float

    @property
    def reached(self) -> bool:
        return self.best_cost_ratio <= GOAL


def median(finishes: Sequence[Finish]) -> Finish:
    """The middle seed, or the worse of two: the quick first, then the others by their cost."""
    ranked = sorted(finishes, key=lambda f: (max(f.best_cost_ratio, GOAL), f.cpu_seconds))
    return ranked[len(ranked) // 2]


def martingale(args: Args, report: Report) -> None:
    """The agent's own `train`, with its logging."""
    with ct_core.observing(lambda run: report(run.episodes, run.policy)):
        ct_ac_martingale.train(args)


def race(learner: Entrant, args: Args, cpu_cap: float) -> Finish:
    """Train one seed on one thread. Setting up and scoring are not timed."""
    problem = make_problem(args)
    scorer = Scorer(problem, problem.beta, EVALUATION_EPISODES)
    scored_at, began, finish = 0.0, None, Finish(0, 0.0, math.inf)

    def report(episodes: int, get_policy: Callable[[], Policy | None]) -> None:
        nonlocal scored_at, began, finish
        if began is not None:
            seconds, best = finish.cpu_seconds + time.process_time() - began, finish.best_cost_ratio
            if seconds >= min(EVALUATION_SPACING * scored_at, cpu_cap) and (policy := get_policy()):
                cost_ratio = scorer.scored(args.seed, episodes, seconds, policy)["cost_ratio"]
                best, scored_at = min(best, cost_ratio or math.inf), seconds
            finish = Finish(episodes, seconds, best)
            if finish.reached or seconds >= cpu_cap:
                raise _RaceOverError
        began = time.process_time()

    with without_a_trace() as folder, thread_limit(1), contextlib.suppress(_RaceOverError):
        learner(replace(args, runs_dir=folder), report)
    return finish
