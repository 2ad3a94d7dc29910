"""config.json: from a run's flags to the file, and from files back to the flags of a batch."""

import platform
import uuid
from dataclasses import asdict, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ct_core.envs import are_alike
from ct_core.flags import ENV_FLAGS, ArgsT, CommonArgs
from ct_core.storage.migrations import IMPLIED_KEYWORDS
from ct_core.storage.run_folder import RunFolder
from ct_core.support import BadInputError, as_bad_input, flag
from custom_envs import read_env_file

Config = dict[str, Any]

# What a resumed run may change: how long and where it runs, but not what it computes.
_HOW_LONG = ("episodes", "cpu_limit", "eval_episodes", "score_episodes", "yardstick")
_WHERE = ("backend", "cuda", "threads")
_WHAT_IS_KEPT = ("checkpoint_seconds", "snapshots", "keep_best", "capture_video", "track")
ADJUSTABLE = (*_HOW_LONG, *_WHERE, *_WHAT_IS_KEPT, "wandb_project_name", "wandb_entity")
# What may differ between the folders of one batch.
_PER_FOLDER = {"seed", "num_seeds", "seed_loop", "exp_name", "runs_dir", "resume"}
_PER_FOLDER |= {"env_file", "env_source", "env_fingerprint"}
_PACKAGES = ("ticks-to-flows", "gymnasium", "llvmlite", "numpy", "scipy", "torch")


def new_configs(agent: str, args: CommonArgs, env_keywords: dict[str, Any]) -> list[Config]:
    """One config for each seed of a new run."""
    versions = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    shared = {"agent": agent, **asdict(args), "env_keywords": env_keywords, "versions": versions}
    seeds = range(args.seed, args.seed + args.num_seeds)
    return [shared | {"seed": seed, "run_id": uuid.uuid4().hex} for seed in seeds]


def env_keywords(config: Config) -> dict[str, Any]:
    """All the keywords of a stored run's env, the defaults included."""
    stored = config.get("env_keywords")
    keywords = IMPLIED_KEYWORDS | (stored if isinstance(stored, dict) else {})
    if keywords.get("u_min") is None and isinstance(bound := keywords.get("u_max"), int | float):
        keywords["u_min"] = -bound
    if isinstance(nominal := keywords["u_nominal"], list) and not any(nominal):
        keywords["u_nominal"] = None
    return keywords


def stored_args(args_class: type[ArgsT], folder: RunFolder, config: Config | None = None) -> ArgsT:
    """The flags in `folder`, or in its `config` if that has been read.

    One that was added to the agent since takes its default.
    """
    config = config or folder.read_json(folder.config)
    with as_bad_input(f"cannot read {folder.config}"):
        for key in ("agent", "run_id", "seed", "width", "episodes", "runs_dir", "beta"):
            if key not in config or (config[key] is None and key != "episodes"):
                raise ValueError(f"it has no {key!r}")
        stored = {
            item.name: config[item.name] for item in fields(args_class) if item.name in config
        }
        stored["runs_dir"] = Path(str(config["runs_dir"]))
        if config.get("env_file") is not None:
            stored["env_file"] = Path(str(config["env_file"]))
        args = args_class(**stored)
        replace(args, num_seeds=1).validate()
    return args


def resumed_args(given: ArgsT, agent: str) -> tuple[ArgsT, list[RunFolder]]:
    """The flags and the folders of the batch that `given.resume` names."""
    if not given.resume:
        raise BadInputError("--resume needs at least one seed folder")
    paths = {Path(path).resolve(): Path(path) for path in given.resume}
    folders = [RunFolder(path) for path in paths.values()]
    for folder in folders:
        if not folder.config.is_file():
            raise BadInputError(f"--resume {folder.path}: not a seed folder (no config.json)")
        if (trained_by := folder.read_json(folder.config).get("agent")) not in (agent, None):
            raise BadInputError(f"--resume {folder.path}: it was trained by {trained_by}.py")
    stored = [stored_args(type(given), folder) for folder in folders]

    keywords, changes = env_keywords(folders[0].read_json(folders[0].config)), {}
    requested = given.requested()
    for name in (item.name for item in fields(given) if item.name not in ("resume", "next_seed")):
        value, values = getattr(given, name), [getattr(args, name) for args in stored]
        if name in requested and name in ADJUSTABLE:
            changes[name] = value
            continue
        # An env flag that was left out had its keyword's value.
        in_effect = keywords.get(ENV_FLAGS.get(name, "")) if values[0] is None else values[0]
        accepted = [*values, len(folders) if name == "num_seeds" else in_effect]
        if name == "integrator" and stored[0].env_step and stored[0].env_step["is_automatic"]:
            accepted += ["auto", keywords.get(name)]
        if name in requested and value not in accepted:
            raise BadInputError(
                f"{flag(name)} {value} cannot change a resumed run, which has {in_effect!s:.200}"
            )
        if name not in _PER_FOLDER and (name not in ADJUSTABLE or name == "episodes"):
            for folder, other in zip(folders, values, strict=True):
                if other != values[0]:
                    raise BadInputError(
                        f"--resume: {folders[0].path} and {folder.path} differ in "
                        f"{flag(name.removesuffix('_keywords'))}, so resume them separately"
                    )
    for folder, args in zip(folders, stored, strict=True):
        if not are_alike(args.env_fingerprint, stored[0].env_fingerprint):
            raise BadInputError(
                f"--resume: {folders[0].path} and {folder.path} were trained on two versions of "
                f"{args.env_id}, so resume them separately"
            )
    if given.env_file is not None and Path(given.env_file).expanduser().exists():
        with as_bad_input(f"--env-file {given.env_file}"):
            if (
                read_env_file(given.env_file, stored[0].keys_of_env_file)
                != stored[0].env_file_keywords
            ):
                raise ValueError("it has changed since the run began; leave it out to resume")
    return replace(stored[0], **changes, num_seeds=len(folders)), folders
