"""How an episode ends, and when it has failed: the same for every batch of paths."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.sde.coefficients import why_not_finite
from custom_envs.sde.system import ControlAffineSystem
from custom_envs.sde.times import Time, later, of_rows

LARGEST_OBSERVATION = float(np.finfo(np.float32).max)
_NO_ROWS = np.empty(0, np.intp)


class Settlement(NamedTuple):
    """What became of N steps."""

    terminated: NDArray[np.bool_]
    failed: NDArray[np.intp]  # the rows that are not finite
    reason: str  # why the first of them is not


def add_final_rewards(
    system: ControlAffineSystem, after: Array, is_last: NDArray[np.bool_], reward: Array, time: Time
) -> NDArray[np.bool_]:
    """Add what N steps earn by ending their episodes to `reward`. Returns which ones terminate.

    A continuing system is only truncated at T. An exit in the last step counts as an exit.
    `time` is that of the steps' start.
    """
    time = later(time, system.dt)
    terminated = ends_at_T = np.zeros_like(is_last) if system.continuing else is_last
    if system.has_exits:
        exited = system.at(time).exits(after)
        terminated, ends_at_T = ends_at_T | exited, ends_at_T & ~exited
        if exited.any():
            reward[exited] += system.at(of_rows(time, exited)).exit_reward(after[exited])
    if np.count_nonzero(ends_at_T):
        reward[ends_at_T] += system.at(of_rows(time, ends_at_T)).terminal_reward(after[ends_at_T])
    return terminated


def settle(
    system: ControlAffineSystem,
    before: Array,
    action: Array,
    after: Array,
    is_last: NDArray[np.bool_],
    reward: Array,
    info: dict[str, Array],
    time: Time,
) -> Settlement:
    """`add_final_rewards` to N steps, in place, and check them."""
    terminated = add_final_rewards(system, after, is_last, reward, time)
    slope = info["reward_action_gradient"]
    sound = np.abs(after) <= LARGEST_OBSERVATION, np.isfinite(reward), np.isfinite(slope)
    if sum(map(np.count_nonzero, sound)) == after.size + reward.size + slope.size:
        return Settlement(terminated, _NO_ROWS, "")
    failed = np.flatnonzero(~np.column_stack(sound).all(axis=1))
    row = failed[0]
    final_state = after[row] if terminated[row] else None
    reason = why_not_finite(system, before[row], action[row], final_state, of_rows(time, row))
    return Settlement(terminated, failed, reason)
