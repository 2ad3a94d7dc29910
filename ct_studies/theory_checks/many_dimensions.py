"""The one-step law for several states and actions, against the agent's own step."""

import math
from typing import Any

import numpy as np

import ct_ac_linearized as agent
from ct_studies.theory_checks.findings import Finding, Plan, Rate, relative_error
from ct_studies.theory_checks.one_step import LABELS, NAMES
from ct_studies.theory_checks.real_step import RealStep
from ct_theory import MultivariateOneStepLaw, Variables
from custom_envs.checks import Array

_COUPLED = {
    "A": [[-0.5, 1, 0, 0.3], [-1, -0.2, 0.5, 0], [0.2, 0, 0.1, 1], [0, -0.4, -1, -0.3]],
    "B": [[1, 0], [0.5, -1], [0, 0.7], [-0.3, 1]],
    "x0_mean": [1, -0.5, 0.8, 0.3],
}
PROBLEMS: dict[str, dict[str, Any]] = {
    "coupled, d = 4, m = 2": {"env_kwargs": _COUPLED, "integrator": "euler"},
    "StochasticPendulum-v0": {"env_id": "StochasticPendulum-v0", "integrator": "euler"},
}


def second_step(args: agent.Args) -> RealStep:
    """The first has moved the networks away from D = 0."""
    (first,) = RealStep.after_training(args, gradient_time=0)
    return first.next()


def errors(predicted: Variables, real: Variables) -> Array:
    return np.array(
        [relative_error(a.ravel(), b.ravel()) for a, b in zip(predicted, real, strict=True)]
    )


def many_dimensions(plan: Plan) -> Finding:
    finding = Finding()
    rows = finding.tables["many_dimensions"] = [
        ("problem", "variable", "slope", "error at the last width", "worst seed")
    ]
    (panels,) = finding.panels("many_dimensions", 1, len(PROBLEMS), sharey=True)
    for (problem, flags), axes in zip(PROBLEMS.items(), panels, strict=True):
        measured = np.empty((len(NAMES), plan.num_seeds, len(plan.widths)))
        for seed, column in np.ndindex(measured.shape[1:]):
            width = plan.widths[column]
            rate = plan.step / math.sqrt(width)
            step = second_step(agent.Args(seed=seed + 1, width=width, learning_rate=rate, **flags))
            predicted = step.law(MultivariateOneStepLaw).same_noise()
            measured[:, seed, column] = errors(predicted, step.same_noise)
        rates = [Rate(plan.widths, by_seed) for by_seed in measured]
        for name, label, fitted in zip(NAMES, LABELS, rates, strict=True):
            rows.append((problem, name, fitted, fitted.typical[-1], fitted.worst[-1]))
            fitted.draw(axes, label)
        axes.set(title=problem, xlabel="width n", ylabel="relative error")
        axes.legend(fontsize=7, title="slope", title_fontsize=7)
        finding.between(f"{problem}: slopes", [fitted.slope for fitted in rates], -0.65, -0.35)
        last = max(fitted.typical[-1] for fitted in rates)
        finding.at_most(f"{problem}: last errors", last, plan.bound(0.02))
    return finding
