"""What a step has earned, and whether it has failed: the same for every batch of paths."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.sde.coefficients import why_not_finite
from custom_envs.sde.simulator import Mask, Simulator
from custom_envs.sde.times import Time, of_rows

LARGEST_OBSERVATION = float(np.finfo(np.float32).max)
_NO_ROWS = np.empty(0, np.intp)


class Settlement(NamedTuple):
    """What became of N steps."""

    reward: Array
    terminated: Mask
    info: dict[str, Array]
    failed: NDArray[np.intp] = _NO_ROWS  # the rows that are not finite
    reason: str = ""  # why the first of them is not


def settle(
    simulator: Simulator,
    before: Array,
    action: Array,
    normals: Array,
    after: Array,
    is_last: Mask,
    time: Time,
) -> Settlement:
    """For steps that were taken with these clipped actions and these draws."""
    info = simulator.info(before, action, normals, time) | simulator.report(after)
    reward = simulator.reward(before, action, time)
    terminated = simulator.add_final_rewards(after, is_last, reward, time)
    slope = info["reward_action_gradient"]
    sound = np.abs(after) <= LARGEST_OBSERVATION, np.isfinite(reward), np.isfinite(slope)
    if sum(map(np.count_nonzero, sound)) == after.size + reward.size + slope.size:
        return Settlement(reward, terminated, info)
    failed = np.flatnonzero(~np.column_stack(sound).all(axis=1))
    row = failed[0]
    system = simulator.system
    state, reached = before[row, : system.state_dim], after[row, : system.state_dim]
    final_state = reached if terminated[row] else None
    reason = why_not_finite(system, state, action[row], final_state, of_rows(time, row))
    return Settlement(reward, terminated, info, failed, reason)
