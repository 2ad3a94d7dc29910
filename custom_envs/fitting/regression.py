"""A model's weights and its noise, from the steps of a log.

Over a step, x' - x = interval (terms(s) + terms(s')) / 2 @ weights + noise. That noise holds the
sensor's errors at both ends and the plant's own shaking, and so do the terms. Least squares would
therefore be biased. So the noise is made orthogonal to instruments instead: the terms at a state
that is predicted from the row before, which holds none of this step's noise.
"""

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.fitting.log import Log
from custom_envs.fitting.model import Form

FOLDS = 8  # consecutive parts of the log, each of which is held out in turn
CHUNK = 2**13  # steps at a time
MOST_PRODUCTS = 2**32  # steps x terms^2; beyond it, some of the chunks stand for all
RIDGE = 1e-4  # on a nonlinear term, as a share of its mean square
BLOCK = 8  # steps, over which the plant's noise adds up and the sensor's does not


def fold_of(rows: NDArray[np.intp], log: Log) -> NDArray[np.intp]:
    return rows * FOLDS // len(log.states)


class Regression:
    def __init__(self, log: Log, linear: Form) -> None:
        self._log = log
        steps = log.steps
        self._steps = steps = steps[log.intervals[steps - 1] > 0]  # those with a row before
        before = linear.terms(log.states[steps - 1], log.actions[steps - 1])
        pushes = (log.actions[steps] - linear.action_centre) / linear.action_size
        known = np.hstack([before, pushes])
        middles = (log.states[steps] + log.states[steps + 1]) / 2
        self._predicted = known @ np.linalg.lstsq(known.T @ known, known.T @ middles)[0]

    def weights(self, form: Form) -> Array:
        """(FOLDS + 1, terms, d): without each fold, and then from the whole log."""
        log = self._log
        moments = np.zeros((FOLDS, form.count, form.count + len(form.centre)))
        stride = 1 + len(self._steps) * form.count**2 // MOST_PRODUCTS
        for fold in range(FOLDS):
            places = np.flatnonzero(fold_of(self._steps, log) == fold)
            for first in range(0, len(places), CHUNK * stride):
                own = places[first : first + CHUNK]
                steps = self._steps[own]
                instruments = form.terms(self._predicted[own], log.actions[steps])
                instruments *= log.intervals[steps, None]
                moments[fold] += instruments.T @ np.hstack(_step_equations(form, log, steps))
        total = moments.sum(axis=0)
        is_nonlinear = np.arange(form.count) >= form.linear_count
        weights = []
        for own in (*(total - moments), total):
            left, right = np.hsplit(own, [form.count])
            ridge = np.diag(RIDGE * np.abs(left.diagonal()) * is_nonlinear)
            weights.append(np.linalg.lstsq(left + ridge, right)[0])
        return np.array(weights)


def _step_equations(form: Form, log: Log, steps: NDArray[np.intp]) -> tuple[Array, Array]:
    """The integrals of the terms over these steps, and the changes of x."""
    before = log.states[steps]
    after = log.states[steps + 1]
    ends = form.terms(before, log.actions[steps]) + form.terms(after, log.actions[steps])
    return ends * log.intervals[steps, None] / 2, (after - before) / form.size


def residuals(form: Form, weights: Array, log: Log) -> Array:
    """(rows, d): what the model misses of each step's change of x, and 0 where no step follows."""
    misses = np.zeros_like(log.states)
    for steps in np.array_split(log.steps, 1 + len(log.steps) // CHUNK):
        integrals, changes = _step_equations(form, log, steps)
        misses[steps] = changes - integrals @ weights
    return misses


def diffusion(form: Form, weights: Array, log: Log) -> Array:
    """The (d, d) sigma. The residuals of L steps add up to a covariance of sigma sigma' L dt + 2 R.

    R is the sensor's, and so two lengths tell the two apart.
    """
    misses = residuals(form, weights, log)
    firsts, ends = log.stretches.T
    longest = min(BLOCK, int(np.max(ends - firsts)) - 1)
    sums = np.cumsum(np.pad(np.column_stack([misses, log.intervals]), ((1, 0), (0, 0))), axis=0)
    cuts = np.cumsum(np.append(0, log.intervals == 0))
    whole = np.flatnonzero(cuts[longest:] == cuts[:-longest])  # where so many steps follow
    covariances = []
    durations = []
    for length in (1, longest):
        totals = sums[whole + length] - sums[whole]
        covariances.append(totals[:, :-1].T @ totals[:, :-1] / len(whole))
        durations.append(totals[:, -1].mean())
    variances, axes = np.linalg.eigh(np.subtract(*covariances) / np.subtract(*durations))
    return np.asarray(form.size[:, None] * (axes * np.sqrt(variances.clip(min=0))) @ axes.T)
