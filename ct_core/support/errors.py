"""The errors that a command reports in one line, without a traceback."""

import contextlib
from collections.abc import Iterator
from pathlib import Path


class BadInputError(ValueError):
    """A flag, an env or a run folder cannot be used. The message names it."""


class StorageError(OSError):
    """A run folder could not be written to. What it already held is intact."""


@contextlib.contextmanager
def as_bad_input(source: str = "") -> Iterator[None]:
    """Report a ValueError from checking `source` as bad input."""
    try:
        yield
    except ValueError as error:
        raise BadInputError(f"{source}: {error}" if source else str(error)) from error


@contextlib.contextmanager
def writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {file}: {error.strerror}") from error
