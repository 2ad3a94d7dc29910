"""From the words of a command line to a dataclass of flags, or to an error of one line."""

import contextlib
import difflib
import io
import itertools
import sys
from collections.abc import Sequence
from dataclasses import MISSING, field, fields, make_dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import tyro

from ct_core.flags.args import CommonArgs, json_object
from ct_core.support import BadInputError, as_bad_input, check_paths, flag
from custom_envs import checks

Flags = TypeVar("Flags")

_KINDS = {int: "an integer", float: "a number", Path: "a path", str: "a word"}


def parse_flags(args_class: type[Flags], argv: Sequence[str] | None = None) -> Flags:
    """The flags in `argv` (default: the command line's), or a `BadInputError` of one line."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not {"-h", "--help"}.isdisjoint(words):
        tyro.cli(args_class, args=["--help"])
    if (parsed := _parsed(args_class, words)) is None:
        raise BadInputError(_diagnosis(args_class, words))
    args, unknown = parsed
    if unknown:
        options = [word.partition("=")[0] for word in unknown if word.startswith("--")] or unknown
        guess = difflib.get_close_matches(options[0], list(map(flag, _hints(args_class))), 1)
        hint = f" (did you mean {guess[0]}?)" if guess else ""
        raise BadInputError(f"Unrecognized options: {', '.join(options)}{hint}")
    with as_bad_input():
        check_paths(args)
    if isinstance(args, CommonArgs):
        typed = {_field_of(word) for word in words if word.startswith("--")}
        args.given_flags = frozenset(name for name in vars(args) if {name, f"no_{name}"} & typed)
    return args


def _parsed(args_class: type[Flags], words: list[str]) -> tuple[Flags, list[str]] | None:
    # tyro prints a bad value's box even without console_outputs.
    with contextlib.suppress(SystemExit), contextlib.redirect_stderr(io.StringIO()):
        return tyro.cli(args_class, args=words, return_unknown_args=True, console_outputs=False)
    return None


def _diagnosis(args_class: type[Any], words: list[str]) -> str:
    """Which flag tyro refused, found by giving it each one alone, and what that flag takes."""
    hints, annotated = _hints(args_class), get_type_hints(args_class, include_extras=True)
    starts = [index for index, word in enumerate(words) if word.startswith("--")]
    for start, end in itertools.pairwise([*starts, len(words)]):
        if (name := _field_of(words[start])) in hints:
            alone = make_dataclass("Alone", [(name, annotated[name], field(default=tyro.MISSING))])
            if hints[name] is not bool and _parsed(alone, words[start:end]) is None:
                values = [*words[start].split("=", 1)[1:], *words[start + 1 : end]]
                return f"{flag(name)}: {_complaint(hints[name], values)}"
    given = {_field_of(words[start]) for start in starts}
    for item in fields(args_class):
        if item.default is item.default_factory is MISSING and item.name not in given:
            return f"{flag(item.name)} is required"
    return f"cannot read {checks.brief(' '.join(words))}: see --help"


def _complaint(hint: Any, values: list[str]) -> str:
    if get_origin(hint) is dict and values:
        try:
            json_object(values)
        except ValueError as error:
            return str(error)
    got = checks.brief(" ".join(values)) if values else "nothing"
    return f"expected {_expected(hint)}, got {got}"


def _expected(hint: Any) -> str:
    parts = [part for part in get_args(hint) if part not in (type(None), ...)]
    if get_origin(hint) is Literal:
        return f"one of {', '.join(map(str, parts))}"
    if get_origin(hint) is dict:
        return "a JSON object"
    if get_origin(hint) in (list, tuple):
        return f"values that are each {_expected(parts[0])}"
    return " or ".join(map(_expected, parts)) if parts else _KINDS.get(hint, "another value")


def _hints(args_class: type[Any]) -> dict[str, Any]:
    hints = get_type_hints(args_class)
    return {item.name: hints[item.name] for item in fields(args_class)}


def _field_of(word: str) -> str:
    return word[2:].partition("=")[0].replace("-", "_")
