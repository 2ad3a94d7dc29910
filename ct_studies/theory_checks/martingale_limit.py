"""The martingale agent's learning curve against that of its infinite-width limit."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

import ct_ac_martingale as agent
import ct_core
from ct_studies.output import without_a_trace
from ct_studies.theory_checks.findings import Finding, Plan, Rate, relative_error
from custom_envs.checks import Array

UPDATES = 50
CLAIMED_UPDATES = 15  # after these, its safeguards have amplified any difference
WIDEST = 4096
NUDGE = 1e-4
PROBLEMS = ("LQRd-v1", "StochasticPendulum-v0")


def first_returns(args: agent.Args, updates: int) -> Array:
    """The (seeds, updates) returns of the first updates after the probes, in a usual run."""
    returns = []

    def note(run: ct_core.Run[Any]) -> None:
        if run.episodes > run.args.probes * run.args.episodes_per_update:
            returns.append(run.envs.returns(run.args.beta))
        if len(returns) == updates:
            raise InterruptedError

    with (
        without_a_trace() as folder,
        ct_core.observing(note),
        contextlib.suppress(InterruptedError),
    ):
        agent.train(replace(args, runs_dir=folder, score_episodes=0, eval_episodes=2))
    return np.transpose(returns)


def martingale_limit(plan: Plan) -> Finding:
    finding, widths = Finding(), [width for width in plan.widths if width <= WIDEST]
    rows = finding.tables["martingale_limit"] = [
        ("env", "updates", *(f"gap at width {width}" for width in widths), "slope", "nudged")
    ]
    panels = finding.panels("martingale_limit", len(PROBLEMS), 2)
    for env_id, (left, right) in zip(PROBLEMS, panels, strict=True):
        args = agent.Args(env_id=env_id, integrator="euler", num_seeds=min(plan.num_seeds, 8))
        limit = first_returns(replace(args, infinite_width=True), UPDATES)
        # How far the limit departs from itself tells how much the updates amplify any error.
        nudged = replace(args, infinite_width=True, critic_step=args.critic_step * (1 + NUDGE))
        itself = first_returns(nudged, UPDATES)
        curves = np.stack([first_returns(replace(args, width=n), UPDATES) for n in widths], axis=1)
        for updates in (5, CLAIMED_UPDATES, UPDATES):
            rate = Rate(widths, relative_error(curves[..., :updates], limit[:, None, :updates]))
            rate.draw(right, f"first {updates} updates")
            own_gaps = relative_error(itself[:, :updates], limit[:, :updates])
            rows.append((env_id, updates, *rate.typical, rate, np.median(own_gaps)))
            if updates == CLAIMED_UPDATES:
                claim = f"martingale limit, {env_id}, {updates} updates"
                finding.at_most(f"{claim}: slope of the gap", rate.slope, -0.1)
                bound = 0.01 * (WIDEST / widths[-1]) ** 0.5
                finding.at_most(f"{claim}: last gap", rate.typical[-1], bound)
        for index in (0, -1):
            left.plot(curves[0, index], linewidth=2.5, alpha=0.5, label=f"n = {widths[index]}")
        left.plot(limit[0], "k", linewidth=0.8, label="limit")
        left.set(title=f"{env_id}: one seed", xlabel="update", ylabel="return J")
        right.set(title="The gap, over seeds", xlabel="width n", ylabel="relative gap in J")
        for axes in (left, right):
            axes.legend(fontsize=7)
    return finding
