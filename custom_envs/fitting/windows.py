"""Pieces of a log side by side, so that a filter takes one step of them all at once."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.fitting.log import Flags, Log

FOLDS = 6  # consecutive parts of the log, each of which is held out in turn
MOST_ROWS = 2**14  # that a model is fitted to, and likewise judged on
RESOLUTION = 0.004  # intervals that differ by a smaller share count as equal


def usual(lengths: NDArray[Any]) -> Any:
    """The length of the piece in which a usual row lies, so that many scraps count for little."""
    return np.quantile(lengths, 0.5, weights=lengths, method="inverted_cdf")


@dataclass(frozen=True, eq=False)
class Windows:
    """Arrays have the step first, then the window. A short window repeats its last row."""

    log: Log
    rows: NDArray[np.intp]

    @classmethod
    def of(cls, log: Log, length: int, stride: int = 1, by_fold: bool = False) -> Self:
        """Of up to `length` rows, `stride` apart. With `by_fold`, none spans two folds."""
        edges = log.stretches[:, 1]
        if by_fold:
            edges = np.union1d(edges, -(np.arange(1, FOLDS) * len(log.states) // -FOLDS))
        begins = np.append(0, edges[:-1])
        counts = -((edges - begins) // -(length * stride))
        places = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        spans = np.repeat((edges - begins) / counts, counts)
        firsts, ends = (
            begins.repeat(counts) + np.round((places + x) * spans).astype(int) for x in (0, 1)
        )
        offsets = np.arange(0, (ends - firsts).max(), stride)[:, None]
        return cls(log, firsts + np.minimum(offsets, (ends - 1 - firsts) // stride * stride))

    def at_most(self, rows: int = MOST_ROWS) -> Self:
        """Windows from all over the log, with about so many rows in all."""
        useful = self.rows[:, self.is_real[1]]
        count = useful.shape[1]
        wanted = min(math.ceil(count * rows / self.is_real.sum()), count)
        return replace(self, rows=useful[:, np.arange(wanted) * count // wanted])

    @property
    def usual_length(self) -> int:
        return int(usual(self.is_real.sum(axis=0)))

    @cached_property
    def is_real(self) -> Flags:
        return np.asarray(np.diff(self.rows, axis=0, prepend=-1) > 0)

    @cached_property
    def readings(self) -> Array:
        return np.where(self.is_real[..., None], self.log.states[self.rows], np.nan)

    @cached_property
    def folds(self) -> NDArray[np.intp]:
        return self.rows * FOLDS // len(self.log.states)

    @cached_property
    def intervals(self) -> Array:
        return np.diff(self.log.clock[self.rows], axis=0)

    @cached_property
    def usual_interval(self) -> float:
        return float(self.intervals.sum() / np.count_nonzero(self.intervals))

    @cached_property
    def distinct_intervals(self) -> tuple[Array, NDArray[np.intp]]:
        """Those intervals, and which one each step has."""
        intervals = self.intervals.ravel()
        logarithms = np.log(np.maximum(intervals / self.log.usual_interval, 1e-9))
        _, places = np.unique(np.round(logarithms / RESOLUTION), return_inverse=True)
        means = np.bincount(places, intervals) / np.bincount(places)
        return means, places.reshape(self.intervals.shape)

    @property
    def skips_rows(self) -> bool:
        return bool((np.diff(self.rows, axis=0) > 1).any())

    def actions(self, delays: Array, pieces: int = 1) -> Array:
        """(steps, windows, pieces, m): the mean of what arrives in each equal part of a step."""
        shares = np.linspace(0, 1, pieces + 1)
        edges = self.log.clock[self.rows[:-1], None] + self.intervals[..., None] * shares
        return self.log.mean_actions(self.rows[:-1], edges, delays)
