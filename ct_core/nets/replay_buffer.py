"""A replay buffer of rows, which forgets the oldest once it is full."""

from typing import Any

import torch
from torch import Generator, Tensor

from ct_core.support import BadInputError

MAX_VALUES = 2**27  # 512 MiB
GROWTH = 1.25


class ReplayBuffer:
    """Holds rows of `width` numbers, and the mean and the deviation of all that it was given."""

    def __init__(self, width: int, max_values: int = MAX_VALUES) -> None:
        self._capacity = max(max_values // width, 1)
        self._rows = torch.empty(0, width)
        self.added = 0
        self.mean = torch.zeros(width, dtype=torch.float64)
        self._squares = torch.zeros_like(self.mean)  # summed, about the mean

    def __len__(self) -> int:
        return min(self.added, self._capacity)

    @property
    def deviation(self) -> Tensor:
        return (self._squares / self.added).sqrt()

    def add(self, rows: Tensor) -> None:
        total = self.added + len(rows)
        self._make_room(min(total, self._capacity))
        places = torch.arange(self.added, total)[-self._capacity :] % self._capacity
        self._rows[places] = rows[-self._capacity :]
        # Chan's rule for merging two variances, which loses no digits to a far origin.
        variance, mean = torch.var_mean(rows.double(), dim=0, correction=0)
        self._squares += len(rows) * (variance + (mean - self.mean) ** 2 * self.added / total)
        self.mean += (mean - self.mean) * len(rows) / total
        self.added = total

    def sample(self, count: int, generator: Generator) -> Tensor:
        """A copy of so many rows, drawn with replacement."""
        return self._rows.index_select(0, torch.randint(len(self), (count,), generator=generator))

    def state_dict(self) -> dict[str, Any]:
        rows = self._rows[: len(self)]
        return {"rows": rows, "added": self.added, "mean": self.mean, "squares": self._squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._make_room(len(state["rows"]))
        self.added = state["added"]
        self._rows[: len(self)] = state["rows"]
        self.mean = state["mean"].clone()
        self._squares = state["squares"].clone()

    def _make_room(self, count: int) -> None:
        held, width = self._rows.shape
        if count <= held:
            return
        try:
            rows = torch.empty(min(max(count, int(GROWTH * held)), self._capacity), width)
        except RuntimeError as error:
            raise BadInputError(
                f"out of memory: a seed's replay buffer cannot grow to {count:,} steps; lower "
                "--episodes or --num-seeds"
            ) from error
        rows[:held] = self._rows
        self._rows = rows
