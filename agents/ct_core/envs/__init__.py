"""The env that the flags name, and a batch of its episodes."""

from ct_core.envs.compiled_loop import compiled_while_unedited
from ct_core.envs.env_batch import EnvBatch, lockstep_for
from ct_core.envs.env_id import env_source
from ct_core.envs.fingerprints import are_alike, fingerprint, short_name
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
    make_problem,
    measure,
    with_env_file_read,
)
from ct_core.envs.reopening import (
    ChangedProblemError,
    as_named,
    stored_problem,
    with_a_fresh_step,
)
from ct_core.envs.trusted_code import note_as_named, trust

__all__ = [
    "MOST_COPIES",
    "ChangedProblemError",
    "EnvBatch",
    "GymLockstep",
    "KnownRewards",
    "Problem",
    "are_alike",
    "as_named",
    "check_known_rewards",
    "check_limits",
    "check_room",
    "compiled_while_unedited",
    "env_source",
    "fingerprint",
    "finite_bounds",
    "is_out_of_memory",
    "lockstep_for",
    "make_problem",
    "measure",
    "note_as_named",
    "short_name",
    "stored_problem",
    "too_large",
    "trust",
    "values_per_episode",
    "with_a_fresh_step",
    "with_env_file_read",
]
