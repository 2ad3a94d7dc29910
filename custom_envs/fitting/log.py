"""A plant's readings, cut into stretches within which nothing is missing."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.fitting.timeline import GAP, Timeline
from custom_envs.sde import ProblemWarning

Flags = NDArray[np.bool_]

MOST_REPEATS = 0.1  # the share of the rows that may have their predecessor's time
JUMP = 8  # a change of the state that is so many times its neighbours' may be a jump
LEAST_JUMP = 0.25  # as a share of the state's range
NEIGHBOURS = np.abs(np.arange(-4, 5)) > 1  # not the very next: a spike jumps back at once


@dataclass(frozen=True)
class Log:
    """Each row's action is held until the next row.

    Attributes:
        intervals: (rows,): the time until the next row, or 0 where a stretch ends.
        is_start: (rows,): whether an episode begins there. A stretch after a gap begins none.
    """

    states: Array
    actions: Array
    intervals: Array
    is_start: Flags

    @classmethod
    def of(
        cls, times: Array, states: Array, actions: Array, rows: NDArray[np.intp], source: str
    ) -> Self:
        """From one table, whose cells are NaN where they were empty."""
        changes = np.diff(times)
        if np.count_nonzero(changes < 0) > np.count_nonzero(changes > 0):  # the newest row is first
            return cls.of(times[::-1], states[::-1], actions[::-1], rows[::-1], source)
        is_whole = np.isfinite(np.column_stack([times, states, actions])).all(axis=1)
        if not is_whole.all():
            warnings.warn(
                f"{source}: left out {np.count_nonzero(~is_whole):,} rows with an empty cell, the "
                f"first of them row {rows[~is_whole].min()}",
                ProblemWarning,
                stacklevel=4,
            )
        # Across a row that is left out, the last action still holds only if that row had it too.
        is_held = np.append(True, (actions[1:] == actions[:-1]).all(axis=1))
        unknown_changes = np.cumsum(~is_whole & ~is_held)[is_whole]
        is_cut = np.diff(unknown_changes, append=0) != 0

        timeline = Timeline(times[is_whole], np.hstack([states, actions])[is_whole])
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
        is_copy = is_repeat & (states == np.roll(states, -1, axis=0)).all(axis=1)
        if np.count_nonzero(clashes := is_repeat & ~is_copy) > MOST_REPEATS * len(times):
            raise ValueError(
                f"row {rows[clashes][0]} and many others have the time of the next row, and other "
                "readings: log the time with more digits"
            )
        is_cut |= np.isinf(changes)
        if len(known := changes[np.isfinite(changes) & ~is_repeat]):
            is_cut |= changes > GAP * np.quantile(known, 0.9)
        log = cls(states, actions, np.where(is_cut, 0, changes), timeline.is_start)
        return log.rows(~is_repeat | timeline.is_start)

    @classmethod
    def joined(cls, logs: Sequence["Log"]) -> Self:
        return cls(*map(np.concat, zip(*(vars(log).values() for log in logs), strict=True)))

    def rows(self, kept: Flags) -> Self:
        return type(self)(*(part[kept] for part in vars(self).values()))

    @property
    def steps(self) -> NDArray[np.intp]:
        """The rows that have a next one in their stretch."""
        return np.flatnonzero(self.intervals)

    @property
    def stretches(self) -> NDArray[np.intp]:
        """(stretches, 2): the first row of each, and the one after its last."""
        ends = np.flatnonzero(self.intervals == 0) + 1
        return np.column_stack([np.append(0, ends[:-1]), ends])

    @property
    def usual_interval(self) -> float:
        return float(np.median(self.intervals[self.steps]))

    def without_jumps(self) -> tuple[Self, int]:
        """Cut where the state jumps and no action explains it, as at a reset or a sensor's fault.

        Also returns the number of cuts.
        """
        steps = self.steps
        low, high = np.quantile(self.states, [0.1, 0.9], axis=0)
        moves = np.diff(self.states, axis=0)[steps] / np.where(high > low, high - low, np.inf)
        sizes = np.linalg.norm(moves, axis=1)
        nearby = scipy.ndimage.maximum_filter(sizes, footprint=NEIGHBOURS)
        is_jump = sizes > np.maximum(JUMP * nearby, LEAST_JUMP)
        if is_jump.any():
            pushes = np.diff(self.actions, axis=0, prepend=self.actions[:1])[steps]
            pushes = pushes / np.where(pushes.any(axis=0), np.abs(pushes).max(axis=0), 1)
            explained = pushes @ np.linalg.lstsq(pushes, moves)[0]
            is_jump &= np.linalg.norm(moves - explained, axis=1) > sizes / 2
        intervals = self.intervals.copy()
        intervals[steps[is_jump]] = 0
        log = replace(self, intervals=intervals)
        is_in_a_stretch = (intervals > 0) | (np.roll(intervals, 1) > 0)
        return log.rows(is_in_a_stretch), int(np.count_nonzero(is_jump))

    def thinned(self, factor: int) -> Self:
        """One in so many rows of each stretch and its last, with the mean action in between."""
        if factor == 1:
            return self
        firsts, ends = self.stretches.T
        places = np.arange(len(self.states)) - np.repeat(firsts, ends - firsts)
        kept = np.flatnonzero((places % factor == 0) | (self.intervals == 0))
        intervals = np.add.reduceat(self.intervals, kept)
        impulses = np.add.reduceat(self.intervals[:, None] * self.actions, kept)
        actions = self.actions[kept]
        np.divide(impulses, intervals[:, None], out=actions, where=intervals[:, None] > 0)
        return type(self)(self.states[kept], actions, intervals, self.is_start[kept])
