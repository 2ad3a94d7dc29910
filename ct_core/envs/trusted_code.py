"""The Python files and modules that this user has named, and that a stored run may therefore run.

A run folder may come from anyone, and its config.json says which code defines its env. As with
Jupyter's trust in notebooks, the record is kept in the user's own data folder.
"""

import contextlib
import hashlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from ct_core.envs.env_id import env_source, search_working_directory
from ct_core.flags import CommonArgs
from ct_core.support import as_bad_input, helpers_of

_named_in_this_process: set[str] = set()


def trust(file_or_module: str | Path) -> list[str]:
    """Let stored runs import this module, or run this Python file as it is now.

    That covers the files which it imports from its own folder. Returns all that it covers.
    """
    name = str(file_or_module)
    with as_bad_input(name):
        return note_as_named(CommonArgs(env_id=name if ":" in name else f"{name}:"))


def note_as_named(args: CommonArgs) -> list[str]:
    """The user has given these flags, and so has asked for their code to run. Returns its names."""
    code = dict(_code_in(args))
    for key in code.values():
        _named_in_this_process.add(key)
        with contextlib.suppress(OSError):  # with a read-only home, it must be named each time
            _folder().mkdir(parents=True, exist_ok=True)
            (_folder() / key).touch()
    return list(code)


def untrusted_code(args: CommonArgs) -> str | None:
    """The first file or module that these stored flags would run, and that was never named."""
    for name, key in _code_in(args):
        is_loaded = name in sys.modules  # so importing it runs nothing
        if not (is_loaded or key in _named_in_this_process or (_folder() / key).exists()):
            return name
    return None


def _code_in(args: CommonArgs) -> Iterator[tuple[str, str]]:
    """Each file or module, with a key. A file's stands for its place and its text."""
    if (source := env_source(args)) is not None:
        yield source["path"], _key(source["path"], source["sha256"])
        for helper in helpers_of(Path(source["path"])):
            yield str(helper), _key(str(helper), hashlib.sha256(helper.read_bytes()).hexdigest())
    ids = [args.env_id] * (source is None)
    ids += _inner_ids((args.env_file_keywords or {}) | args.env_kwargs)
    for module in filter(None, (env_id.rpartition(":")[0] for env_id in ids)):
        yield module, _key(module, _place_of(module))


def _inner_ids(keywords: Mapping[str, Any]) -> Iterator[str]:
    """`MixedCopies-v0` hands its `system` to `gym.make`, which imports a module named in it."""
    if isinstance(keywords.get("system"), str):
        yield keywords["system"]
    if isinstance(keywords.get("system_kwargs"), Mapping):
        yield from _inner_ids(keywords["system_kwargs"])


def _place_of(module: str) -> str:
    """Where an import would find it: another folder's module of the same name is other code."""
    search_working_directory()
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])  # this runs none of it
    except ValueError:  # it is loaded, and came from no file
        return ""
    if spec is None:
        raise ValueError(f"No module named {module!r}")
    return spec.origin or str(list(spec.submodule_search_locations or ()))


def _key(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _folder() -> Path:
    return platformdirs.user_data_path("ticks-to-flows") / "trusted"
