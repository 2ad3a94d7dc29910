"""`Lockstep`'s interface to an env that is more than a system, such as one under a wrapper."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from ct_core.errors import BadInputError
from ct_core.problem import Problem
from custom_envs import DivergenceError
from custom_envs.checks import Array


class GymLockstep:
    """`count` copies of the problem's env in a `SyncVectorEnv`, and a record of their steps."""

    def __init__(self, problem: Problem, count: int) -> None:
        self._problem = problem
        self._envs = gym.vector.SyncVectorEnv(
            [lambda row=row: _Guard(problem.make_env(), row) for row in range(count)]
        )

    def reset(self, seeds: Sequence[int]) -> NDArray[Any]:
        self._rewards: list[Array] = []
        self._infos: list[dict[str, Any]] = []
        return self._states(self._envs.reset(seed=list(seeds))[0])

    def advance(self, actions: NDArray[Any]) -> NDArray[Any]:
        observations, rewards, terminated, truncated, info = self._envs.step(actions)
        self._rewards.append(rewards)
        self._infos.append(info)
        last = len(self._rewards) == self._problem.steps
        if np.count_nonzero(terminated | truncated) != (len(actions) if last else 0):
            fault = "goes on beyond" if last else f"ended after {len(self._rewards)} of"
            raise BadInputError(
                f"--env-id {self._problem.spec.id}: an episode {fault} its T / dt = "
                f"{self._problem.steps} steps, and the agent learns from whole episodes"
            )
        return self._states(observations)

    def outcomes(self, first: int) -> tuple[Array, dict[str, Any]]:
        """The rewards from step `first` on, and the entries that each of those steps' info has."""
        infos = self._infos[first:]
        keys = [key for key in infos[0] if all(key in info for info in infos)]
        return np.array(self._rewards[first:]), {key: [info[key] for info in infos] for key in keys}

    def close(self) -> None:
        self._envs.close()

    def _states(self, observations: NDArray[Any]) -> NDArray[Any]:
        return observations[:, : self._problem.sizes.state_dim]  # without any time


class _Guard(gym.Wrapper[Any, Any, Any, Any]):
    """Makes any env report an overflow as the native vector env does: with its row in the batch."""

    def __init__(self, env: gym.Env[Any, Any], row: int) -> None:
        super().__init__(env)
        self._row = row

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if not np.isfinite(action).all():
            raise DivergenceError("the action is not finite", [self._row])
        try:
            result = self.env.step(action)
        except DivergenceError as error:
            raise DivergenceError(str(error), [self._row]) from error
        if not np.isfinite(result[0]).all():
            raise DivergenceError("the observation is not finite", [self._row])
        return result
