"""What happens to a path on one Brownian motion as dt falls."""

from typing import Any

import gymnasium as gym
import numpy as np

from ct_studies.theory_checks.findings import Finding, Plan, Rate
from custom_envs.checks import Array

FINEST, COARSE = 2**-12, [2.0**-power for power in (4, 5, 6, 7)]
# An env, its keywords, a smooth policy, and the strong order of Euler's scheme there.
NOISES: dict[str, tuple[str, dict[str, Any], Any, float]] = {
    "additive noise": ("DoubleWell-v0", {}, lambda s: -s, 1.0),
    "multiplicative noise": ("Merton-v0", {}, lambda s: 2 + 0 * s, 0.5),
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
