"""An env's reward functions, for an agent that is allowed to know them."""

import math
import warnings
from typing import Any, cast

import gymnasium as gym
import numpy as np

from custom_envs import ControlAffineSDEEnv, ProblemWarning, Traits
from custom_envs.checks import Array
from custom_envs.sde import ControlAffineSystem


class KnownRewards:
    """The rewards as functions of z = (s, a), with any leading axes. It holds no dynamics.

    Attributes:
        low: The lowest action, (m,).
        high: The highest.
        widths: Their difference.
        periods: Of each coordinate of the observation, (d,), with inf where it does not wrap.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        traits = Traits.of(env)
        if traits.reward_rate is None:
            raise ValueError("the env must have a method reward_rate(states, actions)")
        space = cast(gym.spaces.Box, env.action_space)
        self.low = space.low.astype(float)
        self.high = space.high.astype(float)
        self.widths: Array = self.high - self.low
        self.periods = traits.periods
        self._traits = traits
        self._end = traits.steps * traits.dt
        self._rate = traits.reward_rate
        self._terminal = traits.terminal_reward or (lambda states: np.zeros(len(states)))
        is_angle = np.isfinite(self.periods)
        self._turns = np.where(is_angle, self.periods, 0) if is_angle.any() else None

    def rate(self, z: Array, t: Array | float) -> Array:
        """r(s, a, t), for actions within the bounds. `t` broadcasts to the leading axes of z."""
        states, actions = np.split(z.reshape(-1, z.shape[-1]), [self._traits.state_dim], axis=1)
        rates = self._rate(self.wrapped(states), actions, **self._times("reward_rate", z, t))
        return np.reshape(rates, z.shape[:-1])

    def terminal(self, z: Array) -> Array:
        """The reward for ending in s at T. `z` may be the states alone."""
        states = z[..., : self._traits.state_dim].reshape(-1, self._traits.state_dim)
        times = self._times("terminal_reward", z, self._end)
        return np.reshape(self._terminal(self.wrapped(states), **times), z.shape[:-1])

    def with_dynamics(
        self, drift: Any, control_matrix: Any, diffusion: Any, pays_at_T: bool, **start: Any
    ) -> ControlAffineSystem:
        """The env's task, for a plant that has been learned."""
        traits = self._traits
        # A function may have a parameter t, and be known not to depend on it.
        is_timed = "reward_rate" in self._traits.functions_of_time
        rate = self._rate if is_timed else lambda s, a: self._rate(s, a)
        with warnings.catch_warnings(action="ignore", category=ProblemWarning):
            env = ControlAffineSDEEnv(
                drift,
                control_matrix,
                diffusion,
                rate,
                self._terminal if pays_at_T and not traits.continuing else None,
                dt=traits.dt,
                T=self._end,
                continuing=traits.continuing,
                periods=self.periods,
                u_min=self.low,
                u_max=self.high,
                u_nominal=self.clip(traits.u_nominal),
                exp_noise=traits.exp_noise,
                integrator="euler",
                **start,
            )
        return env.system

    def clip(self, actions: Array) -> Array:
        """(..., m) actions, brought within the bounds."""
        return np.asarray(np.minimum(np.maximum(actions, self.low), self.high))

    def wrapped(self, states: Array) -> Array:
        """States, or their differences, with each angle within half a period of 0."""
        if self._turns is None:
            return states
        return np.asarray(states - self._turns * np.ceil(states / self.periods - 0.5))

    def _times(self, name: str, z: Array, t: Array | float) -> dict[str, Array]:
        """The keyword `t`, if the function `name` takes it."""
        is_needed = name in self._traits.functions_of_time
        return {"t": np.full(z.shape[:-1], t, float).ravel()} if is_needed else {}


def check_known_rewards(env: gym.Env[Any, Any]) -> dict[str, Any]:
    """Raise a ValueError unless a step pays r(s, a) dt. Returns that step's info.

    The step also exposes a wrapper that changes the observation or the action.
    """
    traits = Traits.of(env)
    rewards = KnownRewards(env)
    d = traits.state_dim
    before, _ = env.reset(seed=0)
    action = rewards.clip(np.full(traits.action_dim, 0.25))
    after, reward, terminated, _, info = env.step(action.astype(env.action_space.dtype))
    expected = rewards.rate(np.append(before[:d], action), 0.0) * traits.dt
    expected += rewards.terminal(np.array(after[:d], float)) if terminated else 0
    if not math.isclose(reward, expected, rel_tol=1e-3, abs_tol=1e-12):
        raise ValueError(
            f"a step paid {float(reward):.6g} where reward_rate gives {expected:.6g}: a wrapper "
            "that changes rewards, observations or actions must change reward_rate to match"
        )
    return info
