"""Which of several controllers is the best, by their returns on the same noise."""

import math
from collections.abc import Sequence

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde.runaways import SHORTFALL, usual_size
from custom_envs.solver.policy import Controller
from custom_envs.solver.testbed import Testbed

CLEARLY = 2.5  # standard errors
NEGLIGIBLE = 1e-3  # of the usual return's size
FIRST_HEAT, LAST_HEAT = 64, 4096  # paths


def lead_of(gains: Array) -> tuple[Array, Array]:
    """The mean of (..., N) gains in return, and its standard error over the opposite pairs."""
    pairs = gains.reshape(*gains.shape[:-1], 2, -1).mean(axis=-2)
    return pairs.mean(axis=-1), pairs.std(axis=-1) / math.sqrt(max(pairs.shape[-1] - 1, 1))


def tempered(returns: Array) -> Array:
    """(variants, N) returns in which a runaway's loss counts by its logarithm."""
    best = returns[np.median(returns, axis=1).argmax()]
    limit = SHORTFALL * usual_size(best)
    if limit == 0:
        return returns
    shortfall = (np.median(best) - returns) / limit
    return np.where(shortfall > 1, np.median(best) - limit * (1 + np.log(shortfall)), returns)


def best_of(returns: Array) -> int:
    """The best of the variants. A few runaways do not decide, unless their mean loss is clear."""
    deficits, errors = lead_of(returns[returns.mean(axis=1).argmax()] - returns)
    is_in_the_race = deficits <= CLEARLY * errors
    return int(np.where(is_in_the_race, tempered(returns).mean(axis=1), -np.inf).argmax())


def race(testbed: Testbed, controllers: Sequence[Controller], work: float) -> Controller:
    """Those that are clearly behind drop out, and the others play more paths."""
    count = testbed.paths_within(4 * work / len(controllers), 8, FIRST_HEAT)
    while len(controllers) > 1:
        returns = testbed.compare(controllers, count, record=False).returns
        best = best_of(returns)
        returns = tempered(returns)
        deficits, errors = lead_of(returns[best] - returns)
        stake = min(usual_size(returns[best]), np.ptp(returns.mean(axis=1)))
        is_in_doubt = (deficits < CLEARLY * errors) & (errors > NEGLIGIBLE * stake)
        controllers = [controllers[index] for index in (best, *np.flatnonzero(is_in_doubt))]
        count *= 4
        if count > testbed.paths_within(work / len(controllers), 0, LAST_HEAT):
            break
    return controllers[0]
