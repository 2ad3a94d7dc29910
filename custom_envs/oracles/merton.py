"""The offer for `Merton-v0`, as its steps pose it.

A step multiplies the wealth by a factor that does not depend on the wealth. So the best share is
one constant, which maximises the expected utility of that factor.
"""

import math
from functools import partial

import numpy as np
import scipy
from scipy.special import roots_hermitenorm

from custom_envs.checks import Array
from custom_envs.oracles.offer import NoOracleError, Offer
from custom_envs.sde import ControlAffineSystem, substep
from custom_envs.sde.simulation import holding

_NODES, _WEIGHTS = roots_hermitenorm(21)  # they reach 7.8 standard deviations
_WEIGHTS /= _WEIGHTS.sum()


def merton_offer(system: ControlAffineSystem, beta: float, risk_aversion: float) -> Offer:
    """It leaves out ruin, and so refuses a problem in which the best share risks that."""
    power, length = 1 - risk_aversion, system.dt / system.substeps
    held, dw = np.meshgrid(system.exp_noise / math.sqrt(system.dt) * _NODES, _NODES, indexing="ij")
    one = np.ones((held.size, 1))

    def factors(share: float) -> Array:
        """Of one substep, by the held exploration noise and by the substep's own."""
        control, increments = share + held.reshape(-1, 1), math.sqrt(length) * dw.reshape(-1, 1)
        return substep(system, one, control, share * one, increments, length).reshape(held.shape)

    def log_growth(share: float) -> float:
        """Over one step, of the sure wealth that is worth as much."""
        logs = np.log(np.maximum(factors(share), 1e-3))
        if not power:
            return float(system.substeps * _WEIGHTS @ logs @ _WEIGHTS)
        each = system.substeps * np.log(np.exp(power * logs) @ _WEIGHTS)
        return float(np.log(_WEIGHTS @ np.exp(each)) / power)

    excess = system.control_matrix(one[:1]).item()
    volatility = system.sigma(one[:1], one[:1]).item()
    merton = excess / (risk_aversion * volatility**2)  # the best share as dt falls
    ends = np.clip(merton + (1 + abs(merton)) * np.array([-0.5, 0.5]), system.u_min, system.u_max)
    found = scipy.optimize.minimize_scalar(
        lambda a: -log_growth(a), bounds=ends, options={"xatol": 1e-9}
    ).x
    share = float(max([*ends, found], key=log_growth))
    starts = system.first_states(_NODES[:, None])
    if system.continuing or factors(share).min() < 0.05 or system.exits(starts).any():
        raise NoOracleError("Merton's constant share holds only until T, and without risk of ruin")
    value = partial(_value, system, beta, log_growth(share))
    claim = float(_WEIGHTS @ value(starts, 0))
    return Offer("Merton's constant share", holding(share), claim, is_bound=True, value=value)


def _value(
    system: ControlAffineSystem, beta: float, growth: float, state: Array, step: int
) -> Array:
    left = system.steps - step
    discount = math.exp(-beta * system.dt * max(left - 1, 0))
    return discount * system.terminal_reward(state * math.exp(growth * left))
