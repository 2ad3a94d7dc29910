"""Episodes on fixed noise, and the one loop in which a policy plays them."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs.checks import Array
from custom_envs.interfaces.single_env import ControlAffineEnv
from custom_envs.interfaces.traits import Traits
from custom_envs.interfaces.unwrapping import AnyEnv, plain_env
from custom_envs.interfaces.vector_env import ControlAffineVectorEnv, Mask
from custom_envs.sde import DivergenceError, Lockstep, as_action

Policy = Callable[[Array, float], ArrayLike]
"""policy(s, t): states (N, d) at time t -> actions (N, m)."""

Copies = list[gym.Env[Any, Any]]

_MOST_KEPT_VALUES = 2**21  # of noise and states, in a `Lockstep`


class Move(NamedTuple):
    """One step of N episodes."""

    step: int
    states: Array  # (N, d), before the step
    actions: NDArray[Any]  # (N, m), before the clip
    is_played: Mask  # False for an episode that had ended


class Replay(ABC):
    """The episodes after `reset(seed=s)` for each of some seeds, side by side."""

    def __init__(self, dt: float, action_shape: tuple[int, ...]) -> None:
        self.dt = dt
        self._action_shape = action_shape

    def play(self, policy: Policy) -> Iterator[Move]:
        """Begin the episodes again, and give each step once it is taken.

        Raises `DivergenceError`, whose `copies` are the episodes that have failed.
        """
        states = self._rewind()
        running = np.ones(len(states), bool)
        for step in itertools.count():
            actions = np.asarray(policy(states, step * self.dt))
            if actions.shape != self._action_shape:
                raise ValueError(
                    f"policy must return shape {self._action_shape}, got {actions.shape}"
                )
            if not np.isfinite(actions).all():
                is_sound = np.isfinite(actions).reshape(len(actions), -1).all(axis=1)
                raise DivergenceError("the action is not finite", np.flatnonzero(~is_sound))
            move = Move(step, states, actions, running)
            states, ended = self._advance(actions)
            yield move
            running = running & ~ended
            if not running.any():
                return

    @abstractmethod
    def _rewind(self) -> Array:
        """The first states, as the policy gets them."""

    @abstractmethod
    def _advance(self, actions: NDArray[Any]) -> tuple[Array, Mask]:
        """The next states, and which episodes this step has ended."""


class LockstepReplay(Replay):
    """For a plain system that ends at T. It draws the noise once, and the rewards come last."""

    def __init__(self, env: ControlAffineEnv, seeds: Sequence[int]) -> None:
        super().__init__(env.dt, (len(seeds), env.action_dim))
        self._envs = Lockstep(env.simulator, len(seeds))
        self._envs.reset(seeds)

    def outcomes(self) -> tuple[Array, dict[str, Array]]:
        """The (steps, N) rewards of the last play, and its info."""
        return self._envs.outcomes(0)

    def _rewind(self) -> Array:
        return _as_observed(self._envs.rewind())

    def _advance(self, actions: NDArray[Any]) -> tuple[Array, Mask]:
        states = self._envs.advance(as_action(actions, self._action_shape))
        return _as_observed(states), self._envs.terminated


class VectorReplay(Replay):
    """For any vector env. It holds only the present step, so an episode may be of any length.

    Attributes:
        rewards: Of the last step. A vector env starts an ended episode again, so mind `is_played`.
        truncated: Likewise.
        info: Likewise, or that of the reset.
    """

    rewards: Array
    truncated: Mask

    def __init__(
        self, envs: gym.vector.VectorEnv[Any, Any, Any], traits: Traits, seeds: Sequence[int]
    ) -> None:
        super().__init__(traits.dt, envs.action_space.shape or ())
        self._envs = envs
        self._seeds: Any = list(seeds)
        self._observes_time = traits.observe_time

    def _rewind(self) -> Array:
        self.observations, self.info = self._envs.reset(seed=self._seeds)
        return self._states()

    def _advance(self, actions: NDArray[Any]) -> tuple[Array, Mask]:
        stepped = self._envs.step(actions)
        self.observations, self.rewards, terminated, self.truncated, self.info = stepped
        return self._states(), terminated | self.truncated

    def _states(self) -> Array:
        seen = self.observations[:, :-1] if self._observes_time else self.observations
        return np.asarray(seen).astype(np.float64)


def replay_of(env: AnyEnv | Copies, seeds: Sequence[int]) -> LockstepReplay | VectorReplay:
    """`env` is plain, and is then left untouched, or it is a list with a copy for each seed."""
    if not isinstance(env, list):
        plain = plain_env(env)
        each_step = plain.simulator.normals_per_step + plain.simulator.state_size
        if len(seeds) * plain.steps * each_step <= _MOST_KEPT_VALUES and not plain.continuing:
            return LockstepReplay(plain, seeds)
    return vector_replay_of(env, seeds)


def vector_replay_of(env: AnyEnv | Copies, seeds: Sequence[int]) -> VectorReplay:
    if isinstance(env, list):
        return VectorReplay(_side_by_side(env[: len(seeds)]), Traits.of(env[0]), seeds)
    plain = plain_env(env)
    return VectorReplay(ControlAffineVectorEnv(plain, len(seeds)), Traits.of(plain), seeds)


def _side_by_side(copies: Copies) -> gym.vector.SyncVectorEnv:
    """A vector env whose `DivergenceError` names the copy. Its owner closes the copies."""
    rows = [_Row(copy, row) for row, copy in enumerate(copies)]
    return gym.vector.SyncVectorEnv([lambda env=env: env for env in rows])


class _Row(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], row: int) -> None:
        super().__init__(env)
        self._row = row

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except DivergenceError as error:
            raise DivergenceError(str(error), [self._row]) from error
        if not np.isfinite(observation).all():
            raise DivergenceError("the observation is not finite", [self._row])
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        """Some versions of Gymnasium close a vector env when it is collected."""


def _as_observed(states: Array) -> Array:
    return states.astype(np.float32).astype(np.float64)
