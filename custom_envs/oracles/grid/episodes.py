"""Whole episodes in arrays, from which the grid learns where it must lie."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.control_affine import ControlAffineSystem, euler_maruyama_step
from custom_envs.oracles.grid.spline import Grid
from custom_envs.paths import LARGEST_OBSERVATION

PATHS = 256


class Episodes(NamedTuple):
    states: Array  # (steps + 1, N, d); NaN once a path has overflowed
    actions: Array  # (steps, N, m)
    rewards: Array  # (steps, N), discounted; NaN too

    @property
    def returns(self) -> Array:
        return np.asarray(self.rewards.sum(axis=0))

    @property
    def magnitude(self) -> float:
        """The size of the return, were no rewards to cancel."""
        return float(np.abs(self.rewards).sum(axis=0).mean())


def simulate(
    system: ControlAffineSystem,
    beta: float,
    policy: Callable[[Array, int], Array],
    walls: Grid | None = None,
) -> Episodes:
    """Episodes of `policy(states, step)`, always on the same noise, and held within any `walls`."""
    d, m, steps = system.state_dim, system.action_dim, system.steps
    generator = np.random.default_rng(0)
    states, rewards = np.full((steps + 1, PATHS, d), np.nan), np.full((steps, PATHS), np.nan)
    actions = np.zeros((steps, PATHS, m))
    states[0] = system.wrap(system.x0_mean + system.x0_std * generator.standard_normal((PATHS, d)))
    for step in range(steps):
        alive = np.flatnonzero((np.abs(states[step]) < LARGEST_OBSERVATION).all(axis=1))
        if not len(alive):
            break
        state = states[step, alive]
        action = actions[step, alive] = policy(state, step)
        normals = generator.standard_normal((PATHS, m + d))[alive]
        state, reward, *_ = euler_maruyama_step(system, state, action, normals, 0 * action)
        if walls is not None:
            state = np.clip(state, walls.low, walls.high)
        if step == steps - 1:
            reward = reward + system.terminal_reward(state)
        states[step + 1, alive] = state
        rewards[step, alive] = math.exp(-beta * step * system.dt) * reward
    return Episodes(states, actions, rewards)
