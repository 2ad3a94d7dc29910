"""What it means where a log's time goes back: rows out of place, a clock's change, or a restart."""

import itertools

import numpy as np

from custom_envs.checks import Array

MINUTE, HOUR, DAY = 60, 3600, 86_400
GAP = 3  # an interval that is so many times the usual long one is a gap
CLOCK_CHANGES = HOUR, DAY // 2, DAY  # summer time ends; a clock of 12 or of 24 hours runs out
MOST_CROSSINGS = 4  # between two runs of rows, once they are sorted; two episodes have many more
SHUFFLED = 0.4  # a log whose time goes back in such a share of its rows has no order of its own


class Timeline:
    """The rows of one table in the order in which they happened.

    Attributes:
        order: The place of each in the table. Those that an overlapping export repeats are gone.
        changes: The time from each to the next. It is inf where that is not known.
        is_start: Whether an episode begins with it.
        setbacks: The places in the table at which the time goes back for no known reason.
    """

    def __init__(self, times: Array, values: Array) -> None:
        count = len(times)
        is_shuffled = np.count_nonzero(np.diff(times) < 0) > SHUFFLED * count
        self.order = np.argsort(times, kind="stable") if is_shuffled else np.arange(count)
        self._times = times[self.order]
        self._values = values
        steps = np.diff(self._times)
        forward = steps[steps > 0] if (steps > 0).any() else np.ones(1)
        self._short, self._long = np.quantile(forward, [0.05, 0.9])

        self.is_start = np.arange(count) == 0
        self.setbacks: list[int] = []
        self._lost = np.zeros(count)  # the time that the clock has lost before each row
        self._is_kept = np.ones(count, bool)
        self._first = 0  # of the rows since the clock last broke, which are sorted
        self._origin = 0  # the first row of the episode
        is_hourly = self._short <= HOUR <= self._long  # then the autumn's change repeats a time
        begins = 1 + np.flatnonzero((steps < 0) | ((steps == 0) & is_hourly))
        for begin, end in itertools.pairwise([*begins, count]):
            if not self._sort_in(begin, end):
                self._explain(begin, end)
                self._first = begin

        kept = self._is_kept
        self.order = self.order[kept]
        self.is_start = self.is_start[kept]
        changes = np.diff(self._times[kept], append=np.inf) + np.roll(self._lost[kept], -1)
        self.changes: Array = np.where(changes < 0, np.inf, changes)

    def _is_usual(self, interval: Array) -> Array:
        return np.asarray((self._short / 2 <= interval) & (interval <= GAP * self._long))

    def _sort_in(self, begin: int, end: int) -> bool:
        """Sort a run of rising times among the rows before it, if it fills their holes."""
        place = np.searchsorted(self._times[self._first : begin], self._times[begin])
        rows = np.arange(self._first + max(place - 1, 0), end)
        ordered = rows[np.argsort(self._times[rows], kind="stable")]
        is_crossing = np.diff(ordered < begin)
        intervals = np.diff(self._times[ordered])[is_crossing]
        if len(intervals) > MOST_CROSSINGS or not self._is_usual(intervals).all():
            return False
        for column in (self._times, self.order, self._is_kept):
            column[rows] = column[ordered]
        return True

    def _explain(self, begin: int, end: int) -> None:
        """Find why a run of rows begins before the last one has ended."""
        origin, last, time = self._times[[self._origin, begin - 1, begin]]
        is_a_stopwatch = origin < HOUR and time <= origin + self._long
        changes = [own for own in CLOCK_CHANGES if self._is_usual(time + own - last)]
        goes_on = end == begin + 1 or self._times[begin + 1] - time <= GAP * self._long
        if self._repeats(begin, end):
            self._is_kept[begin:end] = self._times[begin:end] > last
        elif changes and not is_a_stopwatch:
            self._lost[begin] = changes[0]
        elif time - origin < last - time and goes_on:
            self._lost[begin] = np.inf
            self.is_start[begin] = True
            self._origin = begin
        else:
            self._lost[begin] = np.inf
            self.setbacks.append(self.order[begin])

    def _repeats(self, begin: int, end: int) -> bool:
        """Whether the run's rows are copies of earlier ones, as far as the two overlap."""
        earlier = self._times[self._first : begin]
        rows = begin + np.flatnonzero(self._times[begin:end] <= earlier[-1])
        twins = self._first + np.searchsorted(earlier, self._times[rows])
        if not np.array_equal(self._times[rows], self._times[twins]):
            return False
        return np.array_equal(self._values[self.order[rows]], self._values[self.order[twins]])
