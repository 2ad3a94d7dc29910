"""From an agent's flags, some with several values, to the flags of each cell."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, get_args, get_origin, get_type_hints

from ct_core import BadInputError, CommonArgs, parse_flags
from ct_core.support import as_bad_input, flag

MAX_CELLS = 10_000
Words = Mapping[str, list[str]]  # by field name: the values as typed


def group_words(argv: Sequence[str]) -> dict[str, list[str]]:
    """Each flag with the words that follow it."""
    groups: dict[str, list[str]] = {}
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            if (name := name.replace("-", "_")) in groups:
                raise BadInputError(f"{flag(name)} is given twice: list its values after one")
            groups[name] = [value] if equals else []
        elif groups:
            groups[name].append(word)
        else:
            raise BadInputError(f"{word!r} follows no flag")
    return groups


def cells(args_class: type[CommonArgs], words: Words) -> tuple[list[str], list[dict[str, Any]]]:
    """The names of the flags that vary, and all the given flags of each combination."""
    for name in words.keys() & {"resume", "runs_dir"}:
        raise BadInputError(
            f"{flag(name)}: a sweep keeps its runs in --out, and resumes them itself"
        )
    hints = get_type_hints(args_class, include_extras=True)
    axes = (set(typed) for name, typed in words.items() if not _takes_a_list(hints.get(name)))
    check_count(math.prod(len(axis) or 1 for axis in axes))
    values = dict(_parsed(args_class, name, hints.get(name), words[name]) for name in words)
    grid = [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]
    for flags in grid:
        with as_bad_input():
            args_class(**flags).validate()
    return [name for name, options in values.items() if len(options) > 1], grid


def check_count(cells: int) -> None:
    if cells > MAX_CELLS:
        raise BadInputError(f"the grid has {cells:,} cells, above the limit of {MAX_CELLS:,}")


def shared_out(words: Words, classes: Sequence[type[CommonArgs]]) -> list[Words]:
    """Each agent's flags. One that none has goes to all, whose parser then names the mistake."""
    known = [{p + item.name for item in fields(cls) for p in ("", "no_")} for cls in classes]
    anywhere = set[str]().union(*known)
    return [{k: x for k, x in words.items() if k in own or k not in anywhere} for own in known]


def as_words(name: str, values: Sequence[str]) -> list[str]:
    """A flag and its values for a parser, which must not take a value like -a for a flag."""
    is_dashed = len(values) == 1 and values[0].startswith("-")
    return [f"{flag(name)}={values[0]}"] if is_dashed else [flag(name), *values]


def _takes_a_list(hint: Any) -> bool:
    return get_origin(hint) in (list, tuple) or (
        get_origin(hint) is not dict and any(map(_takes_a_list, get_args(hint)))
    )


def _parsed(
    args_class: type[CommonArgs], name: str, hint: Any, typed: list[str]
) -> tuple[str, list[Any]]:
    """A flag's field and distinct values. The agent's parser reads them, and words any error."""
    for number in (int, float):
        if typed and hint in (number, number | None):  # the parser takes 10 ms for each
            with contextlib.suppress(ValueError):
                return name, list(dict.fromkeys(map(number, typed)))
    if hint is bool and typed:
        if unknown := {word.lower() for word in typed} - {"true", "false"}:
            raise BadInputError(f"{flag(name)} takes True and False, got {unknown.pop()!r}")
        return name, list(dict.fromkeys(word.lower() == "true" for word in typed))
    groups = [typed] if _takes_a_list(hint) or not typed else [[w] for w in dict.fromkeys(typed)]
    parsed = [parse_flags(args_class, as_words(name, group)) for group in groups]
    if name not in (item.name for item in fields(args_class)):
        name = name.removeprefix("no_")
    values = [getattr(args, name) for args in parsed]
    return name, [value for index, value in enumerate(values) if value not in values[:index]]
