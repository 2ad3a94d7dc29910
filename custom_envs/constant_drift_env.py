"""`ConstantDrift-v0`: the system on which the paper's section 7.1 compares exploration schemes."""

from functools import partial
from typing import Any

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv


class ConstantDriftEnv(ControlAffineEnv):
    """ds = (g + h a) dt + Sigma dw, with reward rate -(Q s^2 + R a^2).

    g, h, Sigma and the start are the paper's; the cost is ours. With Sigma = 0, all that is random
    in a path is its exploration noise.

    ## Spaces
    The observation is (s,); the action is (a,), clipped to [-u_max, u_max].

    ## Reward
    -(Q s^2 + R a^2) dt. There is no terminal reward.

    ## Start and end
    s0 = 1. An episode terminates after T / dt steps.

    ## Arguments
    `g` and `h` are any numbers, and `Sigma`, `Q` and `R` are >= 0. The others are those of
    `ControlAffineEnv`, with the class's `defaults`.
    """

    state_dim = action_dim = 1
    has_constant_dynamics = True
    has_known_form = True
    rewards_are_costs = True
    defaults = dict(dt=0.02, T=1.0, x0_mean=1.0, x0_std=0.0, u_max=10.0, exp_noise=0.3)

    def __init__(
        self,
        *,
        g: float = 0.1,
        h: float = 0.5,
        Sigma: float = 0.0,
        Q: float = 1.0,
        R: float = 0.1,
        **settings: Any,
    ) -> None:
        self.g, self.h = checks.scalar("g", g), checks.scalar("h", h)
        self.Sigma = checks.number("Sigma", Sigma)
        self.Q, self.R = checks.number("Q", Q), checks.number("R", R)
        super().__init__(**settings)

    def drift(self, state: Array) -> Array:
        return np.full_like(state, self.g)

    def control_matrix(self, state: Array) -> Array:
        return np.full((len(state), 1, 1), self.h)

    def diffusion(self, state: Array) -> Array:
        return np.full((len(state), 1, 1), self.Sigma)

    def reward_rate(self, state: Array, action: Array) -> Array:
        return -(self.Q * state[:, 0] ** 2 + self.R * action[:, 0] ** 2)

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return -2 * self.R * action


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, ConstantDriftEnv)
