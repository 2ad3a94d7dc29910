"""The best controller that a search with the true model finds, for a system of any dimension.

Candidates come from trajectory optimisation without noise, and where that is blind, from a search
among linear feedbacks with noise. They are all played in the noisy env, and the best one counts.
"""

from functools import partial

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.episodes import StepPolicy, played_for, simulate
from custom_envs.oracles.oracle import NoOracleError
from custom_envs.oracles.planner.ilqr import Follower, optimise
from custom_envs.oracles.planner.search import best_linear_feedback, open_loop_guesses
from custom_envs.oracles.played import PlayedOracle
from custom_envs.sde import CoefficientError, ControlAffineSystem, guarded

MAX_WORK = 2**24  # steps x substeps x (d + m)^3
MOST_STARTS, FINALISTS, TRIAL_PATHS = 24, 4, 128


def best_known(system: ControlAffineSystem, beta: float) -> PlayedOracle:
    """Raises `NoOracleError` if the system is too large, or no candidate keeps it finite."""
    system, size = guarded(system), system.state_dim + system.action_dim
    planned = played_for(system, beta, 3, most=4)
    if (work := planned.steps * planned.substeps * size**3) > MAX_WORK:
        raise NoOracleError(
            f"steps x substeps x (d + m)^3 is {work:.2g}, and the planner takes at most "
            f"{MAX_WORK:.2g}; give your own optimal_policy or optimal_return"
        )
    try:
        with np.errstate(all="ignore"):
            candidates = _candidates(planned, beta, int(np.clip(2**21 // work, 2, MOST_STARTS)))
            trial = played_for(system, beta, 5)
            means = [
                simulate(trial, beta, c, TRIAL_PATHS, record=False).returns.mean()
                for c in candidates
            ]
            best = candidates[np.nan_to_num(means, nan=-np.inf).argmax()]
            return PlayedOracle(system, beta, best, "every controller that the planner found")
    except CoefficientError as error:
        raise NoOracleError(f"in the planner's search, {error}") from error


def _candidates(system: ControlAffineSystem, beta: float, starts: int) -> list[StepPolicy]:
    generator, d = np.random.default_rng(0), system.state_dim
    centre = system.first_states(np.zeros((1, d)))
    guesses = open_loop_guesses(system, beta, centre.repeat(starts, axis=0), generator)
    plans = optimise(system, beta, centre.repeat(starts, axis=0), guesses, keep=FINALISTS)
    candidates: list[StepPolicy] = [partial(_idle, system.action_dim)]
    candidates += [Follower(system, plans.only([index])) for index in range(len(plans.costs))]
    if (
        system.x0_std.any()
    ):  # a plan for each of several starts, of which a path follows the nearest
        spread = system.first_states(generator.standard_normal((2 * starts, d)))
        guesses = open_loop_guesses(system, beta, spread, generator)
        candidates.append(Follower(system, optimise(system, beta, spread, guesses)))
    if system.has_exits or system.has_controlled_diffusion:
        candidates.append(best_linear_feedback(system, beta, generator))
    return candidates


def _idle(action_dim: int, state: Array, step: int) -> Array:
    return np.zeros((len(state), action_dim))
