"""`RadialHJB-v0`: a nonlinear problem with a closed form in a hundred dimensions."""

import math
from functools import partial
from typing import Any

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import constant


class RadialHJBEnv(ControlAffineEnv):
    """The example of Han, Jentzen and E (2018): ds = 2 sqrt(strength) a dt + sqrt(2) dw.

    The exploration noise is a part of that sqrt(2), and the diffusion supplies the rest. So
    `exp_noise` does not change the problem. It may be up to 1 / sqrt(2 strength), and by default
    it supplies half of the variance.

    ## Spaces
    The observation is the state and the action has as many coordinates, (d,). There is no clip.

    ## Reward
    -|a|^2 dt. The last step adds -log((1 + |s|^2) / 2).

    ## Start and end
    s0 = 0. An episode terminates after T / dt steps.

    ## Arguments
    `state_dim` is d, and `strength`, from 0.01 to 1,000, is how far an action moves the state. The
    others are those of `ControlAffineEnv`, with the class's `defaults`.
    """

    has_constant_dynamics = True
    has_known_form = True
    defaults = dict(dt=0.05, T=1.0, x0_mean=0.0, x0_std=0.0, u_max=np.inf)

    def __init__(self, *, state_dim: int = 100, strength: float = 1.0, **settings: Any) -> None:
        self.strength = checks.number("strength", strength, positive=True)
        if not 0.01 <= self.strength <= 1000:
            raise ValueError(f"strength must be from 0.01 to 1,000, got {strength}")
        if settings.setdefault("action_dim", state_dim) != state_dim:
            raise ValueError("action_dim must equal state_dim")
        settings.setdefault("exp_noise", 0.5 / math.sqrt(self.strength))
        super().__init__(state_dim=state_dim, **settings)
        self._identity = np.eye(self.state_dim)
        self.diffusion(self.x0_mean[None])  # which refuses too much exp_noise

    def drift(self, state: Array) -> Array:
        return np.zeros_like(state)

    def control_matrix(self, state: Array) -> Array:
        return constant(2 * math.sqrt(self.strength) * self._identity, state)

    def diffusion(self, state: Array) -> Array:
        if np.any((rest := 2 - 4 * self.strength * self.exp_noise**2) < -1e-12):
            raise ValueError(
                f"exp_noise is a part of this system's noise, so at strength={self.strength:g} it "
                f"can be at most {(2 * self.strength) ** -0.5:.4g}"
            )
        return constant(np.full(self.state_dim, np.sqrt(np.maximum(rest, 0))), state)

    def reward_rate(self, state: Array, action: Array) -> Array:
        return np.asarray(-np.vecdot(action, action))

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return -2 * action

    def terminal_reward(self, state: Array) -> Array:
        return np.asarray(-np.log((1 + np.vecdot(state, state)) / 2))


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, RadialHJBEnv)
