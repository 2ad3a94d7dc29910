"""The yardstick of an env as it is configured: the methods that apply, before the referee."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.constant_drift_env import ConstantDriftEnv
from custom_envs.control_affine_sde_env import ControlAffineSDEEnv
from custom_envs.interfaces import AnyEnv, ControlAffineEnv, supported_system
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
from custom_envs.oracles.stated import check_stated, stated_offer
from custom_envs.radial_hjb_env import RadialHJBEnv
from custom_envs.random_system_env import RandomSystemEnv
from custom_envs.sde import (
    FUNCTIONS,
    ControlAffineSystem,
    Simulator,
    features,
    guarded,
    time_constant,
)
from custom_envs.solver import (
    MAX_SIZE,
    Controller,
    Testbed,
    best_controller,
    make_testbed,
    zero_action,
)

SUPPORTED = features.OF_PLAIN_NOISE | {features.CONTROLLED_DIFFUSION, features.MERGED}

GRID_SECONDS = 7.0  # of work, as `Meter` counts it
CHALLENGE_EFFORT = 0.15  # of the solver, where it only tries to beat a grid


def optimal_control(env: AnyEnv, beta: float | None = None) -> Oracle:
    """Maximise J = E sum_k exp(-beta t_k) reward_k over policies of the state and the time.

    `beta` is by default the env's. The oracle's `kind` says whether it is exact, an upper bound, or
    the best known. Raises `NoOracleError`, with the reason, where there is none of these.
    """
    beta = None if beta is None else checks.number("beta", beta)
    try:
        system = supported_system(env, "optimal_control", SUPPORTED)
    except ValueError as error:
        raise NoOracleError(str(error)) from None
    return _yardstick(system, system.beta if beta is None else beta)


def has_quick_yardstick(env: ControlAffineEnv) -> bool:
    """Whether a theory serves its form. That takes a moment, and the other methods seconds."""
    return _theory(env.system, env.system.beta) is not None


def _yardstick(system: ControlAffineSystem, beta: float) -> Oracle:
    if system.continuing:
        time_constant(system, beta)
    if isinstance(form := _known_form(system), MixedCopiesEnv):
        return oracle_of_copies(system, _yardstick(form.part, beta), form.copies, form.unmix)

    meter = Meter(system)
    referee = Referee(meter, beta, _zero_policy_action(system, beta))
    stated = None
    if isinstance(system.definition, ControlAffineSDEEnv):
        stated = stated_offer(system, *system.definition.stated_optimum(beta))
        referee.offers += [stated] if stated else []
    _hear_the_methods(referee, meter, system, beta)
    if stated:
        check_stated(stated, referee, system.dt)
    return referee.decision()


def zero_policy_action(env: ControlAffineEnv, beta: float) -> Array:
    """`u_nominal`, or the best constant action if that had to be guessed, and can be sought."""
    if env.simulator.features <= SUPPORTED | {features.WIENER}:
        return _zero_policy_action(env.system, beta)
    return np.array(env.u_nominal)


def _zero_policy_action(system: ControlAffineSystem, beta: float) -> Array:
    if system.nominal_is_guessed and system.state_dim + system.action_dim <= MAX_SIZE:
        return zero_action(_testbed(system, beta, CHALLENGE_EFFORT))
    return np.array(system.u_nominal)


def _testbed(system: ControlAffineSystem, beta: float, effort: float) -> Testbed:
    return make_testbed(Simulator(guarded(system)), beta, effort, np.random.default_rng(0))


def _solver_offer(system: ControlAffineSystem, beta: float, zero: Array, effort: float) -> Offer:
    testbed = _testbed(system, beta, effort)
    controller = best_controller(testbed, Controller.holding(testbed.basis, zero))
    return Offer("the solver", partial(_clipped_action, system, controller))


def _clipped_action(
    system: ControlAffineSystem, controller: Controller, state: Array, step: int
) -> Array:
    return system.clipped(controller(state, step * system.dt))


def _hear_the_methods(
    referee: Referee, meter: Meter, system: ControlAffineSystem, beta: float
) -> None:
    """From the surest method to the most general, until the yardstick cannot get better."""
    has_grid, heard = fits_a_grid(system), len(referee.offers)
    if theory := _theory(system, beta):
        referee.hear(partial(theory, not has_grid))
    is_proved = any(offer.is_bound for offer in referee.offers[heard:])
    if is_proved and (not has_grid or referee.exact()):
        return

    solver = partial(_solver_offer, system, beta, referee.zero_policy_action)
    if has_grid:
        referee.hear(partial(solver, CHALLENGE_EFFORT))
        leader = next(iter(referee.ranking()), referee.zero)
        referee.hear(partial(grid_offer, meter, beta, GRID_SECONDS, leader.policy))
        if referee.exact():
            return
    if theory and is_proved:
        return referee.hear(partial(theory, True))
    referee.hear(partial(solver, 1.0))


def _theory(system: ControlAffineSystem, beta: float) -> Callable[[bool], Offer] | None:
    """The method for a system of known form. It is told whether a slow, tight bound is wanted."""
    match form := _known_form(system):
        case LQRdEnv():
            steps = range(system.steps + 1 if system.functions_of_time else 1)
            by_step = (form.matrices(step * system.dt) for step in steps)
            costs = [Costs(now.Q, now.R, now.N, form.Qf, now.setpoint) for now in by_step]
            return partial(linear_offer, system, beta, costs)
        case RandomSystemEnv():
            return partial(_constructed_offer, form, beta)
        case ConstantDriftEnv():
            return partial(constant_drift_offer, system, beta)
        case RadialHJBEnv(strength=strength) if not system.continuing:
            return lambda _: radial_offer(system, beta, strength)
        case MertonEnv(risk_aversion=risk_aversion):
            return lambda _: merton_offer(system, beta, risk_aversion)
    return None


def _constructed_offer(form: RandomSystemEnv, beta: float, _: bool) -> Offer:
    """Its cost is built for one discount rate. The claim leaves out the clip, and so is a bound."""
    offer = Offer("the construction", form.optimal_action)
    if beta != form.problem_beta:
        return offer
    return replace(offer, claim=form.optimal_return, is_bound=True, value=form.optimal_value)


def _known_form(system: ControlAffineSystem) -> Any:
    """Its definition, if that is still the problem which its class knows."""
    holds = system.definition.still_states("has_known_form", FUNCTIONS)
    return system.definition if holds and np.isinf(system.periods).all() else None
