"""The optimal control of an env as it is configured: its dt, its clip and its noise."""

import contextlib

import numpy as np

from custom_envs import checks
from custom_envs.coefficients import AXES, check_shapes
from custom_envs.constant_drift_env import ConstantDriftEnv
from custom_envs.lqr_d_env import LQRdEnv
from custom_envs.oracles.constant_drift import ConstantDriftOracle
from custom_envs.oracles.grid import GridOracle
from custom_envs.oracles.linear import LinearOracle
from custom_envs.oracles.oracle import NoOracleError, Oracle
from custom_envs.single_env import ControlAffineEnv
from custom_envs.unwrapping import AnyEnv, NotPlainError, plain_system

__all__ = ["NoOracleError", "Oracle", "optimal_control"]


def optimal_control(env: AnyEnv, beta: float = 0.1) -> Oracle:
    """Maximise J = E sum_k exp(-beta t_k) reward_k over policies of the state and the time.

    Raises `NoOracleError`, with the reason, where the optimum cannot be computed.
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

    oracle = _closed_form(system, beta)
    if oracle is None:
        return GridOracle(system, beta)
    if not oracle.exact:
        with contextlib.suppress(NoOracleError):  # the upper bound is better than nothing
            return GridOracle(system, beta)
    return oracle


def _closed_form(system: ControlAffineEnv, beta: float) -> Oracle | None:
    if isinstance(system, LQRdEnv) and _keeps_coefficients(system, LQRdEnv):
        return LinearOracle(system, beta)
    if isinstance(system, ConstantDriftEnv) and _keeps_coefficients(system, ConstantDriftEnv):
        return ConstantDriftOracle(system, beta)
    return None


def _keeps_coefficients(system: ControlAffineEnv, parent: type[ControlAffineEnv]) -> bool:
    """Whether no subclass, patch or period has changed the problem that `parent` states."""
    return bool(np.isinf(system.periods).all()) and all(
        getattr(getattr(system, name), "__func__", None) is getattr(parent, name) for name in AXES
    )
