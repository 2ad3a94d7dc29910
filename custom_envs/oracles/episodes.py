"""Whole episodes of a policy, as the env would play them, but without its checks."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde import (
    LARGEST_OBSERVATION,
    ControlAffineSystem,
    clipped,
    exploration_noise,
    next_states,
)

StepPolicy = Callable[[Array, int], Array]
"""policy(states, step)."""

PATHS = 256


class Episodes(NamedTuple):
    """The entries of a path are NaN once it has overflowed."""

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
) -> Episodes:
    """`count` episodes, always on the same noise, and held within any `walls`."""
    d, m, steps, dt = system.state_dim, system.action_dim, system.steps, system.dt
    generator = np.random.default_rng(0)
    states = np.full(((steps + 1) * record, count, d), np.nan)
    actions = np.zeros((steps * record, count, m))
    state = system.wrap(system.x0_mean + system.x0_std * generator.standard_normal((count, d)))
    states[:1], alive = state, np.arange(count)
    returns, last = np.zeros(count), np.full(count, np.nan)
    sample = np.full((steps, min(count, 32)), np.nan)  # of the rewards
    discounts = np.exp(-beta * dt * np.arange(steps))
    for step in range(steps):
        normals = generator.standard_normal((count, system.normals_per_step))[alive]
        action = clipped(system, policy(state, step))
        reward = system.reward_rate(state, action) * dt
        returns[alive] += discounts[step] * reward
        sampled = alive < sample.shape[1]
        sample[step, alive[sampled]] = reward[sampled]

        noise = exploration_noise(system, normals[:, :m], 0 * action)
        control = action if noise is None else action + noise
        state = next_states(system, state, control, math.sqrt(dt) * normals[:, m:])
        if walls is not None:
            state = np.clip(state, *walls)
        sound = (np.abs(state) < LARGEST_OBSERVATION).all(axis=1)
        if record:
            actions[step, alive], states[step + 1, alive[sound]] = action, state[sound]
        state, alive = state[sound], alive[sound]
        if not len(alive):
            break
    else:
        last[alive] = discounts[-1] * system.terminal_reward(state)

    returns += last
    swing = discounts @ np.abs(sample - np.median(sample)).mean(axis=1)
    size = discounts @ np.abs(sample).mean(axis=1) + np.abs(last).mean()
    return Episodes(returns, swing + np.abs(last - np.median(last)).mean(), size, states, actions)
