"""How an episode begins, how it ends, and when it has failed: the same for every batch of paths."""

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.sde.coefficients import why_not_finite
from custom_envs.sde.system import ControlAffineSystem

LARGEST_OBSERVATION = float(np.finfo(np.float32).max)


def first_states(system: ControlAffineSystem, normals: Array) -> Array:
    """(N, d) draws of the start, from as many standard normals."""
    return system.wrap(system.x0_mean + system.x0_std * normals)


def settle(
    system: ControlAffineSystem,
    before: Array,
    action: Array,
    after: Array,
    is_last: NDArray[np.bool_],
    reward: Array,
    info: dict[str, Array],
) -> tuple[NDArray[np.intp], str] | None:
    """Add the terminal rewards to the `reward` of N steps, in place, and check the steps.

    Returns the rows that are not finite and the reason for the first, if there are any.
    """
    if np.count_nonzero(is_last):
        reward[is_last] += system.terminal_reward(after[is_last])
    slope = info["reward_action_gradient"]
    sound = np.abs(after) <= LARGEST_OBSERVATION, np.isfinite(reward), np.isfinite(slope)
    if sum(map(np.count_nonzero, sound)) == after.size + reward.size + slope.size:
        return None
    failed = np.flatnonzero(~np.column_stack(sound).all(axis=1))
    row = failed[0]
    final_state = after[row] if is_last[row] else None
    return failed, why_not_finite(system, before[row], action[row], final_state)
