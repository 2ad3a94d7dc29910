"""A system as a Gymnasium `Env` or `VectorEnv`, and what takes such an env."""

from custom_envs.interfaces.evaluation import (
    Evaluation,
    Policy,
    evaluate_on_observations,
    evaluate_policy,
)
from custom_envs.interfaces.single_env import ControlAffineEnv
from custom_envs.interfaces.unwrapping import AnyEnv, NotPlainError, plain_system
from custom_envs.interfaces.vector_env import ControlAffineVectorEnv

__all__ = [
    "AnyEnv",
    "ControlAffineEnv",
    "ControlAffineVectorEnv",
    "Evaluation",
    "NotPlainError",
    "Policy",
    "evaluate_on_observations",
    "evaluate_policy",
    "plain_system",
]
