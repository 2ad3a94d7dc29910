"""`ModulatedGain-v0`: a scalar system whose drift, gain and diffusion all depend on the state."""

from functools import partial
from typing import Any

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv


class ModulatedGainEnv(ControlAffineEnv):
    """ds = (g(s) + h(s) a) dt + sigma(s) dw, with reward rate -(Q s^2 + R a^2), and

        g = sin(2 s) / 2 - s / 2      h = 1 + tanh(s) / 2      sigma = Sigma (1 + sin(s) / 2)

    All three are smooth and Lipschitz, and h >= 1/2. Their slopes are not zero, and so neither is
    any term of the paper's Theorem 6.1. Left alone, the state settles near s = 0.95.

    ## Spaces
    The observation is (s,); the action is (a,), clipped to [-u_max, u_max].

    ## Reward
    -(Q s^2 + R a^2) dt. There is no terminal reward.

    ## Start and end
    s0 = 1. An episode terminates after T / dt steps.

    ## Arguments
    `Sigma`, `Q` and `R` are >= 0. The others are those of `ControlAffineEnv`, with the class's
    `defaults`.
    """

    state_dim = action_dim = 1
    rewards_are_costs = True
    defaults = dict(dt=0.02, T=1.0, x0_mean=1.0, x0_std=0.0, u_max=10.0, exp_noise=0.3)

    def __init__(
        self, *, Sigma: float = 0.2, Q: float = 1.0, R: float = 0.1, **settings: Any
    ) -> None:
        self.Sigma = checks.number("Sigma", Sigma)
        self.Q, self.R = checks.number("Q", Q), checks.number("R", R)
        super().__init__(**settings)

    def drift(self, state: Array) -> Array:
        return (np.sin(2 * state) - state) / 2

    def control_matrix(self, state: Array) -> Array:
        return 1 + np.tanh(state[:, :, None]) / 2

    def diffusion(self, state: Array) -> Array:
        return self.Sigma * (1 + np.sin(state[:, :, None]) / 2)

    def reward_rate(self, state: Array, action: Array) -> Array:
        return -(self.Q * state[:, 0] ** 2 + self.R * action[:, 0] ** 2)

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return -2 * self.R * action


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, ModulatedGainEnv)
