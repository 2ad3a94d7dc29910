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

WHOLE_EPISODES = "the agent learns from whole episodes, as it does not use Run(networks=...)"


class GymLockstep:
    """`count` copies of the problem's env in a `SyncVectorEnv`, and a record of their steps.

    A copy whose episode has ended stays in its last state, with a reward and an info of 0.
    """

    may_end_early = True

    def __init__(self, problem: Problem, count: int, whole_episodes: bool = False) -> None:
        self._problem, self._whole_episodes = problem, whole_episodes
        self._copies = [_Copy(problem.make_training_env(), row) for row in range(count)]
        self._envs = gym.vector.SyncVectorEnv([lambda env=env: env for env in self._copies])

    def reset(self, seeds: Sequence[int]) -> NDArray[Any]:
        self._seeds = list(seeds)
        return self.rewind()

    def rewind(self) -> NDArray[Any]:
        self._rewards: list[Array] = []
        self._infos: list[dict[str, Any]] = []
        return self._states(self._envs.reset(seed=list(self._seeds))[0])

    def advance(self, actions: NDArray[Any]) -> NDArray[Any]:
        observations, rewards, _, _, info = self._envs.step(actions)
        self._rewards.append(rewards)
        self._infos.append(info)
        ended, step, steps = (
            self.terminated | self.truncated,
            len(self._rewards),
            self._problem.steps,
        )
        where = f"--env-id {self._problem.spec.id}: an episode"
        if step == steps and not ended.all():
            raise BadInputError(f"{where} goes on beyond its T / dt = {steps} steps")
        if step < steps and ended.any() and self._whole_episodes:
            raise BadInputError(
                f"{where} ended after {step} of its T / dt = {steps} steps, and {WHOLE_EPISODES}"
            )
        return self._states(observations)

    def outcomes(self, first: int) -> tuple[Array, dict[str, Any]]:
        """The rewards from step `first` on, and the entries that each of those steps' info has."""
        live = self._infos[: self.lengths.max()]
        infos, idle = live[first:] or live[-1:], len(self._infos) - max(first, len(live))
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
        self._envs.close()

    def _states(self, observations: NDArray[Any]) -> NDArray[Any]:
        return observations[:, : self._problem.sizes.state_dim]  # without any time


class _Copy(gym.Wrapper[Any, Any, Any, Any]):
    """Waits at the end of its episode, and reports an overflow with its row in the batch."""

    length, terminated, truncated = 0, False, False

    def __init__(self, env: gym.Env[Any, Any], row: int) -> None:
        super().__init__(env)
        self._row = row

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        self.length, self.terminated, self.truncated = 0, False, False
        return self.env.reset(**keywords)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.terminated or self.truncated:
            return self._last, 0.0, False, False, {}
        if not np.isfinite(action).all():
            raise DivergenceError("the action is not finite", [self._row])
        try:
            observation, reward, self.terminated, self.truncated, info = self.env.step(action)
        except DivergenceError as error:
            raise DivergenceError(str(error), [self._row]) from error
        if not np.isfinite(observation).all():
            raise DivergenceError("the observation is not finite", [self._row])
        self._last: Any = observation
        self.length += 1
        return observation, reward, False, False, info  # or the vector env would reset it
