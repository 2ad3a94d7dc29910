"""The optimal control of an env as it is configured: its dt, its clip and its noise."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeGuard, TypeVar

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.constant_drift_env import ConstantDriftEnv
from custom_envs.control_affine_sde_env import ControlAffineSDEEnv
from custom_envs.interfaces import AnyEnv, ControlAffineEnv, NotPlainError, Policy, plain_system
from custom_envs.lqr_d_env import LQRdEnv
from custom_envs.merton_env import MertonEnv
from custom_envs.mixed_copies_env import MixedCopiesEnv
from custom_envs.oracles.constant_drift import ConstantDriftOracle
from custom_envs.oracles.copies import CopiesOracle
from custom_envs.oracles.grid import MAX_ACTIONS as MAX_GRID_ACTIONS
from custom_envs.oracles.grid import MAX_STATES, GridOracle
from custom_envs.oracles.linear import LinearOracle
from custom_envs.oracles.linear_problem import Costs, linear_step
from custom_envs.oracles.merton import MertonOracle
from custom_envs.oracles.oracle import NoOracleError, Oracle
from custom_envs.oracles.planner import best_known
from custom_envs.oracles.played import PlayedOracle, StatedOracle
from custom_envs.oracles.radial import RadialOracle
from custom_envs.oracles.riccati import UnboundedError
from custom_envs.radial_hjb_env import RadialHJBEnv
from custom_envs.sde import FUNCTIONS, check_shapes, time_constant

EnvT = TypeVar("EnvT", bound=ControlAffineEnv)


def optimal_control(env: AnyEnv, beta: float = 0.1) -> Oracle:
    """Maximise J = E sum_k exp(-beta t_k) reward_k over policies of the state and the time.

    The oracle's `kind` says whether it is exact, an upper bound, or the best known. Raises
    `NoOracleError`, with the reason, where there is none of these.
    """
    beta = checks.number("beta", beta)
    try:
        system = plain_system(env)
    except NotPlainError as error:
        raise NoOracleError(str(error)) from None
    if system.exploration == "wiener" and system.exp_noise > 0:
        raise NoOracleError(
            "under exploration='wiener' the noise has a memory, so the state is not Markov"
        )
    check_shapes(system)
    if system.continuing:
        time_constant(system, beta)
    if not isinstance(system, ControlAffineSDEEnv):
        return _computed(system, beta)

    theirs, stated = system.stated_optimum(beta)
    if theirs is not None:
        policy = partial(_at_step, theirs, system.dt)
        if stated is None:
            return PlayedOracle(system, beta, policy, "optimal_policy")
        return StatedOracle(system, beta, policy, stated, is_theirs=True)
    if stated is None:
        return _computed(system, beta)
    ours: Policy = lambda s, _: np.zeros((len(s), system.action_dim))  # noqa: E731
    with contextlib.suppress(NoOracleError):
        ours = _computed(system, beta).policy
    return StatedOracle(system, beta, partial(_at_step, ours, system.dt), stated, is_theirs=False)


def _computed(system: ControlAffineEnv, beta: float) -> Oracle:
    if _is_unchanged(system, LQRdEnv):
        costs = Costs(system.Q, system.R, system.N, system.Qf, system.setpoint)
        return _linear(
            system, beta, partial(LinearOracle, system, beta, costs, partial(linear_step, system))
        )
    if _is_unchanged(system, ConstantDriftEnv):
        return _linear(system, beta, partial(ConstantDriftOracle, system, beta))
    if _is_unchanged(system, MixedCopiesEnv):
        return CopiesOracle(system, optimal_control(system.part, beta), system.copies, system.unmix)
    if _is_unchanged(system, RadialHJBEnv) and not system.continuing:
        return RadialOracle(system, beta, system.strength)
    if _is_unchanged(system, MertonEnv):
        with contextlib.suppress(NoOracleError):
            return MertonOracle(system, beta, system.risk_aversion)
    if system.state_dim > MAX_STATES or system.action_dim > MAX_GRID_ACTIONS:
        return best_known(system, beta)
    return GridOracle(system, beta)


def _linear(system: ControlAffineEnv, beta: float, solve: Callable[[bool], Oracle]) -> Oracle:
    """Riccati; if the clip binds, the grid; and where that does not serve, the bracket."""
    try:
        oracle = solve(system.state_dim > MAX_STATES)
    except UnboundedError:
        if np.isinf([np.min(system.u_min), np.max(system.u_max)]).any():
            raise
        fits = system.state_dim <= MAX_STATES
        return GridOracle(system, beta) if fits else best_known(system, beta)  # the clip bounds it
    if oracle.exact or oracle.doubt is not None or system.state_dim > MAX_STATES:
        return oracle
    try:
        return GridOracle(system, beta)
    except NoOracleError:
        return solve(True)


def _is_unchanged(system: ControlAffineEnv, cls: type[EnvT]) -> TypeGuard[EnvT]:
    return isinstance(system, cls) and system.keeps(cls, FUNCTIONS)


def _at_step(policy: Policy, dt: float, state: Array, step: int) -> Array:
    return np.asarray(policy(state, step * dt))
