"""What each of an agent's safeguards is worth: the agent without it, on the tuning problems."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym

from benchmarks.measurement import Job, on_all_cores
from benchmarks.unseen_suite import AGENTS
from ct_core import Summary
from ct_studies.output import Rows
from ct_studies.problems import PROBLEMS, Flags, plants, random_system

WEAKER = 1000  # the factor between a problem's own noise and that of "weak-noise"


def _weak_noise() -> Flags:
    flags = random_system(1)
    noise = gym.make("RandomSystem-v0", **flags["env_kwargs"]).get_wrapper_attr("exp_noise")
    flags["env_kwargs"]["exp_noise"] = (noise / WEAKER).tolist()
    return flags


_DRAWN: dict[str, Callable[[], Flags]] = {
    **{f"random-{seed}": partial(random_system, seed) for seed in (0, 43, 52, 100)},
    "weak-noise": _weak_noise,
}


class Study(NamedTuple):
    budgets: dict[str, int]  # by problem; one that is not known is a plant, if its file is given
    without: dict[str, Flags]  # by safeguard: the flags that turn it off


def _switches(*names: str) -> dict[str, Flags]:
    return {f"--no-{name.replace('_', '-')}": {name: False} for name in names}


_NO_PROBES = {"--probes 1": {"probes": 1}}
STUDIES = {
    "martingale": Study(
        {"random-start": 8000, "random-52": 3200, "weak-noise": 3200, "radial": 3200}
        | {"Tracking-v0": 6400, "ac10": 20_000},
        _switches("take_back", "adapt_pace", "forget", "dither", "restart_critic")
        | _switches("weigh_steps", "whiten")
        | _NO_PROBES,
    ),
    "model-based": Study(
        {"random-100": 6, "DoubleWell-v0": 10, "CartPoleSwingUp-v0": 6, "lah": 10},
        _switches(
            "search", "discount_runaways", "draw_models", "follow_critic", "demand_clear_gain"
        ),
    ),
    "q-learning": Study(
        {"paper": 1000, "random-0": 2000, "random-43": 2000, "weak-noise": 2000},
        _switches("caution", "weigh_steps", "cap_values", "cut_traces")
        | {"--burst-share 0": {"burst_share": 0.0}}
        | _NO_PROBES,
    ),
}


def ablation(agents: Sequence[str], folder: Path | None, usual: Flags) -> Rows:
    """Each cell is the median cost over the optimum's, or else over the zero policy's."""
    yield "agent", "problem", "episodes", "flag", "median cost", "over that of"
    known = PROBLEMS | plants(folder)
    for agent in agents or STUDIES:
        study = STUDIES[agent]
        variants: dict[str, Flags] = {"none": {}} | study.without
        for name, episodes in study.budgets.items():
            if (problem := _DRAWN[name]() if name in _DRAWN else known.get(name)) is None:
                continue
            flags = usual | problem | {"episodes": episodes}
            outcomes = on_all_cores([Job(AGENTS[agent], flags | off) for off in variants.values()])
            has_optimum = outcomes[0][0]["cost_ratio"] is not None
            for flag, summaries in zip(variants, outcomes, strict=True):
                cost = statistics.median(_cost(summary, has_optimum) for summary in summaries)
                yardstick = "the optimum" if has_optimum else "the zero policy"
                yield agent, name, f"{episodes:,}", flag, f"{cost:.4g}", yardstick


def _cost(summary: Summary, has_optimum: bool) -> float:
    if has_optimum:
        return summary["cost_ratio"] or float("inf")
    learned = summary["return"]
    zero = summary["zero_policy_return"]
    return learned / zero if learned and zero else float("inf")
