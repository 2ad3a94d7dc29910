"""Modules and optimizers that know of one seed only, used as one batch of seeds."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


class PerSeed:
    """One module, optimizer or other object for each seed. It does with all what one would do.

    `actor(x)` calls seed i's module on `x[i]`, and stacks the results. `optimizer.step()` steps
    each seed's optimizer. A tensor attribute, such as `actor.log_std`, is the stack of the seeds'
    tensors. `actor[i]` is seed i's own object, and a loop visits them all.
    """

    _members: list[Any]

    def __init__(
        self,
        members: list[Any],
        around_calls: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        vars(self).update(_members=members, _around_calls=around_calls)

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, index: int) -> Any:
        return self._members[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with self._around_calls():
            results = [
                member(
                    *(self._share(value, index) for value in arguments),
                    **{key: self._share(value, index) for key, value in keywords.items()},
                )
                for index, member in enumerate(self)
            ]
        return self._gathered(results)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # copy and pickle ask before there are members
            raise AttributeError(name)
        return self._gathered([getattr(member, name) for member in self])

    def __setattr__(self, name: str, value: Any) -> None:
        for index, member in enumerate(self):
            setattr(member, name, self._share(value, index))

    def __repr__(self) -> str:
        return f"PerSeed({len(self)} x {self[0]!r})" if len(self) else "PerSeed()"

    def _share(self, value: Any, index: int) -> Any:
        """Seed `index`'s part of an argument. What has no axes is the same for all."""
        if isinstance(value, PerSeed) or (isinstance(value, Tensor) and value.ndim):
            if len(value) != len(self):
                got = tuple(value.shape) if isinstance(value, Tensor) else len(value)
                raise ValueError(f"the first axis must be the {len(self)} seeds, got {got}")
            return value[index]
        if type(value) in (tuple, list):  # such as an LSTM's state
            return type(value)(self._share(part, index) for part in value)
        return value

    def _gathered(self, values: list[Any]) -> Any:
        first = values[0]
        if isinstance(first, Tensor):
            return torch.stack(values)
        if isinstance(first, tuple):
            parts = [self._gathered(list(column)) for column in zip(*values, strict=True)]
            return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
        if isinstance(first, Iterator):  # such as parameters()
            return itertools.chain(*values)
        if isinstance(first, int | float | str | None) and values.count(first) == len(values):
            return first
        return PerSeed(values, self._around_calls)
