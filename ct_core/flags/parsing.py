"""From the words of a command line to a dataclass of flags."""

import sys
from collections.abc import Sequence
from typing import TypeVar

import tyro

from ct_core.flags.args import CommonArgs
from ct_core.support import as_bad_input, check_paths

Flags = TypeVar("Flags")


def parse_flags(args_class: type[Flags], argv: Sequence[str] | None = None) -> Flags:
    """The flags in `argv` (default: the command line's). If one is unreadable, exit with 2."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = tyro.cli(args_class, args=words)
    with as_bad_input():
        check_paths(args)
    if isinstance(args, CommonArgs):
        typed = {_field_of(word) for word in words if word.startswith("--")}
        args.given_flags = frozenset(name for name in vars(args) if {name, f"no_{name}"} & typed)
    return args


def _field_of(word: str) -> str:
    return word[2:].partition("=")[0].replace("-", "_")
