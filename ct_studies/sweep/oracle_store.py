"""One oracle for each problem, shared by the processes of one command."""

import contextlib
import hashlib
import pickle
from pathlib import Path
from typing import cast

import cloudpickle
from filelock import FileLock

from ct_core.envs import Problem
from custom_envs import NoOracleError, Oracle, optimal_control


def shared_oracle(folder: Path | None, problem: Problem) -> Oracle:
    """`optimal_control`. Of several processes with one problem, one solves it and the rest wait.

    The files in `folder` are unpickled, so it must be a private one that this command has made.
    """
    if folder is None or not folder.is_dir():
        return optimal_control(problem.env, problem.beta)
    key = hashlib.sha256(problem.identity.encode()).hexdigest()
    with FileLock(folder / f"{key}.lock"):
        if (file := folder / key).exists():
            outcome = pickle.loads(file.read_bytes())
        else:
            try:
                outcome = optimal_control(problem.env, problem.beta)
            except NoOracleError as error:
                outcome = error
            # A system that cannot be pickled, or a full disk, only costs the others their time.
            with contextlib.suppress(pickle.PicklingError, TypeError, OSError):
                file.with_suffix(".partial").write_bytes(cloudpickle.dumps(outcome))
                file.with_suffix(".partial").replace(file)
    if isinstance(outcome, NoOracleError):
        raise outcome
    return cast(Oracle, outcome)
