"""The yardstick of independent copies of a system, from that of one."""

from collections.abc import Callable
from functools import partial

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.offer import Offer
from custom_envs.oracles.oracle import Oracle, Verdict
from custom_envs.sde import Simulator

Unmix = Callable[[Array], Array]
"""From (N, copies d) states to the (N copies, d) states of the copies."""


def oracle_of_copies(simulator: Simulator, part: Oracle, copies: int, unmix: Unmix) -> Oracle:
    policy = partial(_actions, part, unmix, simulator.system.dt)
    offer = Offer("the copies", policy, value=partial(_values, part, unmix, simulator.system.dt))
    verdict = Verdict(
        kind=part.kind,
        expected_return=copies * part.expected_return,
        earned=copies * part.bounds[0],
        error=copies * part.grid_error,
        reward_swing=copies * part.reward_swing,
        resolution=copies * part.resolution,
        doubt=part.doubt,
        remark=part.remark,
        runaway_share=1 - (1 - part.runaway_share) ** copies,
    )
    return Oracle(simulator, part.beta, offer, verdict, np.tile(part.zero_policy_action, copies))


def _actions(part: Oracle, unmix: Unmix, dt: float, state: Array, step: int) -> Array:
    return part.policy(unmix(state), step * dt).reshape(len(state), -1)


def _values(part: Oracle, unmix: Unmix, dt: float, state: Array, step: int) -> Array:
    values: Array = part.value(unmix(state), step * dt).reshape(len(state), -1).sum(axis=1)
    return values
