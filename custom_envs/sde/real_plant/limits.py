"""`state_min`, `state_max` and `risk`: limits that the plant should keep in nearly all episodes."""

from typing import Any

import numpy as np
import scipy

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde.features import LIMITS
from custom_envs.sde.simulator import Mask, Simulator, Transform

USUAL_RISK = 0.01
CONFIDENCE = 0.999  # that a policy which keeps to the risk is not said to exceed it


def limited(inner: Simulator, state_min: Any, state_max: Any, risk: object) -> Simulator:
    system = inner.system
    if state_min is None and state_max is None:
        if risk is not None:
            raise ValueError("risk needs state_min or state_max, which say what is at risk")
        return inner
    low = checks.each("state_min", state_min, system.state_dim, none=-np.inf)
    high = checks.each("state_max", state_max, system.state_dim, none=np.inf)
    risk = USUAL_RISK if risk is None else checks.number("risk", risk, positive=True)
    if risk >= 1:
        raise ValueError(f"risk is a share of the episodes, and so must be below 1, got {risk:g}")
    if not (low < high).all():
        raise ValueError("state_min must be below state_max for every state")
    start = system.first_states(np.zeros((1, system.state_dim)))[0]
    for name, limit, is_broken in (
        ("state_min", low, start < low),
        ("state_max", high, start > high),
    ):
        for index in np.flatnonzero(is_broken):
            raise ValueError(
                f"the start already breaks {name}: state {index} starts around {start[index]:g}, "
                f"and its limit is {limit[index]:g}"
            )
    return Limits(inner, low, high, risk) if np.isfinite([low, high]).any() else inner


class Limits(Transform):
    """It changes neither the steps nor the rewards, and only reports a `cost`."""

    feature = LIMITS

    def __init__(self, inner: Simulator, low: Array, high: Array, risk: float) -> None:
        super().__init__(inner)
        self.takes_any_clock = inner.takes_any_clock
        self.low = low
        self.high = high
        self.risk = risk

    def are_broken(self, state: Array) -> Mask:
        """For (..., D) states."""
        plant = state[..., : len(self.low)]
        return np.asarray(((plant < self.low) | (plant > self.high)).any(axis=-1))

    def report(self, state: Array) -> dict[str, Array]:
        return super().report(state) | {"cost": self.are_broken(state).astype(np.float64)}


def exceeds_risk(has_broken: Mask, risk: float) -> bool:
    """Whether more of these episodes have broken a limit than chance explains."""
    return bool(has_broken.sum() > scipy.stats.binom.ppf(CONFIDENCE, len(has_broken), risk))
