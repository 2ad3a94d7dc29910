"""What agents share, in three layers that each work alone.

`Recorder` gives any loop a run folder. `Run` trains a batch of seeds with named networks. `Network`
is the linearized layer's interface, behind which the fused kernels sit.
"""

from ct_core.cli import exit_status_for_errors, main
from ct_core.envs import EnvBatch, probe, set_units, trust
from ct_core.flags import CommonArgs, Sizes, parse_flags
from ct_core.nets import Network, PerSeed, Units, value_and_slope
from ct_core.record import Recorder
from ct_core.result import Result, load_run, load_runs
from ct_core.run import Run, observing
from ct_core.snapshot import Snapshot
from ct_core.storage import Summary, load_critic, load_policy
from ct_core.support import BadInputError, StorageError, initial_weights

__all__ = [
    "BadInputError",
    "CommonArgs",
    "EnvBatch",
    "Network",
    "PerSeed",
    "Recorder",
    "Result",
    "Run",
    "Sizes",
    "Snapshot",
    "StorageError",
    "Summary",
    "Units",
    "exit_status_for_errors",
    "initial_weights",
    "load_critic",
    "load_policy",
    "load_run",
    "load_runs",
    "main",
    "observing",
    "parse_flags",
    "probe",
    "set_units",
    "trust",
    "value_and_slope",
]
