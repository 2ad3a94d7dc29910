"""`Lockstep`'s interface to an env that is more than a system, such as one under a wrapper."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from ct_core.envs.problem import Problem
from ct_core.support import BadInputError
from custom_envs import DivergenceError
from custom_envs.checks import Array
from custom_envs.interfaces import side_by_side


class GymLockstep:
    """`count` copies of the problem's env in a `SyncVectorEnv`, and a record of their steps.

    A copy whose episode has ended stays in its last state, with a reward and an info of 0.
    """

    may_end_early = True

    def __init__(self, problem: Problem, count: int) -> None:
        self._problem = problem
        self._copies = [_Waiting(problem.make_training_env()) for _ in range(count)]
        self._envs = side_by_side([*self._copies])

    def reset(self, seeds: Sequence[int]) -> NDArray[Any]:
        self._rewards: list[Array] = []
        self._infos: list[dict[str, Any]] = []
        return self._states(self._envs.reset(seed=list(seeds))[0])

    def advance(self, actions: NDArray[Any]) -> NDArray[Any]:
        observations, rewards, _, _, info = self._envs.step(actions)
        self._rewards.append(rewards)
        self._infos.append(info)
        steps = self._problem.steps
        if len(self._rewards) == steps and not (self.terminated | self.truncated).all():
            raise BadInputError(
                f"--env-id {self._problem.spec.id}: an episode goes on beyond its T / dt = "
                f"{steps} steps"
            )
        return self._states(observations)

    def outcomes(self, first: int) -> tuple[Array, dict[str, Any]]:
        """The rewards from step `first` on, and the entries that each of those steps' info has."""
        live = self._infos[: self.lengths.max()]
        infos = live[first:] or live[-1:]
        idle = len(self._infos) - max(first, len(live))
        keys = [key for key in infos[0] if all(key in info for info in infos)]
        return np.array(self._rewards[first:]), {
            key: [info[key] for info in live[first:]] + [np.zeros_like(infos[0][key])] * idle
            for key in keys
        }

    @property
    def lengths(self) -> NDArray[np.intp]:
        return np.array([copy.length for copy in self._copies])

    @property
    def terminated(self) -> NDArray[np.bool_]:
        return np.array([copy.terminated for copy in self._copies], bool)

    @property
    def truncated(self) -> NDArray[np.bool_]:
        return np.array([copy.truncated for copy in self._copies], bool)

    def close(self) -> None:
        for copy in self._copies:
            copy.close()

    def _states(self, observations: NDArray[Any]) -> NDArray[Any]:
        return observations[:, : self._problem.sizes.state_dim]  # without any time


class _Waiting(gym.Wrapper[Any, Any, Any, Any]):
    """Waits at the end of its episode."""

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        self.length = 0
        self.terminated = self.truncated = False
        return self.env.reset(**keywords)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.terminated or self.truncated:
            return self._last, 0.0, False, False, {}
        if not np.isfinite(action).all():
            raise DivergenceError("the action is not finite")
        observation, reward, self.terminated, self.truncated, info = self.env.step(action)
        self._last: Any = observation
        self.length += 1
        return observation, reward, False, False, info  # or the vector env would reset it
