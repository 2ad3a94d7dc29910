"""`StochasticPendulum-v0`: swing up with a torque that is too weak to lift the pendulum."""

from functools import partial
from typing import Any

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import constant

_GAIN = np.array([[0.0], [1.0]])


class StochasticPendulumEnv(ControlAffineEnv):
    """After Doya (2000), with theta = 0 upright:

        d theta = omega dt
        d omega = (gravity sin(theta) - friction omega + a) dt + Sigma dw

    ## Spaces
    The observation is (theta, omega), with theta wrapped to (-pi, pi]. The action is the torque
    (a,), clipped to [-u_max, u_max].

    ## Reward
    cos(theta) dt, the height. The control is free, and there is no terminal reward.

    ## Start and end
    Hanging at rest: s0 = (pi, 0). An episode terminates after T / dt steps.

    ## Arguments
    `gravity`, `friction` and `Sigma` are >= 0. The others are those of `ControlAffineEnv`, with
    the class's `defaults`.
    """

    state_dim, action_dim = 2, 1
    picture = "pendulum"
    defaults = dict(
        dt=0.04,
        T=4.0,
        x0_mean=(np.pi, 0.0),
        x0_std=0.0,
        u_max=5.0,
        exp_noise=0.5,
        periods=(2 * np.pi, None),
    )

    def __init__(
        self, *, gravity: float = 9.8, friction: float = 0.01, Sigma: float = 0.1, **settings: Any
    ) -> None:
        self.gravity = checks.number("gravity", gravity)
        self.friction = checks.number("friction", friction)
        self.Sigma = checks.number("Sigma", Sigma)
        super().__init__(**settings)

    def drift(self, state: Array) -> Array:
        theta, omega = state.T
        return np.column_stack([omega, self.gravity * np.sin(theta) - self.friction * omega])

    def control_matrix(self, state: Array) -> Array:
        return constant(_GAIN, state)

    def diffusion(self, state: Array) -> Array:
        return constant(np.diag([0.0, self.Sigma]), state)

    def reward_rate(self, state: Array, action: Array) -> Array:
        return np.cos(state[:, 0])

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return np.zeros_like(action)


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, StochasticPendulumEnv)
