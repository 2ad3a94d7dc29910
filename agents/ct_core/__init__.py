"""The plumbing that agents share: flags, envs, backends, run folders and reports."""

from ct_core.args import CommonArgs
from ct_core.cli import exit_status_for_errors, main, parse_flags
from ct_core.coupling import CoupledArgs
from ct_core.env_batch import EnvBatch
from ct_core.errors import BadInputError, StorageError
from ct_core.loading import load_critic, load_policy
from ct_core.network import Network, Sizes
from ct_core.run import Run
from ct_core.scoring import Result, Summary
from ct_core.seeding import initial_weights

__all__ = [
    "BadInputError",
    "CommonArgs",
    "CoupledArgs",
    "EnvBatch",
    "Network",
    "Result",
    "Run",
    "Sizes",
    "StorageError",
    "Summary",
    "exit_status_for_errors",
    "initial_weights",
    "load_critic",
    "load_policy",
    "main",
    "parse_flags",
]
