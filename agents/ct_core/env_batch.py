"""The envs of all the seeds in a run, stepped as one, in tensors with the seed first."""

from collections.abc import Sequence
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ct_core.errors import BadInputError
from ct_core.problem import Problem
from ct_core.seeding import episode_seed
from custom_envs import ControlAffineVectorEnv, DivergenceError
from custom_envs.unwrapping import NotPlainError, plain_system


class EnvBatch:
    """`copies` envs for each seed. An episode is `reset()`, then a `step` for each of `times`.

    Attributes:
        dt: The time step.
        horizon: The length of an episode in time.
        times: The time at which each step begins, of shape (steps,).
        update: The number of updates already made, which picks the noise of the next `reset`.
    """

    def __init__(
        self, problem: Problem, seeds: Sequence[int], copies: int, device: torch.device
    ) -> None:
        self._problem, self._seeds, self._copies, self._device = problem, seeds, copies, device
        self._on_cpu = device.type == "cpu"
        self.dt, self.update = problem.dt, 0
        self.horizon = problem.steps * problem.dt
        space = cast(gym.spaces.Box, problem.env.action_space)
        self._bounds = self._tensor(space.low), self._tensor(space.high)
        self._times = np.arange(problem.steps) * problem.dt
        self.times = torch.tensor(self._times, dtype=torch.float32, device=device)
        count = len(seeds) * copies
        self._rewards, self._step = np.zeros((count, problem.steps)), 0
        self._envs: gym.vector.VectorEnv[Any, Any, Any]
        try:
            self._envs = ControlAffineVectorEnv(plain_system(problem.env), count)
        except NotPlainError:
            self._envs = gym.vector.SyncVectorEnv(
                [lambda row=row: _Guard(problem.make_env(), row) for row in range(count)]
            )

    @property
    def exp_noise(self) -> float:
        """The strength of the env's exploration noise."""
        return float(self._problem.env.get_wrapper_attr("exp_noise"))

    def clip(self, actions: Tensor) -> Tensor:
        """(..., m) actions, brought into the action space."""
        return actions.clamp(*self._bounds)

    def reset(self) -> Tensor:
        """The first states, of shape (seeds, copies, d)."""
        seeds = [
            episode_seed(seed, self.update, copy)
            for seed in self._seeds
            for copy in range(self._copies)
        ]
        observations, _ = self._envs.reset(seed=seeds)  # type: ignore[arg-type]
        self._step = 0
        return self._states(observations)

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Apply (seeds, copies, m) actions. Returns the states, (seeds, copies) rewards, and info.

        `info` is the vector env's: NumPy arrays with seeds x copies rows.
        """
        flat = actions.numpy(force=True).reshape(len(self._rewards), -1)
        try:
            observations, rewards, terminated, truncated, info = self._envs.step(flat)
        except ValueError as error:  # which is how an env refuses NaN
            if len(rows := np.flatnonzero(~np.isfinite(flat).all(axis=1))):
                raise DivergenceError("the action is not finite", rows) from error
            raise
        self._rewards[:, self._step] = rewards
        self._step += 1
        last = self._step == self._problem.steps
        if np.count_nonzero(terminated | truncated) != (len(flat) if last else 0):
            fault = "goes on beyond" if last else f"ended after {self._step} of"
            raise BadInputError(
                f"--env-id {self._problem.spec.id}: an episode {fault} its T / dt = "
                f"{self._problem.steps} steps, and the agent learns from whole episodes"
            )
        return self._states(observations), self._tensor(rewards.reshape(-1, self._copies)), info

    def stack(self, infos: Sequence[dict[str, Any]], key: str) -> Tensor:
        """One entry of each step's info, as a (seeds, copies, steps, size) tensor."""
        values = np.stack([info[key] for info in infos], axis=1)
        return self._tensor(values.reshape(len(self._seeds), self._copies, len(infos), -1))

    def returns(self, beta: float) -> NDArray[np.float64]:
        """Each seed's mean of sum_k exp(-beta t_k) reward_k over the episodes just played."""
        totals = (self._rewards * np.exp(-beta * self._times)).sum(axis=1)
        return np.asarray(totals.reshape(-1, self._copies).mean(axis=1))

    def close(self) -> None:
        self._envs.close()

    def _states(self, observations: NDArray[Any]) -> Tensor:
        by_seed = observations.reshape(len(self._seeds), self._copies, -1)
        return self._tensor(by_seed[..., : self._problem.sizes.state_dim])  # without any time

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array.astype(np.float32, copy=False))
        return tensor if self._on_cpu else tensor.to(self._device)  # even an idle .to() is slow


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
