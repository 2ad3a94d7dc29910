"""A system as a Gymnasium `Env` or `VectorEnv`, and what takes such an env."""

from custom_envs.interfaces.continuous_time import ContinuousTime
from custom_envs.interfaces.evaluation import (
    Evaluation,
    SameEpisodes,
    discount_rate_of,
    evaluate_on_observations,
    evaluate_policy,
    evaluation_of,
)
from custom_envs.interfaces.replay import Copies, Policy, VectorReplay, replay_of, vector_replay_of
from custom_envs.interfaces.single_env import ControlAffineEnv
from custom_envs.interfaces.traits import Traits
from custom_envs.interfaces.unwrapping import (
    AnyEnv,
    NotPlainError,
    is_plain,
    plain_env,
    supported_system,
)
from custom_envs.interfaces.vector_env import ControlAffineVectorEnv
from custom_envs.interfaces.wrapping import OF_GYM_MAKE, maker_of, repeats_of, wrappers_of
