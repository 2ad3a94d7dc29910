"""A plant's readings, cut into stretches within which every action is known."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.fitting.timeline import GAP, Timeline
from custom_envs.sde import ProblemWarning

Flags = NDArray[np.bool_]

MOST_REPEATS = 0.1  # the share of the rows that may have their predecessor's time


@dataclass(frozen=True)
class Log:
    """Each row's action is held until the next row.

    Attributes:
        states: (rows, d): the readings, with NaN where there is none.
        actions: (rows, m), with any disturbances last.
        intervals: (rows,): the time until the next row, or 0 where a stretch ends.
        is_start: (rows,): whether an episode begins there. A stretch after a gap begins none.
        numbers: (rows, 2): which of the logs each row is from, and its number there.
    """

    states: Array
    actions: Array
    intervals: Array
    is_start: Flags
    numbers: NDArray[np.intp]

    @classmethod
    def of(
        cls,
        times: Array,
        states: Array,
        actions: Array,
        rows: NDArray[np.intp],
        source: str,
        place: int = 0,
    ) -> Self:
        """From one table, whose cells are NaN where they were empty."""
        changes = np.diff(times)
        if np.count_nonzero(changes < 0) > np.count_nonzero(changes > 0):  # the newest row is first
            return cls.of(times[::-1], states[::-1], actions[::-1], rows[::-1], source, place)
        has_gap = np.isnan(np.column_stack([times, states, actions])).any(axis=1)
        is_whole = np.isfinite(np.column_stack([times, actions])).all(axis=1)
        if has_gap.any():
            warnings.warn(
                f"{source}: left out the empty cells of {np.count_nonzero(has_gap):,} rows, the "
                f"first of them row {rows[has_gap].min()}",
                ProblemWarning,
                stacklevel=4,
            )
        # Across a row that is left out, the last action still holds only if that row had it too.
        is_held = np.append(True, (actions[1:] == actions[:-1]).all(axis=1))
        unknown_changes = np.cumsum(~is_whole & ~is_held)[is_whole]
        is_cut = np.diff(unknown_changes, append=0) != 0

        timeline = Timeline(times[is_whole], np.nan_to_num(np.hstack([states, actions])[is_whole]))
        if timeline.setbacks:
            warnings.warn(
                f"{source}: cut at {len(timeline.setbacks):,} rows where the time goes back within "
                f"an episode, the first of them row {rows[is_whole][timeline.setbacks].min()}",
                ProblemWarning,
                stacklevel=4,
            )
        kept = np.flatnonzero(is_whole)[timeline.order]
        states, actions, rows = states[kept], actions[kept], rows[kept]
        is_cut = is_cut[timeline.order]

        changes = timeline.changes
        is_repeat = changes == 0
        is_copy = is_repeat & ~(np.abs(states - np.roll(states, -1, axis=0)) > 0).any(axis=1)
        if np.count_nonzero(clashes := is_repeat & ~is_copy) > MOST_REPEATS * len(times):
            raise ValueError(
                f"row {rows[clashes][0]} and many others have the time of the next row, and other "
                "readings: log the time with more digits"
            )
        is_cut |= np.isinf(changes)
        if len(known := changes[np.isfinite(changes) & ~is_repeat]):
            is_cut |= changes > GAP * np.quantile(known, 0.9)
        numbers = np.column_stack([np.full_like(rows, place), rows])
        log = cls(states, actions, np.where(is_cut, 0, changes), timeline.is_start, numbers)
        return log.rows(~is_repeat | timeline.is_start)

    @classmethod
    def joined(cls, logs: Sequence["Log"]) -> Self:
        return cls(*(np.concat([getattr(log, own.name) for log in logs]) for own in fields(cls)))

    def rows(self, kept: Flags) -> Self:
        return type(self)(*(getattr(self, own.name)[kept] for own in fields(self)))

    @cached_property
    def steps(self) -> NDArray[np.intp]:
        """The rows that have a next one in their stretch."""
        return np.flatnonzero(self.intervals)

    @cached_property
    def stretches(self) -> NDArray[np.intp]:
        """(stretches, 2): the first row of each, and the one after its last."""
        ends = np.flatnonzero(self.intervals == 0) + 1
        return np.column_stack([np.append(0, ends[:-1]), ends])

    @cached_property
    def usual_interval(self) -> float:
        return float(np.median(self.intervals[self.steps]))

    @cached_property
    def clock(self) -> Array:
        """The logged time before each row."""
        return np.append(0, self.intervals[:-1].cumsum())

    def mean_actions(self, rows: NDArray[np.intp], edges: Array, delays: Array) -> Array:
        """What reaches the plant between (..., pieces + 1) `edges`: (..., pieces, m).

        Those are times on `clock`, in the stretches of `rows`. Before it, a stretch's first action
        is taken to have held.
        """
        firsts = self.stretches[self.stretches[:, 1].searchsorted(rows, "right"), :1]
        began = self.clock[firsts]
        impulses = [
            np.interp(np.maximum(edges - delay, began), self.clock, sums)
            + np.minimum(edges - delay - began, 0) * (column[firsts] - column[0])
            for delay, column, sums in zip(delays, self.actions.T, self._impulses, strict=True)
        ]
        lengths = np.maximum(np.diff(edges), np.finfo(float).tiny)
        return np.asarray(self.actions[0] + np.moveaxis(np.diff(impulses) / lengths, 0, -1))

    @cached_property
    def _impulses(self) -> Array:
        """(m, rows): the integral of each action less its first value, which keeps the digits."""
        pushes = self.intervals * (self.actions - self.actions[0]).T
        return np.pad(pushes[:, :-1].cumsum(axis=1), ((0, 0), (1, 0)))
