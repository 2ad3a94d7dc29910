"""An agent's command line: parse the flags, train, and turn the outcome into an exit status."""

import contextlib
import io
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, TypeVar

import tyro
from rich.text import Text

from ct_core.errors import BadInputError, StorageError
from ct_core.scoring import Result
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
    except (BadInputError, CoefficientError, StorageError) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        sys.exit(STORAGE_FAILED if isinstance(error, StorageError) else BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def parse_flags(args_class: type[ArgsT], argv: Sequence[str] | None = None) -> ArgsT:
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
