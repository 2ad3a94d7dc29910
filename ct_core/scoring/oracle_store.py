"""One oracle for each problem, shared by the processes of one command."""

import contextlib
import hashlib
import json
import pickle
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import cast

import cloudpickle
from filelock import FileLock

from ct_core.envs import Problem
from ct_core.storage import plain
from custom_envs import NoOracleError, Oracle, optimal_control

_store = ContextVar[Path | None]("oracle_store", default=None)


@contextlib.contextmanager
def sharing_oracles(folder: Path | None) -> Iterator[None]:
    """Let the runs in this block leave their oracles in `folder`, and take them from there.

    Its files are unpickled, so it must be a private folder that this command has made.
    """
    token = _store.set(folder)
    try:
        yield
    finally:
        _store.reset(token)


def problem_identity(problem: Problem) -> str:
    """Equal for two problems that have one oracle."""
    parts = problem.spec.id, problem.origin, problem.given_keywords, problem.env_step, problem.beta
    return json.dumps(parts, default=plain, sort_keys=True)


def oracle_for(problem: Problem) -> Oracle:
    """`optimal_control`. Of several processes with one problem, one solves it and the rest wait."""
    beta = problem.beta
    if (folder := _store.get()) is None or not folder.is_dir():
        return optimal_control(problem.env, beta)
    key = hashlib.sha256(problem_identity(problem).encode()).hexdigest()
    with FileLock(folder / f"{key}.lock"):
        if (file := folder / key).exists():
            outcome = pickle.loads(file.read_bytes())
        else:
            try:
                outcome = optimal_control(problem.env, beta)
            except NoOracleError as error:
                outcome = error
            # A system that cannot be pickled, or a full disk, only costs the others their time.
            with contextlib.suppress(pickle.PicklingError, TypeError, OSError):
                file.with_suffix(".partial").write_bytes(cloudpickle.dumps(outcome))
                file.with_suffix(".partial").replace(file)
    if isinstance(outcome, NoOracleError):
        raise outcome
    return cast(Oracle, outcome)
