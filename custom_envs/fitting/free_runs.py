"""Models that run freely: from one logged state, under the logged actions, with no correction."""

import itertools
from typing import NamedTuple, Self

import numpy as np
import scipy
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.fitting.log import Log
from custom_envs.fitting.model import Form
from custom_envs.fitting.regression import fold_of

LONGEST = 300  # steps of a run
SHORTEST = 4
GROWTH = 2  # an unstable plant runs for so many time constants, as its errors grow by e in each
MOST_STEPS = 2**14  # in all the runs that judge a model
LARGEST_ERROR = 10  # spreads of the state; a run that is lost counts as this far off
MOST_REFINED_WEIGHTS = 128
MOST_REFINED_VALUES = 2**20  # steps x d x weights
NUDGE = 1e-6


class Windows(NamedTuple):
    """Pieces of a log, as (steps, windows, ...). A short one is padded with intervals of 0."""

    states: Array  # with one more row than the steps
    actions: Array
    intervals: Array
    folds: NDArray[np.intp]  # (windows,)

    @classmethod
    def of(cls, log: Log, length: int, without_fold: int | None = None) -> Self:
        """Of up to `length` steps. If no fold is left out, no window spans two of them."""
        steps = log.steps[fold_of(log.steps, log) != without_fold]
        is_first = np.diff(steps, prepend=-2) > 1
        if without_fold is None:
            is_first |= np.diff(fold_of(steps, log), prepend=0) > 0
        pieces = np.split(steps, np.flatnonzero(is_first)[1:])
        bounds = [
            (first, last)
            for piece in pieces
            for first, last in itertools.pairwise(
                np.linspace(piece[0], piece[-1] + 1, 2 + (len(piece) - 1) // length, dtype=int)
            )
        ]
        firsts, lasts = np.transpose(bounds[:: 1 + len(steps) // MOST_STEPS])
        rows = np.minimum(firsts + np.arange(np.max(lasts - firsts) + 1)[:, None], lasts)
        intervals = log.intervals[rows[:-1]] * (rows[:-1] < lasts)
        return cls(log.states[rows], log.actions[rows[:-1]], intervals, fold_of(firsts, log))

    def only(self, kept: NDArray[np.bool_] | slice) -> Self:
        states, actions, intervals = (part[:, kept] for part in self[:-1])
        return type(self)(states, actions, intervals, self.folds[kept])

    @property
    def step_count(self) -> int:
        return int(np.count_nonzero(self.intervals))

    def held_out_runs(self, form: Form, weights: Array) -> Array:
        """In the shape of `states`, each by the weights that were fitted without its fold."""
        runs = np.empty_like(self.states)
        for fold in np.unique(self.folds):
            own = self.only(self.folds == fold)
            runs[:, self.folds == fold] = form.run(weights[fold], own.states[0], *own[1:3])
        return runs

    def misses(self, form: Form, runs: Array) -> Array:
        """The (..., steps, windows, d) errors of `runs`, in spreads; 0 in the padding."""
        errors = (runs[..., 1:, :, :] - self.states[1:]) / form.size
        errors = np.nan_to_num(errors, nan=LARGEST_ERROR).clip(-LARGEST_ERROR, LARGEST_ERROR)
        return np.asarray(errors * (self.intervals > 0)[..., None])


def longest_run(log: Log, growth_rate: float) -> int:
    """In steps."""
    if growth_rate <= 0:
        return LONGEST
    return int(np.clip(GROWTH / (growth_rate * log.usual_interval), SHORTEST, LONGEST))


def refined(form: Form, weights: Array, log: Log, length: int) -> Array:
    """The (FOLDS + 1, terms, d) weights that run freely best."""
    best = []
    for fold, own in enumerate(weights):
        windows = Windows.of(log, length, without_fold=fold)
        stride = 1 + windows.states.size * own.size // MOST_REFINED_VALUES
        best.append(_best(form, own, windows.only(slice(None, None, stride))))
    return np.array(best)


def _best(form: Form, weights: Array, windows: Windows) -> Array:
    unit = np.abs(weights).max()

    def misses(flat: Array) -> Array:
        """For each row of (variants, weights), all the errors in a row."""
        variants = unit * flat.reshape(len(flat), *weights.shape)
        starts = np.broadcast_to(windows.states[0], (len(flat), *windows.states[0].shape))
        runs = form.run(variants, starts, windows.actions, windows.intervals)
        return windows.misses(form, runs.swapaxes(0, 1)).reshape(len(flat), -1)

    def jacobian(flat: Array) -> Array:
        here, *nudged = misses(np.vstack([flat, flat + NUDGE * np.eye(len(flat))]))
        return np.asarray((nudged - here).T / NUDGE)

    solution = scipy.optimize.least_squares(
        lambda flat: misses(flat[None])[0], weights.ravel() / unit, jacobian, ftol=1e-3, max_nfev=10
    )
    return np.asarray(unit * solution.x.reshape(weights.shape))
