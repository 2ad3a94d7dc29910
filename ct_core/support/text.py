"""Users' names and paths, on their way into a message, a file name or a figure."""

import os
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

MAX_NAME_BYTES = 255  # of a file or a folder, on every common file system


def flag(name: str) -> str:
    """The command-line spelling of a field."""
    return "--" + name.replace("_", "-")


def printable(text: object) -> str:
    """`text` with an escape for each control character, and each byte that was not UTF-8."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def check_paths(flags: object) -> None:
    """Raise a ValueError for the first path among a dataclass's fields that no file can have."""
    for item in fields(flags) if is_dataclass(flags) else ():
        value = getattr(flags, item.name)
        for path in value if isinstance(value, list) else [value]:
            if isinstance(path, Path):
                check_path(flag(item.name), path)


def check_path(source: str, path: Path) -> None:
    if (
        longest := max((len(os.fsencode(part)) for part in path.parts), default=0)
    ) > MAX_NAME_BYTES:
        raise ValueError(
            f"{source} {path!s:.60}...: a name in this path has {longest} bytes, above the limit "
            f"of {MAX_NAME_BYTES}"
        )


def plain(value: Any) -> Any:
    """The JSON form of a path or a NumPy value; anything else is only described."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
