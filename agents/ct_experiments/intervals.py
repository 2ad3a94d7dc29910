"""Summaries over seeds, with their intervals."""

from collections.abc import Sequence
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


def median(samples: ArrayLike) -> Interval:
    """The median of a few values, and a 95% interval for it that assumes nothing of their law.

    Its ends are two of the values. Up to 8 values these are the least and the greatest, which for
    5 values hold the median with a chance of 94%, and for 3 values of only 75%.
    """
    values = np.sort(np.asarray(samples, np.float64))
    outside = max(int(stats.binom.ppf(0.025, len(values), 0.5)) - 1, 0)
    centre = values[(len(values) - 1) // 2] / 2 + values[len(values) // 2] / 2
    return Interval(*map(np.asarray, (centre, values[outside], values[-1 - outside])))


def log_slope(x: Sequence[float], samples: Sequence[ArrayLike]) -> Interval:
    """The slope of log |interquartile mean| against log x, with the seeds at each x resampled."""
    arrays = [np.asarray(values, np.float64) for values in samples]
    rng = np.random.default_rng(0)
    draws = [np.vstack([a, rng.choice(a, (RESAMPLES, len(a)))]) for a in arrays]
    centres = np.array([stats.trim_mean(d, 0.25, axis=1) for d in draws])
    centred = np.log(x) - np.log(x).mean()
    with np.errstate(all="ignore"):
        own, *others = centred @ np.log(np.abs(centres)) / (centred @ centred)
    has_interval = min(map(len, arrays)) > 1 and np.isfinite(others).all()
    ends = np.quantile(others, [0.025, 0.975]) if has_interval else [np.nan] * 2
    return Interval(*map(np.asarray, (own, *ends)))
