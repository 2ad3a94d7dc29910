"""The env that the flags name, and a batch of its episodes."""

from ct_core.envs.env_batch import EnvBatch
from ct_core.envs.env_id import env_source
from ct_core.envs.fingerprints import are_alike, fingerprint, short_name
from ct_core.envs.known_rewards import KnownRewards, check_known_rewards
from ct_core.envs.memory import check_limits, check_room, is_out_of_memory, too_large
from ct_core.envs.probing import action_landmarks, first_push, probe, set_units
from ct_core.envs.problem import Problem, finite_bounds, make_problem, with_env_file_read
from ct_core.envs.reopening import (
    ChangedProblemError,
    as_named,
    stored_problem,
    with_a_fresh_step,
)
from ct_core.envs.runaway import is_taming, runaway_excess
from ct_core.envs.trusted_code import note_as_named, trust
from ct_core.envs.white_noise import check_white_noise
from ct_core.envs.wrappers import check_wrappers
