"""Summaries over seeds, with their intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from custom_envs.checks import Array

TAIL = 0.025  # on each side of a 95% interval
TRIMMED = 0.25  # of the seeds, on each side
FEWEST_FOR_RANKS = 5  # their range holds the median with a chance of 94%, and that of four of 88%


class Interval(NamedTuple):
    centre: Array
    low: Array
    high: Array


def interquartile_mean(samples: ArrayLike) -> Interval:
    """The mean of the middle half along the first axis, and Yuen's 95% interval for it.

    A seed that has diverged enters as -inf: it is the worst, not absent. So the centre is finite
    while at most a quarter have, and the lower end while they are too few for that to be in doubt.
    A single seed has no interval, which is NaN.
    """
    values = np.asarray(samples, np.float64)
    centre, error, freedom = _trimmed_mean(values)
    margin = stats.t.isf(TAIL, freedom) * error
    diverged = np.isneginf(values).sum(axis=0)
    may_be_more = (diverged > 0) & (stats.binom.cdf(diverged, len(values), TRIMMED) > TAIL)
    low = np.where(may_be_more & (len(values) > 1), -np.inf, centre - margin)
    high = np.where(np.isneginf(centre) & (len(values) > 1), values.max(axis=0), centre + margin)
    return Interval(centre, low, high)


def median(samples: ArrayLike) -> Interval:
    """The median of a few values, and a 95% interval for it.

    Its ends are two of the values, which assumes nothing of their law. For fewer than five values
    no two are far enough apart, so it also spans Student's interval. One value has no interval.
    """
    values = np.sort(np.asarray(samples, np.float64))
    count = len(values)
    outside = max(int(stats.binom.ppf(TAIL, count, 0.5)) - 1, 0)
    centre = values[(count - 1) // 2] / 2 + values[count // 2] / 2
    low, high = (values[outside], values[-1 - outside]) if count > 1 else (np.nan, np.nan)
    if 1 < count < FEWEST_FOR_RANKS and np.isfinite(values).all():
        margin = stats.t.isf(TAIL, count - 1) * values.std(ddof=1) / np.sqrt(count)
        low, high = min(low, values.mean() - margin), max(high, values.mean() + margin)
    return Interval(*map(np.asarray, (centre, low, high)))


def bootstrapped_mean(samples: ArrayLike) -> Interval:
    """The mean, and the bootstrap's 95% interval for it. One value has no interval."""
    values = np.asarray(samples, np.float64)
    ends = np.nan, np.nan
    if len(values) > 1:
        rng = np.random.default_rng(0)
        ends = stats.bootstrap((values,), np.mean, method="percentile", rng=rng).confidence_interval
    return Interval(*map(np.asarray, (values.mean(), *ends)))


@np.errstate(all="ignore")
def log_slope(x: Sequence[float], samples: Sequence[ArrayLike]) -> Interval:
    """The slope of log |interquartile mean| against log x, and its 95% interval.

    The logarithm of each mean has the standard error error / mean. Student's quantile is that of
    the x with the fewest seeds, which errs on the wide side.
    """
    centres, errors, freedoms = np.array([_trimmed_mean(np.asarray(v, float)) for v in samples]).T
    centred = np.log(x) - np.log(x).mean()
    weights = centred / (centred @ centred)
    slope = weights @ np.log(np.abs(centres))
    margin = stats.t.isf(TAIL, freedoms.min()) * np.linalg.norm(weights * errors / centres)
    return Interval(*map(np.asarray, (slope, slope - margin, slope + margin)))


@np.errstate(all="ignore")
def _trimmed_mean(values: Array) -> tuple[Array, Array, int]:
    """The mean of the middle half, its standard error, and that error's degrees of freedom."""
    ordered, count = np.sort(values, axis=0), len(values)
    cut = int(TRIMMED * count)
    middle = ordered[cut : count - cut]
    kept = len(middle)
    winsorised = np.clip(ordered, middle[0], middle[-1])
    variance = count * winsorised.var(axis=0) / np.float64(kept * (kept - 1))
    # Yuen's own covers down to 93.6% on normal data. This factor brings it to 95%.
    widening = 1 + 0.5 / kept if cut else 1
    return middle.mean(axis=0), widening * np.sqrt(variance), kept - 1
