"""What can go wrong with a problem."""

from collections.abc import Iterable


class DivergenceError(FloatingPointError):
    """A state or a reward is no longer finite. `copies` lists those rows of the batch."""

    def __init__(self, message: str, copies: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.copies = [int(copy) for copy in copies]


class CoefficientError(ValueError):
    """A coefficient function failed, or returned something other than its contract says."""


class ProblemWarning(UserWarning):
    """The env works, but is probably not the problem that was meant."""


class UnboundedError(ValueError):
    """Without a clip, larger actions earn ever more."""
