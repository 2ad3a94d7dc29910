"""The oracle of `Merton-v0`, as its Euler steps pose it.

A step multiplies the wealth by a factor that does not depend on the wealth. So the best share is
one constant, which maximises the expected utility of that factor.
"""

import math

import numpy as np
import scipy
from scipy.special import roots_hermitenorm

from custom_envs.checks import Array
from custom_envs.oracles.oracle import NoOracleError, Oracle
from custom_envs.sde import ControlAffineSystem

_NODES, _WEIGHTS = roots_hermitenorm(21)  # they reach 7.8 standard deviations
_WEIGHTS /= _WEIGHTS.sum()


class MertonOracle(Oracle):
    """It leaves out ruin, and so refuses a problem in which the best share risks that."""

    exact, grid_error = True, 0.0

    def __init__(self, system: ControlAffineSystem, beta: float, risk_aversion: float) -> None:
        super().__init__(system, beta)
        self._utility, self._power = system.terminal_reward, 1 - risk_aversion
        one = np.ones((1, 1))
        rate, excess = system.drift(one).item(), system.control_matrix(one).item()
        volatility = system.controlled_diffusion(one, one).item()
        length, held = system.dt / system.substeps, system.exp_noise / math.sqrt(system.dt) * _NODES

        def factors(share: float) -> Array:
            """Of one substep, by the held exploration noise and by the substep's own."""
            growth = (rate + excess * (share + held[:, None])) * length
            return np.asarray(1 + growth + volatility * share * math.sqrt(length) * _NODES)

        def log_growth(share: float) -> float:
            """Over one step, of the sure wealth that is worth as much."""
            logs = np.log(np.maximum(factors(share), 1e-3))
            if not self._power:
                return float(system.substeps * _WEIGHTS @ logs @ _WEIGHTS)
            each = system.substeps * np.log(np.exp(self._power * logs) @ _WEIGHTS)
            return float(np.log(_WEIGHTS @ np.exp(each)) / self._power)

        merton = excess / (risk_aversion * volatility**2)  # the best share as dt falls
        ends = np.clip(
            merton + (1 + abs(merton)) * np.array([-0.5, 0.5]), system.u_min, system.u_max
        )
        found = scipy.optimize.minimize_scalar(
            lambda a: -log_growth(a), bounds=ends, options={"xatol": 1e-9}
        ).x
        self._share = float(max([*ends, found], key=log_growth))
        self._growth, starts = log_growth(self._share), system.first_states(_NODES[:, None])
        if system.continuing or factors(self._share).min() < 0.05 or system.exits(starts).any():
            raise NoOracleError(
                "Merton's constant share holds only until T, and without a risk of ruin"
            )
        self.expected_return = float(_WEIGHTS @ self._value_at(starts, 0))
        self._confirm_by_playing(system)

    def _action_at(self, state: Array, step: int) -> Array:
        return np.full((len(state), 1), self._share)

    def _value_at(self, state: Array, step: int) -> Array:
        left = self._steps - step
        discount = math.exp(-self.beta * self._dt * max(left - 1, 0))
        return discount * self._utility(state * math.exp(self._growth * left))
