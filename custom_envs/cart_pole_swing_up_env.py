"""`CartPoleSwingUp-v0`: push a cart so that its pole swings up and stays there."""

from functools import partial
from typing import Any

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import constant

GRAVITY = 9.8


class CartPoleSwingUpEnv(ControlAffineEnv):
    """A cart of mass M, and a point mass m on a light pole of length l, with theta = 0 upright:

        x'' = (a - friction x' + m sin(theta) (l theta'^2 - g cos(theta))) / (M + m sin(theta)^2)
        theta'' = (g sin(theta) - x'' cos(theta)) / l

    Both velocities get the noise Sigma dw.

    ## Spaces
    The observation is (x, v, theta, omega), with theta wrapped to (-pi, pi]. The action is the
    force (a,), clipped to [u_min, u_max].

    ## Reward
    -(1 - cos(theta) + 0.25 x^2 + 0.005 (v^2 + omega^2) + 0.002 a^2) dt, and no terminal reward.

    ## Start and end
    Hanging at rest: s0 = (0, 0, pi, 0). An episode terminates after T / dt steps.

    ## Arguments
    `cart_mass`, `pole_mass` and `length` are > 0, and `friction` and `Sigma` >= 0. The others are
    those of `ControlAffineEnv`, with the class's `defaults`.
    """

    state_dim, action_dim = 4, 1
    rewards_are_costs = True
    picture = "cart-pole"
    defaults = dict(
        dt=0.02,
        T=3.0,
        x0_mean=(0.0, 0.0, np.pi, 0.0),
        x0_std=0.0,
        u_max=10.0,
        exp_noise=0.1,
        periods=(None, None, 2 * np.pi, None),
    )

    def __init__(
        self,
        *,
        cart_mass: float = 1.0,
        pole_mass: float = 0.3,
        length: float = 0.5,
        friction: float = 0.1,
        Sigma: float = 0.05,
        **settings: Any,
    ) -> None:
        self.cart_mass = checks.number("cart_mass", cart_mass, positive=True)
        self.pole_mass = checks.number("pole_mass", pole_mass, positive=True)
        self.length = checks.number("length", length, positive=True)
        self.friction, self.Sigma = (
            checks.number("friction", friction),
            checks.number("Sigma", Sigma),
        )
        super().__init__(**settings)

    def drift(self, state: Array) -> Array:
        _, v, theta, omega = state.T
        sin, cos = np.sin(theta), np.cos(theta)
        force = self.pole_mass * sin * (self.length * omega**2 - GRAVITY * cos) - self.friction * v
        cart = force / (self.cart_mass + self.pole_mass * sin**2)
        return np.column_stack([v, cart, omega, (GRAVITY * sin - cart * cos) / self.length])

    def control_matrix(self, state: Array) -> Array:
        theta, gain = state[:, 2], np.zeros((len(state), 4, 1))
        gain[:, 1, 0] = cart = 1 / (self.cart_mass + self.pole_mass * np.sin(theta) ** 2)
        gain[:, 3, 0] = -cart * np.cos(theta) / self.length
        return gain

    def diffusion(self, state: Array) -> Array:
        return constant(np.array([0, self.Sigma, 0, self.Sigma]), state)

    def reward_rate(self, state: Array, action: Array) -> Array:
        x, v, theta, omega = state.T
        effort = 0.005 * (v**2 + omega**2) + 0.002 * action[:, 0] ** 2
        return np.asarray(np.cos(theta) - 1 - 0.25 * x**2 - effort)

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return -0.004 * action


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, CartPoleSwingUpEnv)
