"""The interquartile mean over seeds, and its bootstrap interval."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from custom_envs.checks import Array

RESAMPLES = 2000
_WORST = -1e300  # stands in for -inf, of which a percentile cannot be interpolated


class Interval(NamedTuple):
    centre: Array
    low: Array
    high: Array


def interquartile_mean(samples: ArrayLike) -> Interval:
    """The mean of the middle half along the first axis, and its 95% percentile-bootstrap interval.

    A seed that has diverged enters as -inf: it is the worst, not absent. So the centre is finite
    while at most a quarter have. A single seed has no interval, which is NaN.
    """
    values = np.maximum(np.asarray(samples, np.float64), _WORST)
    statistic = partial(stats.trim_mean, proportiontocut=0.25)
    centre = statistic(values, axis=0)
    low = high = np.full_like(centre, np.nan)
    if len(values) > 1:
        with np.errstate(over="ignore"):  # in the standard error, which is not used
            low, high = stats.bootstrap(
                (values,),
                statistic,
                vectorized=True,
                n_resamples=RESAMPLES,
                batch=max(1, 2**22 // values.size),
                method="percentile",
                rng=0,
            ).confidence_interval
    return Interval(*(np.where(x < 1e-20 * _WORST, -np.inf, x) for x in (centre, low, high)))
