"""The errors that a command reports in one line, without a traceback."""


class BadInputError(ValueError):
    """A flag, an env or a run folder cannot be used. The message names it."""


class StorageError(OSError):
    """A run folder could not be written to. What it already held is intact."""
