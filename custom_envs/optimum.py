"""The yardstick of an env as it is configured: the methods that apply, before the referee."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeGuard, TypeVar

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.constant_drift_env import ConstantDriftEnv
from custom_envs.control_affine_sde_env import ControlAffineSDEEnv
from custom_envs.interfaces import AnyEnv, ControlAffineEnv, NotPlainError, plain_system
from custom_envs.lqr_d_env import LQRdEnv
from custom_envs.merton_env import MertonEnv
from custom_envs.mixed_copies_env import MixedCopiesEnv
from custom_envs.oracles import NoOracleError, Oracle
from custom_envs.oracles.constant_drift import constant_drift_offer
from custom_envs.oracles.copies import oracle_of_copies
from custom_envs.oracles.grid import fits_a_grid, grid_offer
from custom_envs.oracles.linear import linear_offer
from custom_envs.oracles.linear_problem import Costs
from custom_envs.oracles.merton import merton_offer
from custom_envs.oracles.meter import Meter
from custom_envs.oracles.offer import Offer
from custom_envs.oracles.radial import radial_offer
from custom_envs.oracles.referee import Referee
from custom_envs.oracles.search import Search
from custom_envs.oracles.stated import check_stated, stated_offer
from custom_envs.radial_hjb_env import RadialHJBEnv
from custom_envs.random_system_env import RandomSystemEnv
from custom_envs.sde import FUNCTIONS, check_shapes, time_constant

EnvT = TypeVar("EnvT", bound=ControlAffineEnv)

# The seconds of work that each method may do, as `Meter` counts them.
GRID_SECONDS = 7.0
CONSTANT_SECONDS = 1.0
CHALLENGE_SECONDS, CHALLENGE_STARTS = 0.2, 4  # for each search that only tries to beat a claim
SEARCH_SECONDS, PLAN_SECONDS = 0.7, 3.0
POLISH_SECONDS, POLISH_SECONDS_AFTER_A_GRID = 9.0, 2.5
TOTAL_SECONDS = 15.0  # the polishing, which comes last, gets no more than is left of these


def optimal_control(env: AnyEnv, beta: float | None = None) -> Oracle:
    """Maximise J = E sum_k exp(-beta t_k) reward_k over policies of the state and the time.

    `beta` is by default the env's. The oracle's `kind` says whether it is exact, an upper bound, or
    the best known. Raises `NoOracleError`, with the reason, where there is none of these.
    """
    beta = None if beta is None else checks.number("beta", beta)
    try:
        system = plain_system(env)
    except NotPlainError as error:
        raise NoOracleError(str(error)) from None
    beta = system.problem_beta if beta is None else beta
    if system.exploration == "wiener" and system.exp_noise > 0:
        raise NoOracleError(
            "under exploration='wiener' the noise has a memory, so the state is not Markov"
        )
    check_shapes(system)
    if system.continuing:
        time_constant(system, beta)
    if _is_unchanged(system, MixedCopiesEnv):
        part = optimal_control(system.part, beta)
        return oracle_of_copies(system, part, system.copies, system.unmix)

    meter = Meter(system)
    referee = Referee(meter, beta, zero_policy_action(system, beta))
    stated = None
    if isinstance(system, ControlAffineSDEEnv):
        stated = stated_offer(system, *system.stated_optimum(beta))
        referee.offers += [stated] if stated else []
    _hear_the_methods(referee, meter, system, beta)
    if stated:
        check_stated(stated, referee, system.dt)
    return referee.decision()


@np.errstate(all="ignore")
def zero_policy_action(system: ControlAffineEnv, beta: float) -> Array:
    """`u_nominal`, or the best constant action if that had to be guessed."""
    if system.nominal_is_guessed:
        with contextlib.suppress(ValueError):  # a user's function fails on the way
            return Search(Meter(system), beta).constant_action(CONSTANT_SECONDS)
    return np.array(system.u_nominal)


def _hear_the_methods(
    referee: Referee, meter: Meter, system: ControlAffineEnv, beta: float
) -> None:
    """From the surest method to the most general, until the yardstick cannot get better."""
    has_grid, heard = fits_a_grid(system), len(referee.offers)
    if theory := _theory(system, beta):
        referee.hear(partial(theory, not has_grid))
    is_proved = any(offer.is_bound for offer in referee.offers[heard:])
    if is_proved and (not has_grid or referee.exact()):
        return

    search = Search(meter, beta)
    if has_grid:
        referee.hear(partial(search.linear_feedback, CHALLENGE_SECONDS))
        referee.hear(partial(search.plan, CHALLENGE_SECONDS, CHALLENGE_STARTS))
        referee.hear(partial(search.plan_to_goal, CHALLENGE_SECONDS))
        leader = next(iter(referee.ranking()), referee.zero)
        referee.hear(partial(grid_offer, meter, beta, GRID_SECONDS, leader.policy))
        if referee.exact():
            return
    if theory and is_proved:
        return referee.hear(partial(theory, True))

    referee.hear(partial(search.linear_feedback, SEARCH_SECONDS))
    referee.hear(partial(search.plan, SEARCH_SECONDS if has_grid else PLAN_SECONDS))
    referee.hear(partial(search.plan_to_goal, SEARCH_SECONDS))
    if np.any(system.x0_std):
        referee.hear(partial(search.plan_library, SEARCH_SECONDS))
    seconds = POLISH_SECONDS_AFTER_A_GRID if has_grid else POLISH_SECONDS
    ranking = referee.ranking()
    referee.hear(partial(search.polished, min(seconds, TOTAL_SECONDS - meter.seconds), ranking))


def _theory(system: ControlAffineEnv, beta: float) -> Callable[[bool], Offer] | None:
    """The method for a system of known form. It is told whether a slow, tight bound is wanted."""
    if _is_unchanged(system, LQRdEnv):
        steps = range(system.steps + 1 if system.functions_of_time else 1)
        by_step = (system.matrices(step * system.dt) for step in steps)
        costs = [Costs(now.Q, now.R, now.N, system.Qf, now.setpoint) for now in by_step]
        return partial(linear_offer, system, beta, costs)
    if _is_unchanged(system, RandomSystemEnv):
        return lambda _: _constructed_offer(system, beta)
    if _is_unchanged(system, ConstantDriftEnv):
        return partial(constant_drift_offer, system, beta)
    if _is_unchanged(system, RadialHJBEnv) and not system.continuing:
        return lambda _: radial_offer(system, beta, system.strength)
    if _is_unchanged(system, MertonEnv):
        return lambda _: merton_offer(system, beta, system.risk_aversion)
    return None


def _constructed_offer(system: RandomSystemEnv, beta: float) -> Offer:
    """Its cost is built for one discount rate. The claim leaves out the clip, and so is a bound."""
    offer = Offer("the construction", system.optimal_action)
    if beta != system.problem_beta:
        return offer
    return replace(offer, claim=system.optimal_return, is_bound=True, value=system.optimal_value)


def _is_unchanged(system: ControlAffineEnv, cls: type[EnvT]) -> TypeGuard[EnvT]:
    return isinstance(system, cls) and system.keeps(cls, FUNCTIONS)
