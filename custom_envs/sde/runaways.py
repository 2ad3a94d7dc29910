"""Rare episodes that are so much worse than the others that they decide a sample's mean.

One evaluation meets such an episode and the next does not, so their plain means cannot be compared.
"""

import numpy as np
import scipy
from numpy.typing import NDArray

from custom_envs.checks import Array

Mask = NDArray[np.bool_]

SHORTFALL = 10  # of a runaway below the usual return, in that return's sizes
WEIGHT = 0.2  # in the same unit: runaways that move the mean by less are left in it
RARE = 0.01  # a larger share of the episodes is part of the problem, and always counts
CHANCE = 0.999  # that a policy as good as the yardstick has no more runaways than it is allowed


def runs_away(returns: Array, yardstick: Array) -> Mask:
    """Which `returns` are runaways, beside those of the yardstick's episodes."""
    return np.asarray(returns < np.median(yardstick) - SHORTFALL * usual_size(yardstick))


def share_left_out(yardstick: Array) -> float:
    """The share of its episodes that are rare runaways, or 0 unless they weigh on its mean."""
    is_lost = runs_away(yardstick, yardstick)
    weight = yardstick[~is_lost].mean() - yardstick.mean()
    share = float(is_lost.mean())
    return share if share <= RARE and weight > WEIGHT * usual_size(yardstick) else 0.0


def counted_episodes(returns: Array, yardstick: Array, known_share: float) -> Mask:
    """The episodes on which a policy is compared with the yardstick, which has played the same.

    They are those in which neither runs away. But all count if the yardstick has no rare runaways,
    here or in the larger sample of `known_share`, or if the policy has clearly more of them.
    """
    count = len(returns)
    share = known_share or share_left_out(yardstick)
    ours = runs_away(returns, yardstick)
    theirs = runs_away(yardstick, yardstick)
    allowed = min(scipy.stats.binom.ppf(CHANCE, count, share), RARE * count) if share else -1
    if np.count_nonzero(ours & ~theirs) > allowed:
        return np.ones(count, bool)
    return np.asarray(~(ours | theirs))


def usual_size(returns: Array) -> float:
    low, median = np.quantile(returns, [0.1, 0.5], method="higher")
    return float(abs(median) + median - low)
