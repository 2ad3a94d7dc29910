"""The optimal control of an env as it is configured: its dt, its clip and its noise."""

from custom_envs import checks
from custom_envs.lqr_d_env import LQRdEnv
from custom_envs.oracles.linear import LinearOracle
from custom_envs.oracles.oracle import NoOracleError, Oracle
from custom_envs.unwrapping import AnyEnv, NotPlainError, plain_system

__all__ = ["NoOracleError", "Oracle", "optimal_control"]

_COEFFICIENTS = ("drift", "control_matrix", "diffusion", "reward_rate", "terminal_reward")


def optimal_control(env: AnyEnv, beta: float = 0.1) -> Oracle:
    """Maximise J = E sum_k exp(-beta t_k) reward_k over policies of the state and the time.

    Raises `NoOracleError`, with the reason, where the optimum cannot be computed.
    """
    beta = checks.number("beta", beta)
    try:
        system = plain_system(env)
    except NotPlainError as error:
        raise NoOracleError(str(error)) from None
    if not isinstance(system, LQRdEnv) or any(
        getattr(type(system), name) is not getattr(LQRdEnv, name) for name in _COEFFICIENTS
    ):
        raise NoOracleError(f"{type(system).__name__} does not have LQRdEnv's linear coefficients")
    if system.exploration == "wiener" and system.exp_noise > 0:
        raise NoOracleError(
            "under exploration='wiener' the noise has a memory, so the state is not Markov"
        )
    return LinearOracle(system, beta)
