"""The flow's predictions against real networks that start from the same function."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

import ct_core
from ct_core.envs import Problem
from ct_core.storage import import_agent
from ct_studies.episodes import states_and_actions
from ct_studies.output import without_a_trace
from ct_studies.plots import style
from ct_studies.prediction import predicted_flow
from ct_studies.problems import PROBLEMS, Flags
from ct_studies.theory_checks.findings import Finding, Plan, Rate
from ct_theory import Flow
from custom_envs import Policy, optimal_control
from custom_envs.checks import Array
from custom_envs.interfaces import SameEpisodes, plain_env

WIDTHS = 2**6, 2**10, 2**14
TABLE = np.linspace(-8, 8, 4001)  # states at which an actor of one state is tabulated
LAW_STRIDE = 5  # the law is compared at one in so many steps and snapshots


class Case(NamedTuple):
    agent: str
    flags: Flags
    gradient_time: float
    bound: float  # of the mean relative gap in J
    snapshots: int = 21
    episodes: int = 8192  # on which a snapshot's J is measured
    seeds: int = 4


def _gradient(problem: str, alpha: float, **flags: object) -> tuple[str, Flags]:
    return "ct_ac_gradient", PROBLEMS[problem] | {"alpha_actor": alpha, **flags}


CASES = {
    "Algorithm 1, the paper's problem": Case("ct_ac_linearized", {}, 10, 0.01),
    "gradient, ModulatedGain-v0": Case(*_gradient("ModulatedGain-v0", 10), 10, 0.01),
    # Its first episodes run away, so a batch of 8 is mostly noise.
    "gradient, ConverseHJB-v0": Case(
        *_gradient("ConverseHJB-v0", 0.25, batch_size=64), 5, 0.03, 9, 2048, 2
    ),
    "gradient, four states": Case(*_gradient("coupled-1", 4), 5, 0.03, 9, 2048, 2),
}
DEEP = Case(*_gradient("ModulatedGain-v0", 10, activation="relu", depth=2), 4, 0.05, 17, seeds=3)


class Comparison(NamedTuple):
    """Of one run. Each array has an entry for each snapshot that it covers."""

    flow: Flow
    returns: Array
    law_distances: Array  # the largest Kolmogorov distance over the episode; one state only

    @property
    def gap(self) -> float:
        """The relative gap in J, as a mean over gradient time."""
        gaps = np.abs(self.flow.returns / self.returns - 1)
        times = self.flow.gradient_times
        return float(np.trapezoid(gaps, times) / times[-1])


@contextlib.contextmanager
def trained(case: Case, width: int, seeds: int) -> Iterator[list[ct_core.Result]]:
    agent = import_agent(case.agent)
    updates = round(case.gradient_time * width**0.5)
    with without_a_trace() as folder:
        args = agent.Args(
            **case.flags,
            width=width,
            num_seeds=seeds,
            episodes=updates * agent.Args(**case.flags).episodes_per_update,
            snapshots=case.snapshots,
            runs_dir=folder,
            eval_episodes=2,
            score_episodes=0,
        )
        yield agent.train(args)


class Returns:
    """Measures a network's J from its own episodes."""

    def __init__(self, problem: Problem, count: int) -> None:
        self._episodes = SameEpisodes(problem.env, problem.beta, count, 0)
        self._regressors = np.column_stack([np.ones(count), _lucks(problem, self._episodes, count)])

    def of(self, policies: Sequence[Policy]) -> Array:
        returns = np.transpose([self._episodes.evaluate(own).returns for own in policies])
        return np.asarray(np.linalg.lstsq(self._regressors, returns)[0][0])


def comparisons(case: Case, width: int, seeds: int) -> list[Comparison]:
    with trained(case, width, seeds) as runs:
        return list(_compare(runs, case.episodes))


def _compare(runs: Sequence[ct_core.Result], count: int) -> Iterator[Comparison]:
    problem = runs[0].problem()
    returns = Returns(problem, count)
    for run in runs:
        flow = predicted_flow(run)
        policies: list[Policy] = [snapshot.policy for snapshot in run.snapshots]
        distances = []
        if problem.sizes == (1, 1):
            policies = list(map(tabulated, policies))
            moments = zip(policies[::LAW_STRIDE], flow.gradient_times[::LAW_STRIDE], strict=True)
            for policy, moment in moments:
                states = states_and_actions(problem, policy, count)[0][..., 0]
                distances.append(law_distance(flow, moment, states))
        yield Comparison(flow, returns.of(policies), np.array(distances))


