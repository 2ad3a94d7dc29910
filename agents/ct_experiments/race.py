"""The episodes and CPU time that a learner takes to come within 10% of the optimal cost."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

import ct_core
from ct_ac_martingale import AGENT, Actor, Args, Critic, rollout, update
from ct_core.loading import as_function
from ct_core.problem import make_problem
from ct_core.process import thread_limit
from ct_core.scoring import Scorer
from ct_experiments.measurement import without_a_trace
from custom_envs import Policy

GOAL = 1.1  # a cost ratio
EVALUATION_EPISODES = 100
EVALUATION_SPACING = 1.1  # a policy is scored whenever the CPU time has grown by this factor

# Yields (episodes played, policy): once when it is set up, then after each piece of training.
Progress = Generator[tuple[int, Policy], None, None]
Learner = Callable[[Args], Progress]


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


def martingale(args: Args) -> Progress:
    """The loop of `ct_ac_martingale.train`, with its logging."""
    with ct_core.Run(args, AGENT, Actor, Critic) as run:
        state_dim = run.envs.reset().shape[-1]
        policy = as_function(run.actor, state_dim, torch.device("cpu"))
        yield 0, policy
        while run.training:
            with run.next_update():
                batch = rollout(run.envs, run.actor)
                run.log(**update(run.actor, run.critic, batch, run.envs, run.args))
            yield (run.envs.update + 1) * run.args.episodes_per_update, policy


def race(learner: Learner, args: Args, cpu_cap: float) -> Finish:
    """Train one seed on one thread. Setting up and scoring are not timed."""
    scorer = Scorer(make_problem(args), args.beta, EVALUATION_EPISODES)
    seconds, scored_at, finish = 0.0, 0.0, Finish(0, 0.0, math.inf)
    with (
        without_a_trace() as folder,
        thread_limit(1),
        contextlib.closing(learner(replace(args, runs_dir=folder))) as progress,
    ):
        next(progress)
        began = time.process_time()
        for episodes, policy in progress:
            seconds += time.process_time() - began
            best = finish.best_cost_ratio
            if seconds >= min(EVALUATION_SPACING * scored_at, cpu_cap):
                cost_ratio = scorer.scored(args.seed, episodes, seconds, policy)["cost_ratio"]
                best, scored_at = min(best, cost_ratio or math.inf), seconds
            finish = Finish(episodes, seconds, best)
            if finish.reached or seconds >= cpu_cap:
                break
            began = time.process_time()
    return finish
