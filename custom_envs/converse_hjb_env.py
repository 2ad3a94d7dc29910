"""`ConverseHJB-v0`: a nonlinear system that was built backwards from its value function."""

from functools import partial
from typing import Any

import numpy as np

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import constant

_GAIN = np.array([[0.0], [3.0]])


class ConverseHJBEnv(ControlAffineEnv):
    """The example of Primbs (1999). With w = pi / 2 + atan(5 s1):

        ds1 = s2 dt
        ds2 = (-s1 w - 5 s1^2 / (2 (1 + 25 s1^2)) + 4 s2 + 3 a) dt + Sigma dw

    In continuous time, with no discount and no clip, a = -3 s2 is optimal, and the cost-to-go is
    s1^2 w + s2^2 + (9 exp_noise^2 + Sigma^2) (T - t). Holding the action over a step costs more, so
    `optimal_control` solves the env itself, and reaches this closed form as dt falls.

    ## Spaces
    The observation is (s1, s2); the action is (a,), unbounded unless `u_max` is set.

    ## Reward
    -(s2^2 + a^2) dt. The last step adds -(s1^2 w + s2^2).

    ## Start and end
    s0 ~ N(0, I). An episode terminates after T / dt steps.

    ## Arguments
    `Sigma` is >= 0. The others are those of `ControlAffineEnv`, with the class's `defaults`.
    """

    state_dim, action_dim = 2, 1
    rewards_are_costs = True
    defaults = dict(dt=0.01, T=0.5, x0_mean=0.0, x0_std=1.0, u_max=np.inf, exp_noise=0.3)

    def __init__(self, *, Sigma: float = 0.0, **settings: Any) -> None:
        self.Sigma = checks.number("Sigma", Sigma)
        super().__init__(**settings)

    def drift(self, state: Array) -> Array:
        s1, s2 = state.T
        return np.column_stack([s2, -s1 * _w(s1) - 5 * s1**2 / (2 + 50 * s1**2) + 4 * s2])

    def control_matrix(self, state: Array) -> Array:
        return constant(_GAIN, state)

    def diffusion(self, state: Array) -> Array:
        return constant(np.diag([0.0, self.Sigma]), state)

    def reward_rate(self, state: Array, action: Array) -> Array:
        return -(state[:, 1] ** 2 + action[:, 0] ** 2)

    def terminal_reward(self, state: Array) -> Array:
        return -(state[:, 0] ** 2 * _w(state[:, 0]) + state[:, 1] ** 2)

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        return -2 * action


def _w(s1: Array) -> Array:
    return np.pi / 2 + np.arctan(5 * s1)


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, ConverseHJBEnv)
