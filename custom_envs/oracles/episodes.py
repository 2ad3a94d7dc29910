"""Whole episodes of a policy, as the env would play them, but without its checks."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde import (
    LARGEST_OBSERVATION,
    ControlAffineSystem,
    add_final_rewards,
    clipped,
    exploration_noise,
    next_states,
    time_constant,
)

StepPolicy = Callable[[Array, int], Array]
"""policy(states, step). It gets a row for every path, also for one that has ended."""

PATHS = 256
WHOLE_RETURN = 10  # time constants, after which a continuing system's rewards no longer count


class Episodes(NamedTuple):
    """A path's states are NaN after an exit or an overflow. After an overflow, so is its return."""

    returns: Array  # (N,)
    swing: float  # how much of a return varies: sum_k gamma^k E |reward_k - the median reward|
    size: float  # the same sum without the median, which sets the rounding error
    states: Array  # (steps + 1, N, d), if they were asked for
    actions: Array  # (steps, N, m), likewise


@np.errstate(all="ignore")
def simulate(
    system: ControlAffineSystem,
    beta: float,
    policy: StepPolicy,
    count: int = PATHS,
    *,
    walls: tuple[Array, Array] | None = None,
    record: bool = True,
    seed: int = 0,
    repeats: int = 1,
    tail: Callable[[Array], Array] | None = None,
) -> Episodes:
    """`count` episodes on the noise of `seed`, all of them `repeats` times, within any `walls`.

    `tail` is the value of the states in which a continuing system is cut off.
    """
    d, m, steps, dt = system.state_dim, system.action_dim, system.steps, system.dt
    generator, rows = np.random.default_rng(seed), count * repeats

    def normals(size: int) -> Array:
        return np.tile(generator.standard_normal((count, size)), (repeats, 1))

    states = np.full(((steps + 1) * record, rows, d), np.nan)
    actions = np.zeros((steps * record, rows, m))
    states[:1] = state = system.first_states(normals(d))
    returns, last, alive = np.zeros(rows), np.zeros(rows), np.arange(rows)
    sample = np.zeros((steps, min(rows, 32)))  # of the rewards
    discounts = np.exp(-beta * dt * np.arange(steps + 1))
    for step in range(steps):
        draws, before = normals(system.normals_per_step)[alive], state[alive]
        action = clipped(system, policy(state, step)[alive])
        reward = system.reward_rate(before, action) * dt
        returns[alive] += discounts[step] * reward
        sampled = alive < sample.shape[1]
        sample[step, alive[sampled]] = reward[sampled]

        noise = exploration_noise(system, draws[:, :m], 0 * action)
        control = action if noise is None else action + noise
        after = next_states(system, before, control, math.sqrt(dt) * draws[:, m:], action)
        if walls is not None:
            after = np.clip(after, *walls)
        if record:
            actions[step, alive] = action
        sound = (np.abs(after) < LARGEST_OBSERVATION).all(axis=1)
        last[alive[~sound]], alive, after = np.nan, alive[sound], after[sound]
        if len(alive):
            final, is_last = np.zeros(len(alive)), np.full(len(alive), step == steps - 1)
            going = ~add_final_rewards(system, after, is_last, final)
            last[alive] = discounts[step] * final
            state = state.copy()
            state[alive], states[step + 1 : step + 2, alive] = after, after
            alive = alive[going]
        if not len(alive):
            break
    if tail is not None and len(alive):
        last[alive] = discounts[-1] * tail(state[alive])

    swing = discounts[:-1] @ np.abs(sample - np.median(sample)).mean(axis=1)
    size = discounts[:-1] @ np.abs(sample).mean(axis=1) + np.abs(last).mean()
    return Episodes(
        returns + last, swing + np.abs(last - np.median(last)).mean(), size, states, actions
    )


def played_for(
    system: ControlAffineSystem, beta: float, time_constants: float, most: int | None = None
) -> ControlAffineSystem:
    """`system`, but if it is continuing, for so many times 1 / beta, between T and `most` T."""
    if not system.continuing:
        return system
    steps = min(time_constants * time_constant(system, beta), (most or math.inf) * system.steps)
    longer = system.lengthened(max(system.steps, math.ceil(steps)))
    vars(longer)["terminal_reward"] = partial(ControlAffineSystem.terminal_reward, longer)
    return longer
