"""The env that the flags name, and a batch of its episodes."""

from ct_core.envs.compiled_loop import compiled_while_unedited
from ct_core.envs.env_batch import EnvBatch
from ct_core.envs.env_id import env_source
from ct_core.envs.known_rewards import KnownRewards, check_known_rewards
from ct_core.envs.memory import check_limits, check_room, is_out_of_memory, too_large
from ct_core.envs.problem import Problem, make_problem, with_env_file_read

__all__ = [
    "EnvBatch",
    "KnownRewards",
    "Problem",
    "check_known_rewards",
    "check_limits",
    "check_room",
    "compiled_while_unedited",
    "env_source",
    "is_out_of_memory",
    "make_problem",
    "too_large",
    "with_env_file_read",
]
