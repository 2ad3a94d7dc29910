"""An agent's command line: parse the flags, train, and turn the outcome into an exit status."""

import contextlib
import errno
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from ct_core.flags import Flags, parse_flags
from ct_core.result import Result
from ct_core.support import BadInputError, StorageError, printable
from custom_envs import CoefficientError

DIVERGED, BAD_INPUT, STORAGE_FAILED, INTERRUPTED = 1, 2, 74, 130


def main(
    args_class: type[Flags],
    train: Callable[[Flags], Sequence[Result]],
    argv: Sequence[str] | None = None,
) -> NoReturn:
    """Run `train` on the flags in `argv` (default: the command line's) and exit."""
    if argv is None:
        gc.freeze()  # or each full collection, and the exit, would walk all the libraries again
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
