"""`solve`: the best policy that can be found from an env's equations."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import AnyEnv, plain_env
from custom_envs.sde import ControlAffineSystem, Simulator, features, guarded, time_constant
from custom_envs.sde.coefficients import why_not_finite
from custom_envs.sde.simulation import WHOLE_RETURN
from custom_envs.solver import (
    MAX_EFFORT,
    Controller,
    best_controller,
    check_size,
    lead_of,
    make_testbed,
    zero_action,
)
from custom_envs.solver.testbed import OVERFLOW

SUPPORTED = features.OF_PLAIN_NOISE | {
    features.CONTROLLED_DIFFUSION,
    features.MERGED,
    features.WIENER,
}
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
    """

    expected_return: float
    standard_error: float
    controller: Controller
    bounds: Array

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

    The policy is never worse than the zero policy, and need not be the optimum. `effort` multiplies
    the budget of work, and `progress` is told the share of it that has been spent. `beta` is by
    default the env's. Raises a ValueError if the return is unbounded or a function fails.
    """
    if (effort := checks.number("effort", effort, positive=True)) > MAX_EFFORT:
        raise ValueError(f"effort must be at most {MAX_EFFORT}, got {effort:g}")
    rng = np.random.default_rng(checks.integer("seed", seed, 0))
    simulator = solvable(env)
    system = simulator.system
    beta = system.beta if beta is None else checks.number("beta", beta)
    if system.continuing:
        time_constant(system, beta)
    return _solution(simulator.with_system(guarded(system)), beta, effort, rng, progress)


def solvable(env: AnyEnv) -> Simulator:
    """The env's simulator, or a ValueError that says why the solver does not take it."""
    simulator = plain_env(env).simulator
    features.refuse_unsupported(simulator.features, SUPPORTED, "solve")
    check_size(simulator)
    return simulator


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
    finalists = [zero, best_controller(testbed, zero)]

    duration = WHOLE_RETURN / beta if system.continuing else system.steps * system.dt
    judge = testbed.on_clock(LAST_TRIAL_STEPS, duration)
    count = judge.paths_within(LAST_TRIAL_SHARE * judge.budget.total, 32, MOST_PATHS)
    idle, found = judge.compare(finalists, FIRST_LOOK, record=False).returns
    returns = judge.compare(finalists[1:], count, record=False).returns
    if (found > idle).all() and returns.mean() > idle.mean():
        del finalists[0]
    elif finalists[1] is not zero:
        returns = judge.compare(finalists, 2 * count, record=False).returns
    means, errors = lead_of(returns)
    winner = int(means.argmax())
    if (returns[winner] == OVERFLOW).any():
        raise ValueError(f"no policy that was tried has a finite return: {_fault(system)}")
    bounds = np.array([judge.low, judge.high])
    return Solution(float(means[winner]), float(errors[winner]), finalists[winner], bounds)


def _fault(system: ControlAffineSystem) -> str:
    start = system.x0_mean
    return why_not_finite(system, start, system.u_nominal, start, system.time_of(0))
