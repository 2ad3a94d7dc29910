"""The yardstick of an env as it is configured: the methods that apply, before the referee."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.constant_drift_env import ConstantDriftEnv
from custom_envs.control_affine_sde_env import ControlAffineSDEEnv
from custom_envs.interfaces import AnyEnv, ControlAffineEnv, plain_env
from custom_envs.lqr_d_env import LQRdEnv
from custom_envs.merton_env import MertonEnv
from custom_envs.mixed_copies_env import MixedCopiesEnv
from custom_envs.oracles import NoOracleError, Oracle, lqg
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
from custom_envs.sde.real_plant import InView
from custom_envs.solver import (
    Controller,
    Testbed,
    check_solvable,
    make_testbed,
    safest_controller,
    zero_action,
)

SUPPORTED = features.OF_PLAIN_NOISE | features.OF_REAL_PLANTS
SUPPORTED |= {features.CONTROLLED_DIFFUSION, features.MERGED}

GRID_SECONDS = 7.0  # of work, as `Meter` counts it
CHALLENGE_EFFORT = 0.15  # of the solver, where it only tries to beat a grid
IN_VIEW_EFFORT = 0.5  # likewise, for the figure with the whole state in view


def optimal_control(env: AnyEnv, beta: float | None = None) -> Oracle:
    """Maximise J = E sum_k exp(-beta t_k) reward_k over policies of what is observed and the time.

    `beta` is by default the env's. The oracle's `kind` says whether it is exact, an upper bound, or
    the best known. Raises `NoOracleError`, with the reason, where there is none of these.
    """
    beta = None if beta is None else checks.number("beta", beta)
    try:
        simulator = plain_env(env).simulator
        features.refuse_unsupported(simulator.features, SUPPORTED, "optimal_control")
    except ValueError as error:
        raise NoOracleError(str(error)) from None
    return _yardstick(simulator, simulator.system.beta if beta is None else beta)


def has_quick_yardstick(env: ControlAffineEnv) -> bool:
    """Whether a theory serves its form. That takes a moment, and the other methods seconds."""
    if env.simulator.features & features.OF_REAL_PLANTS:
        return False
    return _theory(env.system, env.system.beta) is not None


def _yardstick(simulator: Simulator, beta: float) -> Oracle:
    system = simulator.system
    if system.continuing:
        time_constant(system, beta)
    if simulator.features & features.OF_REAL_PLANTS:
        return _of_a_real_plant(simulator, beta)
    if isinstance(form := _known_form(system), MixedCopiesEnv):
        part = _yardstick(Simulator(form.part), beta)
        return oracle_of_copies(simulator, part, form.copies, form.unmix)

    meter = Meter(simulator)
    referee = Referee(meter, beta, _zero_policy_action(simulator, beta))
    stated = None
    if isinstance(system.definition, ControlAffineSDEEnv):
        stated = stated_offer(system, *system.definition.stated_optimum(beta))
        referee.offers += [stated] if stated else []
    _hear_the_methods(referee, meter, system, beta)
    if stated:
        check_stated(stated, referee, system.dt)
    return referee.decision()


def _of_a_real_plant(simulator: Simulator, beta: float) -> Oracle:
    """The LQG controller where that is optimal, and else the better of it and the solver's."""
    zero = _zero_policy_action(simulator, beta)
    referee = Referee(Meter(simulator), beta, zero)
    form = _known_form(simulator.system)
    if isinstance(form, LQRdEnv) and lqg.is_linear(simulator):
        referee.hear(partial(lqg.lqg_offer, simulator, beta, _costs(simulator.system, form)))
    if (oracle := referee.exact()) is None:
        # A claim that breaks the limits is a bound, but one too loose to score by.
        referee.offers[1:] = [Offer(own.name, own.policy) for own in referee.offers[1:]]
        referee.hear(partial(_solver_offer, simulator, beta, zero, 1.0))
        oracle = referee.decision()
    if simulator.features & features.HIDING and oracle.whole_state_return is None:
        oracle.whole_state_return = _return_in_view(simulator, beta, zero, oracle)
    return oracle


def _return_in_view(simulator: Simulator, beta: float, zero: Array, oracle: Oracle) -> float | None:
    """Whoever sees everything could also follow the yardstick, and so earns no less."""
    view = InView(simulator)
    referee = Referee(Meter(view), beta, zero)
    referee.hear(partial(_solver_offer, view, beta, zero, IN_VIEW_EFFORT))
    try:
        return max(referee.decision().expected_return, oracle.expected_return)
    except NoOracleError:
        return None


def zero_policy_action(env: ControlAffineEnv, beta: float) -> Array:
    """`u_nominal`, or the best constant action if that had to be guessed, and can be sought."""
    return _zero_policy_action(env.simulator, beta)


def _zero_policy_action(simulator: Simulator, beta: float) -> Array:
    if simulator.system.nominal_is_guessed:
        with contextlib.suppress(ValueError):  # the solver does not take it
            check_solvable(simulator)
            return zero_action(_testbed(simulator, beta, CHALLENGE_EFFORT))
    return np.array(simulator.system.u_nominal)


def _testbed(simulator: Simulator, beta: float, effort: float) -> Testbed:
    checked = simulator.with_system(guarded(simulator.system))
    return make_testbed(checked, beta, effort, np.random.default_rng(0))


def _solver_offer(simulator: Simulator, beta: float, zero: Array, effort: float) -> Offer:
    testbed = _testbed(simulator, beta, effort)
    controller = safest_controller(testbed, Controller.holding(testbed.basis, zero))
    return Offer("the solver", partial(_clipped_action, simulator.system, controller))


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

    solver = partial(_solver_offer, Simulator(system), beta, referee.zero_policy_action)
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
            return partial(linear_offer, system, beta, _costs(system, form))
        case RandomSystemEnv():
            return partial(_constructed_offer, form, beta)
        case ConstantDriftEnv():
            return partial(constant_drift_offer, system, beta)
        case RadialHJBEnv(strength=strength) if not system.continuing:
            return lambda _: radial_offer(system, beta, strength)
        case MertonEnv(risk_aversion=risk_aversion):
            return lambda _: merton_offer(system, beta, risk_aversion)
    return None


def _costs(system: ControlAffineSystem, form: LQRdEnv) -> list[Costs]:
    steps = range(system.steps + 1 if system.functions_of_time else 1)
    by_step = (form.matrices(step * system.dt) for step in steps)
    return [Costs(now.Q, now.R, now.N, form.Qf, now.setpoint) for now in by_step]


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
