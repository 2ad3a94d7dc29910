"""Models that run freely: shown a few readings, and then only the logged actions."""

from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.fitting.estimator import Estimate
from custom_envs.fitting.kalman import follow
from custom_envs.fitting.windows import FOLDS, Windows, usual

LARGEST_ERROR = 10  # spreads of the reading; a run that is lost counts as this far off


class Runs(NamedTuple):
    """Free runs, each by the model that was fitted without its fold."""

    windows: Windows
    errors: Array  # (rows, windows, d), in spreads. NaN for the rows that a run was shown.

    @property
    def squares(self) -> Array:
        """The mean squared error of each reading."""
        return np.asarray(np.nanmean(np.square(self.errors), axis=(0, 1)))

    @property
    def horizon(self) -> float:
        is_free = np.isfinite(self.errors[1:]).any(axis=2)
        return float(usual((self.windows.intervals * is_free).sum(axis=0)))

    @property
    def by_fold(self) -> Array:
        """The mean squared error in each fold, or NaN if it has no runs."""
        folds = self.windows.folds[0]
        sums = np.nansum(self.errors**2, axis=(0, 2)), np.isfinite(self.errors).sum(axis=(0, 2))
        squares, counts = (np.bincount(folds, own, FOLDS) for own in sums)
        return np.asarray(squares / counts)


def held_out_runs(estimate: Estimate, windows: Windows, shown: int) -> Runs:
    """No window may span two folds. Each run is `shown` so many readings of each state."""
    is_free = np.isfinite(windows.readings).cumsum(axis=0) > shown
    folds = estimate.without_folds.with_noise_of(estimate.model)
    errors = follow(folds, windows, withheld=is_free).errors
    own = errors[:, windows.folds[0], np.arange(windows.rows.shape[1])]
    return Runs(windows, np.where(is_free, own.clip(-LARGEST_ERROR, LARGEST_ERROR), np.nan))
