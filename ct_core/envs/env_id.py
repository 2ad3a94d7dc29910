"""From --env-id to Gymnasium's spec: `Name-v0`, `module:Name-v0` or `path/to/file.py:Name-v0`."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
import warnings
from pathlib import Path
from types import ModuleType

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from ct_core.flags import CommonArgs

# What each file registered, by its path and content: two files may use the same id.
_REGISTERED: dict[tuple[Path, str], dict[str, EnvSpec]] = {}
# The modules that each file imported from its own folder: their paths, and what they held.
_HELPERS: dict[Path, dict[str, tuple[Path, bytes]]] = {}


def find_spec(args: CommonArgs) -> EnvSpec:
    """The spec of `args.env_id`, once its file or module has been imported."""
    where, _, name = args.env_id.rpartition(":")
    own: dict[str, EnvSpec] = {}
    if (source := env_source(args)) is not None:
        own = _run_file(Path(source["path"]), source["sha256"])
    elif where:
        search_working_directory()
        importlib.import_module(where)
    namespace, stem, version = parse_env_id(name)
    latest = find_highest_version(namespace, stem)
    name = get_env_id(namespace, stem, latest if version is None else version)
    if own and name not in gym.registry:
        raise ValueError(f"{where} registers {', '.join(own)}, and no {name}")
    return own.get(name) or gym.spec(name)


def env_source(args: CommonArgs) -> dict[str, str] | None:
    """The path and digest of the file in `args.env_id`, if it names one.

    A stored run's file is sought where it was, and then from the working directory.
    """
    if args.env_id.endswith(".py"):
        raise ValueError(f"add the id that the file registers, as in {args.env_id}:Name-v0")
    if not (where := args.env_id.rpartition(":")[0]).endswith(".py"):
        return None
    file, stored = Path(where).expanduser(), args.env_source or {}
    if stored.get("env_id") == args.env_id and Path(stored.get("path", "")).is_file():
        file = Path(stored["path"])
    try:
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from error
    return {"env_id": args.env_id, "path": str(file.resolve()), "sha256": digest}


def _run_file(file: Path, digest: str) -> dict[str, EnvSpec]:
    _forget_edited_helpers(file)
    if (file, digest) in _REGISTERED:
        return _REGISTERED[file, digest]
    _REGISTERED[file, digest], before = {}, dict(gym.registry)  # first: the file may name itself
    _add_to_path(file.parent)  # as when it is run, it may import the files beside it
    module = ModuleType(f"_env_file_{digest[:16]}")
    sys.modules[module.__name__] = module  # dataclasses and entry points look here
    module.__file__ = str(file)
    loaded_before = set(sys.modules)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except Exception as error:
        del _REGISTERED[file, digest]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" in line {frame.lineno}" for frame in frames if frame.filename == str(file)]
        raise ValueError(f"{type(error).__name__}{''.join(lines[-1:])}: {error}") from error
    _note_helpers(file, loaded_before)
    own = {name: spec for name, spec in gym.registry.items() if before.get(name) is not spec}
    _REGISTERED[file, digest] = own
    return own


def search_working_directory() -> None:
    """Let an import find a module there, as it would under `python -m`."""
    _add_to_path(Path.cwd())


def _forget_edited_helpers(file: Path) -> None:
    """Have `file` run afresh if a module beside it, which it imported, has been edited since."""
    helpers = _HELPERS.get(file, {})
    if all(path.is_file() and path.read_bytes() == text for path, text in helpers.values()):
        return
    for name, (path, _) in _HELPERS.pop(file).items():
        sys.modules.pop(name, None)
        # Python would take it for current, if the edit kept the size within one second.
        Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
    for key in [key for key in _REGISTERED if key[0] == file]:
        del _REGISTERED[key]


def _note_helpers(file: Path, loaded_before: set[str]) -> None:
    for name in sys.modules.keys() - loaded_before:
        path = Path(getattr(sys.modules[name], "__file__", None) or "")
        is_beside = path.is_relative_to(file.parent / name.partition(".")[0])
        if is_beside or path == file.with_name(f"{name}.py"):
            _HELPERS.setdefault(file, {})[name] = path, path.read_bytes()


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
