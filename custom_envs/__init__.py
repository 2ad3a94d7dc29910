"""Gymnasium environments for control-affine SDEs, and their optimal controls.

Importing this package registers the environments.
"""

import gymnasium as gym

from custom_envs.control_affine import DivergenceError, episode_steps
from custom_envs.evaluation import Evaluation, Policy, evaluate_policy
from custom_envs.lqr_d_env import LQRdEnv
from custom_envs.oracles import NoOracleError, Oracle, optimal_control
from custom_envs.single_env import ControlAffineEnv
from custom_envs.vector_env import ControlAffineVectorEnv

__all__ = [
    "ControlAffineEnv",
    "ControlAffineVectorEnv",
    "DivergenceError",
    "Evaluation",
    "LQRdEnv",
    "NoOracleError",
    "Oracle",
    "Policy",
    "episode_steps",
    "evaluate_policy",
    "optimal_control",
]

gym.register(
    id="LQRd-v1",
    entry_point="custom_envs.lqr_d_env:LQRdEnv",
    vector_entry_point="custom_envs.lqr_d_env:make_vector_env",
    nondeterministic=True,  # as the paper registers it; a seeded reset does repeat exactly
)
