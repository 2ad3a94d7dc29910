"""The band in which the flow expects the seeds, against real networks."""

import numpy as np

from ct_core import Result
from ct_studies.plots import style
from ct_studies.prediction import predicted_band
from ct_studies.theory_checks.findings import Finding, Plan
from ct_studies.theory_checks.flow import Case, Returns, tabulated, trained
from custom_envs.checks import Array

WIDTH = 4096
FEWEST_STARTS = 19  # for a band of 90%
MOMENTS = 0, 1, 2, 4, 8, 16  # of the snapshots
_ALGORITHM_1 = Case("ct_ac_linearized", {}, 4, 0, snapshots=17, episodes=1024)
_GRADIENT = _ALGORITHM_1._replace(
    agent="ct_ac_gradient", flags={"env_id": "ModulatedGain-v0", "alpha_actor": 10}
)
# Each with the gradient time up to which the start rules the spread.
CASES = {
    "Algorithm 1, the paper's problem": (_ALGORITHM_1, 0.5),
    "gradient, ModulatedGain-v0": (_GRADIENT, 2.0),
}


def band(plan: Plan) -> Finding:
    finding = Finding()
    width = min(WIDTH, plan.max_width)
    (panels,) = finding.panels("band", 1, len(CASES))
    rows = finding.tables["band"] = [
        ("case", "gradient time", "share held", "band's width / J", "networks'", "the limit's")
    ]
    for (name, (case, early)), axes in zip(CASES.items(), panels, strict=True):
        with trained(case, width, plan.curve_seeds) as runs:
            times = np.array([runs[0].snapshots[index].gradient_time for index in MOMENTS])
            low, high = predicted_band(runs[0], times, max(plan.curve_seeds, FEWEST_STARTS))
            returns = _returns(runs, case.episodes)
        of_the_limit = [None] * len(times)
        if case.agent == "ct_ac_linearized":
            # It has the updates' noise, but no kernel of its own.
            limit = case._replace(agent="ct_ac_infinite_width")
            with trained(limit, width, plan.curve_seeds) as runs:
                of_the_limit = _spread(_returns(runs, case.episodes)).tolist()
        shares = ((low <= returns) & (returns <= high)).mean(axis=0)
        widths = (high - low) / np.abs(np.median(returns, axis=0))
        by_time = zip(times, shares, widths, _spread(returns), of_the_limit, strict=True)
        rows += [(name, *figures) for figures in by_time]
        claim = f"band, {name}: share held up to the gradient time {early:g}"
        finding.between(claim, shares[times <= early].tolist(), 0.8, 0.97)

        axes.fill_between(times, low, high, color="0.85", label="the flow's 90% band")
        axes.plot(np.tile(times, len(returns)), returns.ravel(), ".", label=f"width {width}")
        axes.set(xlabel="gradient time", ylabel="return J")
        style.choose_scale(axes, "auto", "return")
        style.finish(axes, name)
    return finding


def _returns(runs: list[Result], episodes: int) -> Array:
    """(seeds, moments)."""
    returns = Returns(runs[0].problem(), episodes)
    policies = ([tabulated(run.snapshots[index].policy) for index in MOMENTS] for run in runs)
    return np.array([returns.of(own) for own in policies])


def _spread(returns: Array) -> Array:
    """The width of the middle 90% of the seeds, as a share of their median."""
    low, median, high = np.quantile(returns, [0.05, 0.5, 0.95], axis=0)
    return np.asarray((high - low) / np.abs(median))
