"""A system as a Gymnasium `Env` or `VectorEnv`, and what takes such an env."""

from custom_envs.interfaces.continuous_time import ContinuousTime
from custom_envs.interfaces.evaluation import (
    Evaluation,
    Policy,
    SameEpisodes,
    discount_rate_of,
    evaluate_on_observations,
    evaluate_policy,
)
from custom_envs.interfaces.single_env import ControlAffineEnv
from custom_envs.interfaces.unwrapping import AnyEnv, NotPlainError, is_plain, plain_system
from custom_envs.interfaces.vector_env import ControlAffineVectorEnv

__all__ = [
    "AnyEnv",
    "ContinuousTime",
    "ControlAffineEnv",
    "ControlAffineVectorEnv",
    "Evaluation",
    "NotPlainError",
    "Policy",
    "SameEpisodes",
    "discount_rate_of",
    "evaluate_on_observations",
    "evaluate_policy",
    "is_plain",
    "plain_system",
]
