"""Plans under a rate limit. An action that it clips has no derivative, and a plan would stall.

So the limit is lifted, and each change is charged for instead, at several prices.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde import Simulator, Time, Transform
from custom_envs.sde.real_plant import RateLimit
from custom_envs.solver import plans
from custom_envs.solver.policy import Controller
from custom_envs.solver.testbed import Testbed

PRICES = 0.03, 0.3, 3.0  # of the largest change, over the usual size of a step's reward


class PricedChanges(Transform):
    feature = "priced changes"

    def __init__(self, limit: RateLimit, price: float, inner: Simulator) -> None:
        super().__init__(inner)
        self._last = slice(limit.inner.state_size, limit.state_size)
        self._prices = price / np.square(limit.largest_change)

    def step(self, state: Array, action: Array, normals: Array, time: Time) -> Array:
        return super().step(self._freed(state, action), action, normals, time)

    def reward(self, state: Array, action: Array, time: Time) -> Array:
        charges = np.square(action - state[:, self._last]) @ self._prices
        return np.asarray(super().reward(self._freed(state, action), action, time) - charges)

    def _freed(self, state: Array, action: Array) -> Array:
        freed = state.copy()
        freed[:, self._last] = action
        return freed


def plan(
    testbed: Testbed, known: Sequence[Controller], starts: int, work: float
) -> list[Controller]:
    """`plans.plan`, for a problem with a rate limit or without."""
    if (limit := testbed.simulator.part(RateLimit)) is None:
        return plans.plan(testbed, known, starts, work)
    free = testbed.transformed(partial(PricedChanges, limit, 0), 1)
    found = plans.plan(free, known, starts, work)
    returns = free.compare(found[:1], 16, record=False).returns
    usual = np.median(np.abs(returns)) / testbed.discounts.sum()
    for price in PRICES:
        priced = testbed.transformed(partial(PricedChanges, limit, price * usual), 1)
        found += plans.plan(priced, found[-1:], 0, work / len(PRICES))[:1]
    return found
