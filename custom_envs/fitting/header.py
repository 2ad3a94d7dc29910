"""A log's header: which of its cells the user's names stand for."""

import re
import unicodedata
from collections.abc import Sequence

from custom_envs import checks

UNNAMED = "", "index", "Unnamed: 0"  # what users of pandas call a first column that has no name


def columns_of(header: Sequence[str], names: Sequence[str]) -> list[int]:
    """The place of each name. Raises a ValueError unless each has one of its own."""
    columns: list[int] = []
    for name in names:
        if len(found := matches(header, name)) != 1:
            raise ValueError(_not_one_column(header, name, len(found)))
        if found[0] in columns:
            raise ValueError(f"{names[columns.index(found[0])]!r} and {name!r} are one column")
        columns += found
    return columns


def matches(header: Sequence[str], name: str) -> list[int]:
    """The columns that have the name as it is, or else loosely, or else but for a unit."""
    for of_cell, wanted in (
        (str.strip, name.strip()),
        (_plain, _plain(name)),
        (_without_unit, _plain(name)),
        (_plain, _without_unit(name)),
    ):
        if found := [index for index, cell in enumerate(header) if of_cell(cell) == wanted != ""]:
            return found
    return [0] if name in UNNAMED and _begins_unnamed(header) else []


def mentions(line: str, name: str) -> bool:
    """Whether a line may have a column of that name, however it is cut into cells."""
    return name in UNNAMED or _without_unit(name) in _plain(line)


def _plain(name: str) -> str:
    """Without case, spaces and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def _without_unit(name: str) -> str:
    return _plain(re.sub(r"[(\[].*[)\]]\s*$", "", unicodedata.normalize("NFKC", name)))


def _begins_unnamed(header: Sequence[str]) -> bool:
    return bool(header) and not header[0].strip()


def _not_one_column(header: Sequence[str], name: str, count: int) -> str:
    listed = checks.brief([cell.strip() for cell in header], 300)
    amount = f"{count} columns" if count else "no column"
    message = f"it has {amount} called {name!r}; its header is {listed}"
    if not count and _begins_unnamed(header):
        message += '. The first column, which has no name, goes by "index"'
    return message
