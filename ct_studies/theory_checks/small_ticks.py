"""What happens as dt falls: to a path on one Brownian motion, and to what the agents learn."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

import ct_ac_martingale
import ct_ac_model_based
import ct_q_learning
from ct_studies.output import without_a_trace
from ct_studies.theory_checks.findings import Finding, Plan, Rate
from ct_studies.time_steps import TIME_STEPS
from custom_envs.checks import Array

FINEST, COARSE = 2**-12, [2.0**-power for power in (4, 5, 6, 7)]
# An env, its keywords, a smooth policy, and the strong order of Euler's scheme there.
NOISES: dict[str, tuple[str, dict[str, Any], Any, float]] = {
    "additive noise": ("DoubleWell-v0", {}, lambda s: -s, 1.0),
    "multiplicative noise": ("Merton-v0", {}, lambda s: 2 + 0 * s, 0.5),
}

AGENTS: dict[str, tuple[Any, dict[str, Any]]] = {
    "martingale": (ct_ac_martingale, {"width": 128, "episodes": 480}),
    "q-learning": (ct_q_learning, {}),
    "model-based": (ct_ac_model_based, {"episodes": 3}),
}


def strong_errors(noise: str, paths: int, finest: float = FINEST, coarse: Any = COARSE) -> Array:
    """Each path's largest distance from the one at the finest dt, as (paths, len(coarse))."""
    env_id, keywords, policy, _ = NOISES[noise]

    def states(dt: float) -> Array:
        envs = gym.make_vec(env_id, paths, dt=dt, noise_dt=finest, integrator="euler", **keywords)
        visited = [envs.reset(seed=0)[0]]
        for _ in range(round(1 / dt)):
            visited.append(envs.step(policy(visited[-1]))[0])
        return np.array(visited[:: round(coarse[0] / dt)], float)[..., 0]

    exact = states(finest)
    return np.column_stack([np.abs(states(dt) - exact).max(axis=0) for dt in coarse])


def one_path(plan: Plan) -> Finding:
    finding = Finding()
    ((axes,),) = finding.panels("one_path", 1, 1)
    rows = finding.tables["one_path"] = [("noise", *(f"dt = {dt:g}" for dt in COARSE), "slope")]
    for noise, (*_, order) in NOISES.items():
        errors = strong_errors(noise, 32 * plan.num_seeds).reshape(plan.num_seeds, 32, -1)
        (rate := Rate(COARSE, errors.mean(axis=1))).draw(axes, noise)
        rows.append((noise, *rate.typical, rate))
        finding.between(f"{noise}: strong order", [rate.slope], order - 0.15, order + 0.15)
    axes.set(title="One Brownian path at every dt", xlabel="dt", ylabel="mean largest error")
    axes.legend(fontsize=8, title="slope", title_fontsize=8)
    return finding


def final_scores(agent: str, dt: float, seeds: int) -> Array:
    module, flags = AGENTS[agent]
    args = module.Args(
        integrator="euler", dt=dt, noise_dt=min(TIME_STEPS), num_seeds=seeds, **flags
    )
    with without_a_trace() as folder:
        results = module.train(replace(args, runs_dir=folder, score_episodes=0, eval_episodes=200))
    scores = (result.summary["score"] for result in results)
    return np.array([-np.inf if score is None else score for score in scores])


def scores_against_dt(plan: Plan) -> Finding:
    finding, seeds = Finding(), min(plan.num_seeds, 5)
    ((axes,),) = finding.panels("scores_against_dt", 1, 1)
    rows = finding.tables["scores_against_dt"] = [
        ("agent", *(f"1 - score at dt = {dt:g}" for dt in TIME_STEPS), "worst seed")
    ]
    for agent in AGENTS:
        scores = np.array([final_scores(agent, dt, seeds) for dt in TIME_STEPS])
        medians = np.median(scores, axis=1)
        (line,) = axes.plot(TIME_STEPS, medians, label=agent)
        axes.plot(TIME_STEPS, scores, ".", color=line.get_color())
        rows.append((agent, *(1 - medians), 1 - scores.min()))
        finding.at_most(f"{agent}: range of the median score over dt", np.ptp(medians), 0.02)
    axes.set(title=f"The paper's problem, {seeds} seeds", xlabel="dt", ylabel="score", xscale="log")
    axes.legend(fontsize=8)
    return finding
