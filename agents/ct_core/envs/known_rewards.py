"""An env's reward functions and their derivatives, for an agent that is allowed to know them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import gymnasium as gym
import numpy as np

from ct_core.envs.problem import measure
from ct_core.flags import Sizes
from custom_envs.checks import Array


class KnownRewards:
    """The rewards as functions of z = (s, a), with any leading axes. It holds no dynamics.

    Attributes:
        low: The lowest action, (m,).
        high: The highest.
        widths: Their difference.
        periods: Of each coordinate of the observation, (d,), with inf where it does not wrap.
    """

    def __init__(self, env: gym.Env[Any, Any], state_dim: int) -> None:
        if not env.has_wrapper_attr("reward_rate"):
            raise ValueError("the env must have a method reward_rate(states, actions)")
        space = cast(gym.spaces.Box, env.action_space)
        self.low, self.high = space.low.astype(float), space.high.astype(float)
        self.widths: Array = self.high - self.low
        self._state_dim, self._rate = state_dim, env.get_wrapper_attr("reward_rate")
        self._terminal = _attribute(env, "terminal_reward", lambda states: np.zeros(len(states)))
        self.periods: Array = _attribute(env, "periods", np.full(state_dim, np.inf))
        is_angle = np.isfinite(self.periods)
        self._turns = np.where(is_angle, self.periods, 0) if is_angle.any() else None

    def rate(self, z: Array) -> Array:
        """r(s, a), for actions within the bounds."""
        states, actions = np.split(z.reshape(-1, z.shape[-1]), [self._state_dim], axis=1)
        return np.reshape(self._rate(self.wrapped(states), actions), z.shape[:-1])

    def terminal(self, z: Array) -> Array:
        """The reward for ending in s. `z` may be the states alone."""
        states = z[..., : self._state_dim].reshape(-1, self._state_dim)
        return np.reshape(self._terminal(self.wrapped(states)), z.shape[:-1])

    def clip(self, actions: Array) -> Array:
        """(..., m) actions, brought within the bounds."""
        return np.asarray(np.minimum(np.maximum(actions, self.low), self.high))

    def wrapped(self, states: Array) -> Array:
        """States, or their differences, with each angle within half a period of 0."""
        if self._turns is None:
            return states
        return np.asarray(states - self._turns * np.ceil(states / self.periods - 0.5))

    def gradient(self, function: Callable[[Array], Array], z: Array, sizes: Array) -> Array:
        """Of `rate` or `terminal`, by forward differences. `sizes` has a typical size of each z."""
        steps, values, slopes = self._steps(z, 1e-7 * (sizes + np.abs(z))), function(z), []
        moved = z.copy()
        for axis in range(z.shape[-1]):
            moved[..., axis] += steps[..., axis]
            slopes.append((function(moved) - values) / steps[..., axis])
            moved[..., axis] = z[..., axis]
        return np.stack(slopes, axis=-1)

    def curvature(self, function: Callable[[Array], Array], z: Array, sizes: Array) -> Array:
        """The mean over the points (N, d + m) of the Hessian, with its eigenvalues made positive.

        The differences span a twentieth of `sizes`, so that a kink counts as a sharp bend.
        """
        steps = self._steps(z, np.broadcast_to(sizes / 20, z.shape))
        moves = np.eye(z.shape[1] + 1, z.shape[1]) * steps[:, None]  # the last one is 0
        pairs = np.stack(
            [function(z[:, None] + moves + move[:, None]) for move in moves.swapaxes(0, 1)], 1
        )
        hessians = pairs[:, :-1, :-1] - pairs[:, :-1, -1:] - pairs[:, -1:, :-1] + pairs[:, -1:, -1:]
        hessians *= np.sign(steps[:, None] * steps[..., None])
        values, vectors = np.linalg.eigh(np.nan_to_num(hessians, posinf=0, neginf=0))
        positive = (vectors * np.abs(values)[:, None]) @ vectors.swapaxes(1, 2)
        return np.asarray((positive / np.abs(steps[:, None] * steps[..., None])).mean(axis=0))

    def _steps(self, z: Array, lengths: Array) -> Array:
        """Each points away from the upper bound, beyond which the reward need not exist."""
        high = np.concatenate([np.full(self._state_dim, np.inf), self.high])
        return np.where(z + 2 * lengths > high, -lengths, lengths)


def check_known_rewards(
    env: gym.Env[Any, Any], info: Sequence[str] = ()
) -> tuple[Sizes, float, int]:
    """Raise a ValueError unless a step pays r(s, a) dt, and its `info` is shaped like the action.

    It takes one step, which also exposes a wrapper that changes the observation or the action.
    Returns the env's sizes, time step and most steps in an episode.
    """
    sizes, dt, steps = measure(env)
    rewards, d = KnownRewards(env, sizes.state_dim), sizes.state_dim
    before, action = env.reset(seed=0)[0], rewards.clip(np.full(sizes.action_dim, 0.25))
    after, reward, terminated, _, reported = env.step(action.astype(env.action_space.dtype))
    expected = rewards.rate(np.append(before[:d], action)) * dt
    expected += rewards.terminal(np.array(after[:d], float)) if terminated else 0
    if not math.isclose(reward, expected, rel_tol=1e-3, abs_tol=1e-12):
        raise ValueError(
            f"a step paid {float(reward):.6g} where reward_rate gives {expected:.6g}: a wrapper "
            "that changes rewards, observations or actions must change reward_rate to match"
        )
    for key in info:
        if key not in reported or np.shape(reported[key]) != action.shape:
            raise ValueError(f"each step's info must hold {key!r}, in the shape of the action")
    return sizes, dt, steps


def _attribute(env: gym.Env[Any, Any], name: str, default: Any) -> Any:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else default
