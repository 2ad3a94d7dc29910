"""The env of a stored run: only with code that the user has named, and only as it was."""

import shlex
from dataclasses import replace
from pathlib import Path

from ct_core.envs.env_id import env_source
from ct_core.envs.fingerprints import are_alike, fingerprint
from ct_core.envs.problem import Problem, make_problem
from ct_core.envs.trusted_code import note_as_named, untrusted_code
from ct_core.flags import ArgsT, CommonArgs
from ct_core.support import BadInputError, as_bad_input


class ChangedProblemError(BadInputError):
    """The env is no longer the one on which a run was trained."""


def as_named(args: ArgsT, env_id: str) -> ArgsT:
    """Stored flags with the env that the user names now, whatever it has become."""
    with as_bad_input(f"--env-id {env_id}"):
        # The same words mean the same file, wherever the command is given.
        named = replace(args, env_id=env_id, env_fingerprint=None)
        note_as_named(CommonArgs(env_id=env_id, env_source=args.env_source))
        return replace(named, env_source=env_source(named))


def with_a_fresh_step(args: ArgsT) -> ArgsT:
    """For a changed env, integrator="auto" chooses again."""
    is_automatic = args.env_step is not None and args.env_step["is_automatic"]
    return replace(args, env_step=None) if is_automatic else args


def stored_problem(args: CommonArgs, folder: Path) -> Problem:
    """The problem of a run's stored `args`, or a `BadInputError` that says how to go on."""
    changed = (
        f"since {folder} was trained. Restore it, or name it again to use it as it is now: "
        f"--env-id {args.env_id}, or env_id= in Python"
    )
    with as_bad_input(f"{folder}: --env-id {args.env_id}"):
        source, code = env_source(args), untrusted_code(args)
    if source and args.env_source and source["sha256"] != args.env_source.get("sha256"):
        raise ChangedProblemError(f"{source['path']} has changed {changed}")
    if code is not None:
        name = source["path"] if source and Path(code).is_absolute() else code
        raise BadInputError(
            f"{folder} would run the Python code in {code}, which you have never named, or which "
            f"has changed since. If you trust it, run `ticks trust {shlex.quote(name)}`, or call "
            "ct_core.trust"
        )
    problem = make_problem(args)
    if args.env_fingerprint and not are_alike(fingerprint(problem), args.env_fingerprint):
        problem.env.close()
        raise ChangedProblemError(f"The behaviour of {args.env_id} has changed {changed}")
    return problem
