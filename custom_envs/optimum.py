"""The optimal control of an env as it is configured: its dt, its clip and its noise."""

import contextlib
import math

from custom_envs import checks
from custom_envs.constant_drift_env import ConstantDriftEnv
from custom_envs.interfaces import AnyEnv, NotPlainError, plain_system
from custom_envs.lqr_d_env import LQRdEnv
from custom_envs.oracles.constant_drift import ConstantDriftOracle
from custom_envs.oracles.grid import GridOracle
from custom_envs.oracles.linear import LinearOracle
from custom_envs.oracles.linear_problem import Costs
from custom_envs.oracles.oracle import NoOracleError, Oracle
from custom_envs.oracles.riccati import UnboundedError
from custom_envs.sde import FUNCTIONS, check_shapes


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

    oracle: Oracle
    if isinstance(system, LQRdEnv) and system.keeps(LQRdEnv, FUNCTIONS):
        try:
            oracle = LinearOracle(system, beta, Costs(system.Q, system.R, system.Qf))
        except UnboundedError:
            if math.isinf(system.u_max):
                raise
            return GridOracle(system, beta)  # the clip may still bound it
    elif isinstance(system, ConstantDriftEnv) and system.keeps(ConstantDriftEnv, FUNCTIONS):
        oracle = ConstantDriftOracle(system, beta)
    else:
        return GridOracle(system, beta)
    if not oracle.exact and oracle.doubt is None:  # the clip binds
        with contextlib.suppress(NoOracleError):  # the upper bound is better than nothing
            return GridOracle(system, beta)
    return oracle
