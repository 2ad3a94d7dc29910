"""The learning curves of finite networks against the infinite-width limit's, from real runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

import ct_ac_infinite_width as limit
import ct_ac_linearized as finite
from ct_core import Result
from ct_studies.output import without_a_trace
from ct_studies.plots import style
from ct_studies.theory_checks.findings import Finding, Plan, Rate, margin
from custom_envs import optimal_control
from custom_envs.checks import Array

FIXED_RATE, FIXED_EPISODES = 1 / 32, 160  # to gradient time 5: nine tenths of the way in J


def coupled_curves(args: finite.Args) -> tuple[Array, Array]:
    """The (seeds, episodes) returns of networks, and of the limit from their start and noise."""
    with without_a_trace() as folder:
        results = finite.train(replace(args, runs_dir=folder, eval_episodes=2))
        sources = [result.folder for result in results]
        predicted = limit.train(limit.Args(init_from=sources, runs_dir=folder, eval_episodes=2))
        return _returns(results), _returns(predicted)


def independent_curves(width: int, seeds: int) -> tuple[Array, Array]:
    """The same at the default flags, where the limit draws initial functions of its own."""
    with without_a_trace() as folder:
        flags: Any = {"width": width, "num_seeds": seeds, "runs_dir": folder, "eval_episodes": 2}
        return _returns(finite.train(finite.Args(**flags))), _returns(
            limit.train(limit.Args(**flags))
        )


def gaps(real: Array, predicted: Array) -> Array:
    """The relative difference in J at each episode."""
    return np.asarray(np.abs(real / predicted - 1))


def coupled(plan: Plan) -> Finding:
    finding = Finding()
    ((left, right),) = finding.panels("coupled_curves", 1, 2)
    args = finite.Args(num_seeds=plan.num_seeds, learning_rate=FIXED_RATE, episodes=FIXED_EPISODES)
    pairs = [coupled_curves(replace(args, width=width)) for width in plan.widths]
    by_episode = np.array([gaps(*pair) for pair in pairs]).swapaxes(0, 1)  # seed, width, episode
    rate = Rate(plan.widths, by_episode.mean(axis=2))
    largest = Rate(plan.widths, by_episode.max(axis=2))
    finding.tables["coupled_gap"] = [
        ("width", "mean gap", "worst seed", "largest gap along the curve"),
        *zip(plan.widths, rate.typical, rate.worst, largest.typical, strict=True),
        ("slope", rate, None, largest),
    ]
    finding.between("coupled curves: slope of the gap", [rate.slope], -0.65, -0.35)
    finding.at_most("coupled curves: last gap", rate.typical[-1], plan.bound(0.005))
    rate.draw(right, "slope")
    right.set(title="Their gap, over seeds", xlabel="width n", ylabel="mean relative gap in J")

    times = FIXED_RATE * np.arange(1, FIXED_EPISODES + 1)
    for index, colour in ((0, "C1"), (-1, "C0")):
        real, predicted = pairs[index]
        left.plot(
            times, real[0], colour, linewidth=2.5, alpha=0.5, label=f"n = {plan.widths[index]}"
        )
        left.plot(times, predicted[0], "k", linewidth=0.6, label="limit" if index else None)
    left.set(title="One seed: same start and noise", xlabel="gradient time", ylabel="return J")
    style.cost_scale(left)
    for axes in (left, right):
        axes.legend(fontsize=8)
    return finding


def mean_curves(plan: Plan) -> Finding:
    finding, width = Finding(), min(4096, plan.max_width)
    real, predicted = independent_curves(width, plan.curve_seeds)
    times = np.arange(1, real.shape[1] + 1) / width**0.5
    means = real.mean(axis=0), predicted.mean(axis=0)
    gap = gaps(*means)
    finding.tables["independent_gap"] = [
        ("width", "seeds", "mean gap", "largest gap", "at episode"),
        (width, plan.curve_seeds, gap.mean(), gap.max(), int(gap.argmax()) + 1),
    ]
    bound = 0.05 * (100 / plan.curve_seeds) ** 0.5
    finding.at_most(
        "independent starts: largest gap of the mean curves", gap.max(), round(bound, 3)
    )
    ((axes,),) = finding.panels("theory_curve", 1, 1)
    axes.plot(times, means[0], "C0", linewidth=3.5, alpha=0.5, label=f"networks of width {width}")
    axes.plot(times, means[1], "k", linewidth=0.8, label="theory: infinite width")
    optimum = optimal_control(gym.make("LQRd-v1")).expected_return
    axes.axhline(optimum, color="0.4", linestyle="--", linewidth=0.8, label="optimum")
    axes.set(xlabel="gradient time", ylabel="discounted return J")
    style.cost_scale(axes)
    style.finish(axes, f"Means of {plan.curve_seeds} seeds, from independent initial functions")
    finding.series["theory_curve"] = [
        ("gradient time", "network", "95% margin", "limit", "95% margin"),
        *zip(times, means[0], margin(real), means[1], margin(predicted), strict=True),
    ]
    return finding


def _returns(results: Sequence[Result]) -> Array:
    return np.array([result.curves["discounted_return"] for result in results])
