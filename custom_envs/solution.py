"""`solve`: the best policy that can be found from an env's equations."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import AnyEnv, plain_env
from custom_envs.sde import (
    ControlAffineSystem,
    ProblemWarning,
    Simulator,
    guarded,
    time_constant,
)
from custom_envs.sde.coefficients import why_not_finite
from custom_envs.sde.real_plant import Limits, exceeds_risk
from custom_envs.sde.simulation import WHOLE_RETURN
from custom_envs.solver import (
    MAX_EFFORT,
    Controller,
    Testbed,
    breaches,
    check_solvable,
    lead_of,
    make_testbed,
    safest_controller,
    zero_action,
)
from custom_envs.solver.testbed import OVERFLOW

LAST_TRIAL_SHARE = 0.02  # of the work
FIRST_LOOK, MOST_PATHS = 16, 1024  # a zero policy that loses all of the first need play no more
LAST_TRIAL_STEPS = 20_000  # a longer episode is played on a coarser clock


@dataclass(frozen=True)
class Solution:
    """A policy, and what it earns.

    Attributes:
        expected_return: Its mean discounted return on fresh episodes.
        standard_error: Of that mean.
        controller: The policy's features and weights.
        bounds: The lowest and the highest action, (2, m).
        breach_share: The share of its episodes that break a limit, if there are limits.
    """

    expected_return: float
    standard_error: float
    controller: Controller
    bounds: Array
    breach_share: float | None

    def policy(self, observations: ArrayLike, t: ArrayLike) -> Array:
        """The actions (N, m), within the clip, for observations (N, d) at one time or (N,)."""
        seen, times = checks.states_and_times(observations, t, len(self.controller.basis.origin))
        return self.controller.row_by_row(seen, times).clip(*self.bounds)


def solve(
    env: AnyEnv,
    effort: float = 1,
    seed: int = 0,
    *,
    beta: float | None = None,
    progress: Callable[[float], None] | None = None,
) -> Solution:
    """Maximise J = E sum_k exp(-beta t_k) reward_k over policies of the observation and the time.

    The policy need not be the optimum. It is never worse than the zero policy, unless that breaks
    the limits. If it cannot keep them itself, there is a warning. `effort` multiplies the budget of
    work, and `progress` is told the share of it that has been spent. `beta` is by default the
    env's. Raises a ValueError if the return is unbounded or a function fails.
    """
    if (effort := checks.number("effort", effort, positive=True)) > MAX_EFFORT:
        raise ValueError(f"effort must be at most {MAX_EFFORT}, got {effort:g}")
    rng = np.random.default_rng(checks.integer("seed", seed, 0))
    simulator = plain_env(env).simulator
    check_solvable(simulator)
    system = simulator.system
    beta = system.beta if beta is None else checks.number("beta", beta)
    if system.continuing:
        time_constant(system, beta)
    return _solution(simulator.with_system(guarded(system)), beta, effort, rng, progress)


@np.errstate(all="ignore")
def _solution(
    simulator: Simulator,
    beta: float,
    effort: float,
    rng: np.random.Generator,
    progress: Callable[[float], None] | None,
) -> Solution:
    system = simulator.system
    testbed = make_testbed(simulator, beta, effort, rng, progress)
    zero = Controller.holding(testbed.basis, zero_action(testbed))
    found = safest_controller(testbed, zero)
    limits = simulator.part(Limits)

    duration = WHOLE_RETURN / beta if system.continuing else system.steps * system.dt
    judge = testbed.on_clock(LAST_TRIAL_STEPS, duration)
    count = judge.paths_within(LAST_TRIAL_SHARE * judge.budget.total, 32, MOST_PATHS)
    finalists = [found]
    returns = judge.compare(finalists, count, record=False).returns
    if found is not zero and limits is None:
        idle, own = judge.compare([zero, found], FIRST_LOOK, record=False).returns
        if not ((own > idle).all() and returns.mean() > idle.mean()):
            finalists = [zero, found]
            returns = judge.compare(finalists, 2 * count, record=False).returns
    means, errors = lead_of(returns)
    winner = int(means.argmax())
    if (returns[winner] == OVERFLOW).any():
        raise ValueError(f"no policy that was tried has a finite return: {_fault(system)}")
    bounds = np.array([judge.low, judge.high])
    share = None if limits is None else _breach_share(testbed, limits, found)
    return Solution(float(means[winner]), float(errors[winner]), finalists[winner], bounds, share)


def _breach_share(testbed: Testbed, limits: Limits, controller: Controller) -> float:
    has_broken = breaches(testbed, limits, controller)
    if exceeds_risk(has_broken, limits.risk):
        warnings.warn(
            f"the solver cannot keep the limits: its safest policy breaks one in "
            f"{has_broken.mean():.1%} of the episodes, and the risk is {limits.risk:.1%}",
            ProblemWarning,
            stacklevel=5,
        )
    return float(has_broken.mean())


def _fault(system: ControlAffineSystem) -> str:
    start = system.x0_mean
    return why_not_finite(system, start, system.u_nominal, start, system.time_of(0))
