"""`Merton-v0`: how much of one's wealth to hold in a risky asset."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv

RUIN = 1e-6  # the wealth at which an episode ends


class MertonEnv(ControlAffineEnv):
    """Merton's portfolio problem, for the wealth X and the share a of it in the risky asset:

        dX = X (rate + (mu - rate) a) dt + volatility X a dw

    The action scales the noise, so this is the one built-in system with a controlled diffusion.

    ## Spaces
    The observation is (X,). The action is (a,), clipped to [u_min, u_max].

    ## Reward
    Only the utility of the last wealth, X^(1 - g) / (1 - g) for the risk aversion g, or log X if
    g = 1.

    ## Start and end
    X0 = 1. An episode terminates after T / dt steps. An Euler step can take the wealth below 0,
    which the SDE never does: at 1e-6 or less, the episode ends with the utility of 1e-6.

    ## Arguments
    `mu` and `rate` are the expected returns of the risky and of the safe asset. `volatility` and
    `risk_aversion` are > 0. The others are those of `ControlAffineEnv`, with the class's
    `defaults`.
    """

    state_dim = action_dim = 1
    has_known_form = True
    defaults = dict(dt=0.02, T=1.0, x0_mean=1.0, x0_std=0.0, u_max=3.0, exp_noise=0.0)

    def __init__(
        self,
        *,
        mu: float = 0.12,
        rate: float = 0.02,
        volatility: float = 0.25,
        risk_aversion: float = 2.0,
        **settings: Any,
    ) -> None:
        self.mu, self.rate = checks.scalar("mu", mu), checks.scalar("rate", rate)
        self.volatility = checks.number("volatility", volatility, positive=True)
        self.risk_aversion = checks.number("risk_aversion", risk_aversion, positive=True)
        super().__init__(**settings)
        if self.x0_mean.item() <= RUIN:
            raise ValueError(f"x0_mean is a wealth, and must be above {RUIN:g}")

    def drift(self, state: Array) -> Array:
        return self.rate * state

    def control_matrix(self, state: Array) -> Array:
        return (self.mu - self.rate) * state[:, :, None]

    def controlled_diffusion(self, state: Array, action: Array) -> Array:
        return (self.volatility * state * action)[:, :, None]

    def reward_rate(self, state: Array, action: Array) -> Array:
        return np.zeros(len(state))

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return np.zeros_like(action)

    def terminal_reward(self, state: Array) -> Array:
        wealth, power = np.maximum(state[:, 0], RUIN), 1 - self.risk_aversion
        return np.asarray(wealth**power / power if power else np.log(wealth))

    exit_reward = terminal_reward

    def exits(self, state: Array) -> NDArray[np.bool_]:
        return state[:, 0] <= RUIN


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, MertonEnv)
