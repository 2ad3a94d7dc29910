"""A system as a Gymnasium `Env` or `VectorEnv`, and what takes such an env."""

from custom_envs.interfaces.continuous_time import ContinuousTime
from custom_envs.interfaces.evaluation import (
    ONLY_UNTIL_T,
    Evaluation,
    Policy,
    SameEpisodes,
    evaluate_on_observations,
    evaluate_policy,
)
from custom_envs.interfaces.single_env import ControlAffineEnv
from custom_envs.interfaces.unwrapping import AnyEnv, NotPlainError, is_plain, plain_system
from custom_envs.interfaces.vector_env import ControlAffineVectorEnv

__all__ = [
    "ONLY_UNTIL_T",
    "AnyEnv",
    "ContinuousTime",
    "ControlAffineEnv",
    "ControlAffineVectorEnv",
    "Evaluation",
    "NotPlainError",
    "Policy",
    "SameEpisodes",
    "evaluate_on_observations",
    "evaluate_policy",
    "is_plain",
    "plain_system",
]
