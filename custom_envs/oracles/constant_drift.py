"""The oracle of `ConstantDrift-v0`, which is a linear problem with a constant in its step."""

import numpy as np

from custom_envs.oracles.linear import LinearOracle
from custom_envs.oracles.linear_problem import Costs
from custom_envs.sde import ControlAffineSystem


class ConstantDriftOracle(LinearOracle):
    """It reads the five numbers of that system off its functions."""

    def __init__(self, env: ControlAffineSystem, beta: float, bracket: bool = True) -> None:
        zero, one = np.zeros((1, 1)), np.ones((1, 1))
        h, Sigma = env.control_matrix(zero)[0], env.diffusion_matrix(zero)[0]
        Q, R = -env.reward_rate(one, zero)[None], -env.reward_rate(zero, one)[None]
        costs = Costs(Q, R, zero, zero, zero[0])
        super().__init__(env, beta, costs, lambda: (one, h * env.dt, Sigma**2 * env.dt), bracket)
