"""TD3 on Gymnasium's envs: the return that a CPU time buys, alone and beside the peers'."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.measurement import Job, on_all_cores
from ct_peers.zoo import PUBLISHED
from ct_studies.leaderboard.suite import ENTRIES, MOST_EPISODES, PEERS
from ct_studies.output import Rows
from ct_studies.problems import Flags

LEAD = 5  # TD3 should need only a fifth of the best peer's time
KEPT_SHARE = 0.8  # of the reward per step, at a fifth of the time step
SIMULATED_EPISODES = 80  # of 50 s each, in that comparison


class Goal(NamedTuple):
    seconds: float
    least_return: float
    has_rivals: bool = False


GOALS = {
    "HalfCheetah-v5": Goal(300, 6000, has_rivals=True),
    "Hopper-v5": Goal(300, 2500, has_rivals=True),
    "Walker2d-v5": Goal(300, 2500, has_rivals=True),
    "Swimmer-v5": Goal(300, 150),
    "Reacher-v5": Goal(120, -5),
    "Pendulum-v1": Goal(5, -200),
    "MountainCarContinuous-v0": Goal(60, 90),
}
ROWS = (*GOALS, "frame-skip")


def race(rows: Sequence[str], num_seeds: int, with_rivals: bool) -> Rows:
    yield "env", "agent", "budget", "median", "each seed", "goal", "met"
    for row in rows or ROWS:
        if row == "frame-skip":
            yield from _frame_skip(num_seeds)
            continue
        goal = GOALS[row]
        flags = ENTRIES[row].flags | {"cpu_limit": goal.seconds}
        own = _returns("ct_td3", flags, num_seeds)
        yield _row(row, "ct_td3", f"{goal.seconds:g} s", own, goal.least_return)
        if with_rivals and goal.has_rivals:
            yield from _rivals(row, flags, num_seeds)


def _rivals(env_id: str, flags: Flags, num_seeds: int) -> Rows:
    """One seed of each peer with each of its settings, and then TD3 in a share of that time."""
    settings = {peer: (peer, flags) for peer in PEERS}
    settings |= {f"{peer} (Zoo)": (peer, flags | PUBLISHED[peer][env_id]) for peer in PEERS}
    returns = _of_jobs([_job(*own, seed=1) for own in settings.values()])
    for label, value in zip(settings, returns, strict=True):
        yield _row(env_id, label, f"{flags['cpu_limit']:g} s", [value])
    seconds = flags["cpu_limit"] / LEAD
    early = _returns("ct_td3", flags | {"cpu_limit": seconds}, num_seeds)
    yield _row(env_id, "ct_td3", f"{seconds:g} s", early, max(returns))


def _frame_skip(num_seeds: int) -> Rows:
    """The mean reward of a step, at the usual time step and at a fifth of it."""
    goal = None
    for frame_skip, steps in ((5, 1000), (1, 5000)):
        keywords = {"frame_skip": frame_skip, "max_episode_steps": steps}
        flags = {"env_id": "HalfCheetah-v5", "env_kwargs": keywords, "episodes": SIMULATED_EPISODES}
        means = [value / steps for value in _returns("ct_td3", flags, num_seeds)]
        yield _row(f"{frame_skip=}", "ct_td3", f"{SIMULATED_EPISODES} episodes", means, goal)
        goal = KEPT_SHARE * statistics.median(means)


def _job(agent: str, flags: Flags, seed: int) -> Job:
    return Job(agent, {"episodes": MOST_EPISODES, "eval_episodes": 20, "seed": seed} | flags)


def _returns(agent: str, flags: Flags, num_seeds: int) -> list[float]:
    return _of_jobs([_job(agent, flags, seed) for seed in range(1, num_seeds + 1)])


def _of_jobs(jobs: list[Job]) -> list[float]:
    returns = (summary["undiscounted_return"] for (summary,) in on_all_cores(jobs))
    return [-math.inf if value is None else value for value in returns]


def _row(
    env: str, agent: str, budget: str, values: list[float], goal: float | None = None
) -> Sequence[object]:
    median = statistics.median(values)
    verdict = ("", "") if goal is None else (f"{goal:.4g}", "yes" if median >= goal else "NO")
    return env, agent, budget, f"{median:.4g}", " ".join(f"{x:.4g}" for x in values), *verdict