def _lucks(problem: Problem, episodes: SameEpisodes, count: int) -> Array:
    """(count, k) control variates, of mean 0: the oracle's luck, and moments of a random start."""
    oracle = optimal_control(problem.env)
    lucks = [episodes.evaluate(oracle.policy).returns - oracle.expected_return]
    system = plain_env(problem.env).system
    if system.x0_std.all():
        starts = states_and_actions(problem, oracle.policy, count)[0][:, 0]
        z = (starts - system.x0_mean) / system.x0_std
        pairs = itertools.combinations_with_replacement(range(system.state_dim), 2)
        lucks += [*z.T, *(z[:, i] * z[:, j] - (i == j) for i, j in pairs)]
    return np.column_stack(lucks)


def tabulated(policy: Policy) -> Policy:
    """A wide network would take seconds for so many episodes."""
    actions = np.ravel(policy(TABLE[:, None], 0.0))
    return lambda states, _: np.interp(states, TABLE, actions)


def law_distance(flow: Flow, gradient_time: float, states: Array) -> float:
    """The largest Kolmogorov distance to (episodes, steps) `states`, after the start."""
    steps = range(1, states.shape[1], LAW_STRIDE)
    laws = {step: flow.law(gradient_time, flow.times[step]) for step in steps}
    return float(max(stats.ks_1samp(states[:, k], law.cdf).statistic for k, law in laws.items()))


def flow(plan: Plan) -> Finding:
    finding = Finding()
    widths = sorted({min(width, plan.widths[-1]) for width in WIDTHS})
    allowance = (WIDTHS[-1] / widths[-1]) ** 0.5
    gaps = finding.tables["flow_gap"] = [
        ("case", *(f"gap at width {width}" for width in widths), "worst seed", "slope")
    ]
    laws = finding.tables["flow_law"] = [
        ("case", *(f"distance at width {width}" for width in widths), "largest")
    ]
    panels = finding.panels("flow", 2, len(CASES))
    for (name, case), (above, below) in zip(CASES.items(), panels.T, strict=True):
        seeds = min(plan.num_seeds, case.seeds)
        by_width = [comparisons(case, width, seeds) for width in widths]
        rate = Rate(widths, np.transpose([[own.gap for own in runs] for runs in by_width]))
        gaps.append((name, *rate.typical, rate.worst[-1], rate))
        finding.at_most(f"flow, {name}: gap in J", rate.typical[-1], case.bound * allowance)
        finding.at_most(f"flow, {name}: slope of the gap in the width", rate.slope, -0.1)
        distances = np.array([[own.law_distances for own in runs] for runs in by_width])
        if distances.size:
            means = distances.mean(axis=(1, 2))
            laws.append((name, *means, distances[-1].max()))
            finding.at_most(f"flow, {name}: distance of the law", means[-1], 0.05 * allowance)
        _draw_returns(above, name, by_width[-1][0], widths[-1])
        rate.draw(below, "slope")
        below.set(xlabel="width n", ylabel="mean relative gap in J")
        below.legend(fontsize=8)
    return finding


def deep_flow(plan: Plan) -> Finding:
    finding = Finding()
    width = min(1024, plan.widths[-1])
    runs = comparisons(DEEP, width, min(plan.num_seeds, DEEP.seeds))
    gaps = [run.gap for run in runs]
    finding.tables["deep_flow"] = [("seed", "mean gap in J"), *enumerate(gaps, start=1)]
    finding.at_most("flow, ReLU at depth 2: gap in J of the worst seed", max(gaps), DEEP.bound)
    ((axes,),) = finding.panels("deep_flow", 1, 1)
    _draw_returns(axes, "ReLU at depth 2, ModulatedGain-v0", runs[0], width)
    return finding


def _draw_returns(axes: Axes, title: str, run: Comparison, width: int) -> None:
    times = run.flow.gradient_times
    fine = np.linspace(0, times[-1], 200)
    axes.plot(times, run.returns, "o", markersize=4, label=f"a network of width {width}")
    axes.plot(fine, run.flow.returns_at(fine), "k", linewidth=0.8, label="the flow")
    axes.set(xlabel="gradient time", ylabel="return J")
    style.choose_scale(axes, "auto", "return")
    style.finish(axes, title)
