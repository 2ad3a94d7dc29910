"""`ConstantDrift-v0`, which is a linear problem with a constant in its step."""

import numpy as np

from custom_envs.oracles.linear import linear_offer
from custom_envs.oracles.linear_problem import Costs
from custom_envs.oracles.offer import Offer
from custom_envs.sde import ControlAffineSystem


def constant_drift_offer(env: ControlAffineSystem, beta: float, bracket: bool) -> Offer:
    """It reads the five numbers of that system off its functions."""
    zero, one = np.zeros((1, 1)), np.ones((1, 1))
    h, Sigma = env.control_matrix(zero)[0], env.diffusion_matrix(zero)[0]
    Q, R = -env.reward_rate(one, zero)[None], -env.reward_rate(zero, one)[None]
    costs = Costs(Q, R, zero, zero, zero[0])
    return linear_offer(env, beta, [costs], bracket, step=(one, h * env.dt, Sigma**2 * env.dt))
