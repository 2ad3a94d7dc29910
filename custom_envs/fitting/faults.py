"""Cells that cannot be what the plant did. A rule may make a cell a suspect, but a model judges it.

Suspects are kept from the first model, which they could ruin. The filter then follows the whole
log, and refuses whatever surprises it too much.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from custom_envs.checks import Array
from custom_envs.fitting.kalman import Gate, Models, follow
from custom_envs.fitting.log import Flags, Log
from custom_envs.fitting.windows import Windows

FAR = 1  # a suspect lies beyond the usual range of its column by so many times that range
STUCK = 1e-6  # or it is in a run of equal readings that the usual share of repeats makes so rare
GLIDE = 0.1  # of a reading's range: the largest change by which it reaches a limit
GATE = 6  # standard deviations
NORMAL_QUARTILE = 1.15  # the upper one, of a normal error's size
LEAST_ERROR = 0.03  # of a reading's spread: a smaller error is harmless
ABRUPT, NEARBY = 4, 5  # a fault begins with a change of so many times the median of so many others
WINDOW = 1000
PASSES = 30  # of the filter; each finds the next jumps
ANSWER = 20  # rows beyond the dead time, within which the plant answers an action
BRIEF = 2  # rows: a refused run of no more is bad, however it ends
ALONG_A_COLUMN = [[0, 1, 0]] * 3


class Faults(NamedTuple):
    readings: Flags  # (rows, d)
    actions: Flags  # (rows, m)
    jumps: Flags  # (rows,): the state has jumped to this row, and goes on from there

    @classmethod
    def suspected(cls, log: Log) -> Self:
        is_far = _is_far(log.states)
        readings = is_far | _is_stuck(np.where(is_far, np.nan, log.states))
        return cls(readings, _is_far(log.actions), np.zeros(len(readings), bool))

    def left_out_of(self, log: Log) -> Log:
        """The log is cut at bad actions, unless those before and after them are the same."""
        actions = log.actions.copy()
        is_cut = np.roll(self.jumps, -1)
        is_lost = np.zeros(len(actions), bool)
        for rows, column in _runs(self.actions):
            good = [row for row in (rows.start - 1, rows.stop) if 0 <= row < len(actions)]
            actions[rows, column] = actions[good[0], column]
            is_lost[rows] |= bool(np.ptp(actions[good, column]))
        is_unread = self.readings | (is_lost & np.roll(is_lost, 1))[:, None]
        states = np.where(is_unread, np.nan, log.states)
        intervals = np.where(is_cut | is_lost, 0, log.intervals)
        return replace(log, states=states, actions=actions, intervals=intervals)


def judged(model: Models, log: Log, suspects: Faults, fitted: Log) -> Faults:
    """`fitted` is the log as the model was fitted to it."""
    surprises, errors, _ = _surprises(model, fitted, None, None)
    spread = np.nanquantile(surprises, 0.75, axis=0) / NORMAL_QUARTILE
    least = LEAST_ERROR * np.nanmedian(surprises / errors, axis=0)
    gate = np.maximum(GATE * np.maximum(spread, 1), least)

    actions = suspects.actions.copy()
    if actions.any():  # an action stays if the plant's answer fits it better than the one before
        as_logged = suspects._replace(actions=np.zeros_like(actions)).left_out_of(log)
        as_held = replace(as_logged, actions=suspects.left_out_of(log).actions)
        ours, theirs = (_surprises(model, own, None, None)[0] for own in (as_logged, as_held))
        harm = np.log1p(ours**2) - np.log1p(theirs**2)
        reach = ANSWER + round(model.delay[0] / log.usual_interval)
        for rows, column in _runs(suspects.actions):
            actions[rows, column] = np.nansum(harm[rows.start : rows.stop + reach]) >= 0

    changes = np.nan_to_num(np.abs(np.diff(log.states, axis=0, prepend=np.nan)), nan=np.inf)
    nearby = scipy.ndimage.median_filter(changes, (NEARBY, 1))
    before, after = (np.roll(nearby, side * (1 + NEARBY // 2), axis=0) for side in (1, -1))
    is_abrupt = (changes > ABRUPT * before) | np.isinf(before)
    jumps = suspects.jumps.copy()
    for _ in range(PASSES):
        faults = Faults(np.zeros_like(suspects.readings), actions, jumps)
        own_log = faults.left_out_of(log)
        own_gate = Gate(gate, is_abrupt)
        surprises, errors, is_used = _surprises(model, own_log, suspects.readings, own_gate)
        is_settled = True
        for rows, column in _runs(~is_used & ~np.isnan(surprises)):
            own = surprises[rows, column] / gate[column]
            way_back = changes[rows.stop : rows.stop + 1, column] / model.form.size[column]
            ends_abruptly = (way_back > errors[rows.stop - 1, column] / 2).any()
            first = rows.start, column
            if suspects.readings[rows, column].any():
                faults.readings[rows, column] = own.max() > 1
            elif len(own) <= BRIEF or ends_abruptly:
                faults.readings[rows, column] = True
            else:  # the plant has jumped, or has only sped up
                jumps[rows.start] |= changes[first] > ABRUPT * after[first]
                is_settled &= not is_abrupt[first]
                is_abrupt[first] = False
        if is_settled:
            break
    return faults


def _surprises(
    model: Models, log: Log, withheld: Flags | None, gate: Gate | None
) -> tuple[Array, Array, Flags]:
    """For each reading: its error in deviations, the same in spreads, and whether it was used."""
    windows = Windows.of(log, WINDOW)
    withheld = None if withheld is None else withheld[windows.rows]
    gate = None if gate is None else gate._replace(may_close=gate.may_close[windows.rows])
    filtered = follow(model, windows, withheld, gate)
    parts: Any = np.abs(filtered.surprises), np.abs(filtered.errors), filtered.is_used
    surprises, errors, is_used = (own[:, 0].swapaxes(0, 1)[windows.is_real.T] for own in parts)
    return surprises, errors, is_used


def _runs(flags: Flags) -> list[tuple[slice, int]]:
    """The rows and the column of each run of them."""
    boxes = scipy.ndimage.find_objects(scipy.ndimage.label(flags, ALONG_A_COLUMN)[0])
    return [(rows, columns.start) for rows, columns in boxes]


def _is_far(values: Array) -> Flags:
    low, high = np.nanquantile(values, [0.04, 0.96], axis=0)
    reach = np.where(high > low, FAR * (high - low), np.inf)
    is_far = (values < low - reach) | (values > high + reach)
    return np.asarray(is_far | (np.roll(is_far, 1, axis=0) & np.roll(is_far, -1, axis=0)))


def _is_stuck(readings: Array) -> Flags:
    """A reading that glides to an end of its range and rests there shows a limit of the plant."""
    is_repeat = np.diff(readings, axis=0, prepend=np.nan) == 0
    is_stuck = np.zeros_like(is_repeat)
    begins = is_repeat & ~np.roll(is_repeat, 1, axis=0)
    chances = np.maximum(begins.sum(axis=0) / (~is_repeat).sum(axis=0), 0.01).clip(max=0.9)
    ends = np.array([np.nanmin(readings, axis=0), np.nanmax(readings, axis=0)])
    for rows, column in _runs(is_repeat):
        is_rare = chances[column] ** (rows.stop - rows.start) < STUCK
        around = readings[max(rows.start - 2, 0) : rows.stop + 1, column]
        glides = not np.ptp(around) > GLIDE * np.ptp(ends[:, column])
        is_limit = glides and readings[rows.start, column] in ends[:, column]
        is_stuck[rows.start - (not glides) : rows.stop, column] = is_rare and not is_limit
    return np.asarray(is_stuck)
