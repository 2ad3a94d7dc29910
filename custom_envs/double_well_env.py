"""`DoubleWell-v0`: cross a barrier before time runs out."""

from functools import partial
from typing import Any

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import constant


class DoubleWellEnv(ControlAffineEnv):
    """ds = (-4 k s (s^2 - 1) + a) dt + Sigma dw, in the potential k (s^2 - 1)^2.

    The wells at s = -1 and s = 1 are metastable. Only the last state counts, so the optimal control
    depends on the time. The parameters are Nuesken and Richter's, with their unit noise split
    between exploration and diffusion: 0.8^2 + 0.6^2 = 1.

    ## Spaces
    The observation is (s,); the action is (a,), clipped to [-u_max, u_max].

    ## Reward
    -a^2 / 2 dt. The last step adds -nu (s - 1)^2.

    ## Start and end
    s0 = -1. An episode terminates after T / dt steps.

    ## Arguments
    `k` (the barrier's height), `nu` and `Sigma` are >= 0. The others are those of
    `ControlAffineEnv`, with the class's `defaults`.
    """

    state_dim = action_dim = 1
    rewards_are_costs = True
    defaults = dict(dt=0.02, T=1.0, x0_mean=-1.0, x0_std=0.0, u_max=10.0, exp_noise=0.8)

    def __init__(
        self, *, k: float = 1.0, nu: float = 1.0, Sigma: float = 0.6, **settings: Any
    ) -> None:
        self.k, self.nu = checks.number("k", k), checks.number("nu", nu)
        self.Sigma = checks.number("Sigma", Sigma)
        super().__init__(**settings)

    def drift(self, state: Array) -> Array:
        return -4 * self.k * state * (state**2 - 1)

    def control_matrix(self, state: Array) -> Array:
        return np.ones((len(state), 1, 1))

    def diffusion(self, state: Array) -> Array:
        return constant(np.array([[self.Sigma]]), state)

    def reward_rate(self, state: Array, action: Array) -> Array:
        return -(action[:, 0] ** 2) / 2

    def terminal_reward(self, state: Array) -> Array:
        return -self.nu * (state[:, 0] - 1) ** 2

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return -action


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, DoubleWellEnv)
