"""An agent's command line: parse the flags, train, and turn the outcome into an exit status."""

import contextlib
import errno
import io
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, TypeVar

import tyro
from rich.text import Text

from ct_core.args import CommonArgs
from ct_core.errors import BadInputError, StorageError, as_bad_input
from ct_core.scoring import Result
from ct_core.text import check_paths, printable
from custom_envs import CoefficientError

ArgsT = TypeVar("ArgsT")

DIVERGED, BAD_INPUT, STORAGE_FAILED, INTERRUPTED = 1, 2, 74, 130


def main(
    args_class: type[ArgsT],
    train: Callable[[ArgsT], Sequence[Result]],
    argv: Sequence[str] | None = None,
) -> NoReturn:
    """Run `train` on the flags in `argv` (default: the command line's) and exit."""
    with exit_status_for_errors():
        results = train(parse_flags(args_class, argv))
    sys.exit(DIVERGED if any(result.summary["status"] == "diverged" for result in results) else 0)


@contextlib.contextmanager
def exit_status_for_errors() -> Iterator[None]:
    """Exit with one line and no traceback on bad input, a failed write or an interrupt."""
    try:
        yield
    except (BadInputError, CoefficientError, OSError) as error:
        foreseen = not isinstance(error, OSError) or error.errno == errno.ENAMETOOLONG
        if not (foreseen or isinstance(error, StorageError)):
            raise
        print("error:", printable(" ".join(str(error).split())), file=sys.stderr)
        sys.exit(BAD_INPUT if foreseen else STORAGE_FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def parse_flags(args_class: type[ArgsT], argv: Sequence[str] | None = None) -> ArgsT:
    """The flags in `argv` (default: the command line's), or a `BadInputError` of one line."""
    words = sys.argv[1:] if argv is None else argv
    args = _parse(args_class, words)
    with as_bad_input():
        check_paths(args)
    if isinstance(args, CommonArgs):
        typed = {word[2:].partition("=")[0].replace("-", "_") for word in words if word[:2] == "--"}
        args.given_flags = frozenset(name for name in vars(args) if {name, f"no_{name}"} & typed)
    return args


def _parse(args_class: type[ArgsT], argv: Sequence[str]) -> ArgsT:
    """`tyro.cli`, with its boxed complaints cut down to the message of a `BadInputError`."""
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            return tyro.cli(args_class, args=argv)
        except SystemExit as stop:
            if not stop.code:  # --help
                raise
    # The box has a title, then the cause, then hints, with rules between them.
    _, _, box = Text.from_ansi(complaint.getvalue()).plain.partition("\n")
    box = box.replace("│", " ")
    cause = next((part for part in re.split(r"[─-]{8,}", box) if part.strip()), "bad flags")
    guess = re.search(r"Perhaps you meant:\s*(--[\w-]+)", box)
    cause = " ".join(cause.partition("Got errors:")[0].split())
    raise BadInputError(f"{cause} (did you mean {guess[1]}?)" if guess else cause)
