"""The env that the flags name, and a batch of its episodes."""

from ct_core.envs.compiled_loop import compiled_while_unedited
from ct_core.envs.env_batch import EnvBatch, lockstep_for
from ct_core.envs.env_id import env_source
from ct_core.envs.gym_lockstep import GymLockstep
from ct_core.envs.known_rewards import KnownRewards, check_known_rewards
from ct_core.envs.memory import (
    check_limits,
    check_room,
    is_out_of_memory,
    too_large,
    values_per_episode,
)
from ct_core.envs.problem import (
    MOST_COPIES,
    Problem,
    finite_bounds,
    make_env,
    make_problem,
    measure,
    with_env_file_read,
)

__all__ = [
    "MOST_COPIES",
    "EnvBatch",
    "GymLockstep",
    "KnownRewards",
    "Problem",
    "check_known_rewards",
    "check_limits",
    "check_room",
    "compiled_while_unedited",
    "env_source",
    "finite_bounds",
    "is_out_of_memory",
    "lockstep_for",
    "make_env",
    "make_problem",
    "measure",
    "too_large",
    "values_per_episode",
    "with_env_file_read",
]
