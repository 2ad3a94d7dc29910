"""`rate_limit`: an action may change only so fast. It is clipped, as by the bounds."""

import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde.features import RATE_LIMIT
from custom_envs.sde.simulator import Simulator, Transform
from custom_envs.sde.times import Time


def rate_limited(inner: Simulator, rate_limit: ArrayLike) -> Simulator:
    rates = checks.each("rate_limit", rate_limit, inner.system.action_dim, none=np.inf)
    if rates.min() <= 0:
        raise ValueError(f"rate_limit must be > 0, got {checks.brief(rate_limit)}")
    return RateLimit(inner, rates * inner.system.dt) if rates.min() < np.inf else inner


class RateLimit(Transform):
    """The state holds the last action, from which the next may differ by `largest_change`."""

    feature = RATE_LIMIT

    def __init__(self, inner: Simulator, largest_change: Array) -> None:
        super().__init__(inner, own_states=len(largest_change))
        self.largest_change = largest_change

    def reached(self, state: Array, action: Array) -> Array:
        last = self.own_states(state)
        lowest, highest = last - self.largest_change, last + self.largest_change
        return np.asarray(np.minimum(np.maximum(action, lowest), highest))

    def start(self, normals: Array, plant_state: Array | None = None) -> Array:
        first = super().start(normals, plant_state)
        self.own_states(first)[:] = self.system.u_nominal
        return first

    def step(self, state: Array, action: Array, normals: Array, time: Time) -> Array:
        reached = self.reached(state, action)
        after = super().step(state, reached, normals, time)
        self.own_states(after)[:] = reached
        return after

    def reward(self, state: Array, action: Array, time: Time) -> Array:
        return super().reward(state, self.reached(state, action), time)

    def info(self, state: Array, action: Array, normals: Array, time: Time) -> dict[str, Array]:
        reached = self.reached(state, action)
        return super().info(state, reached, normals, time) | {"action": reached}

    def sent(self, state: Array, action: Array, normals: Array) -> Array:
        return super().sent(state, self.reached(state, action), normals)
