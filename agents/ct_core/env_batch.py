"""The envs of all the seeds in a run, stepped as one, in tensors with the seed first."""

import inspect
from collections.abc import Sequence
from types import MethodType
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ct_core.gym_lockstep import GymLockstep
from ct_core.network import Network
from ct_core.problem import Problem
from ct_core.seeding import episode_seed
from custom_envs.lockstep import Lockstep
from custom_envs.unwrapping import NotPlainError, plain_system


class EnvBatch:
    """`copies` envs for each seed. An episode is `reset()`, then an `advance` for each of `times`.

    Afterwards `rewards` and `info` hold all its steps. `play` is that loop for an actor. `step` is
    `advance` with that step's reward and info at once, and is slower.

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
        self._each_time = self.times.unbind()
        self._count, self._step = len(seeds) * copies, 0
        self._known: tuple[NDArray[np.float64], dict[str, Any]] | None = None
        self._envs: Lockstep | GymLockstep
        try:
            self._envs = Lockstep(plain_system(problem.env), self._count)
        except NotPlainError:
            self._envs = GymLockstep(problem, self._count)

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
        self._step, self._known = 0, None
        return self._states(self._envs.reset(seeds))

    def advance(self, actions: Tensor) -> Tensor:
        """Apply (seeds, copies, m) actions, and return the next states."""
        if self._step == self._problem.steps:
            raise gym.error.ResetNeeded("the episode has ended: call reset()")
        plain = self._on_cpu and not actions.requires_grad  # force=True costs microseconds
        flat = (actions.numpy() if plain else actions.numpy(force=True)).reshape(self._count, -1)
        if flat.shape[1] != self._problem.sizes.action_dim:
            raise ValueError(f"actions must be (seeds, copies, m), got {tuple(actions.shape)}")
        self._step, self._known = self._step + 1, None
        return self._states(self._envs.advance(flat))

    def play(self, actor: Network) -> Tensor:
        """Reset, and `advance` by the actor's output to the end. Returns the states it met.

        They are (seeds, copies, steps, d). With the fused backend, one copy, a linear env and an
        actor whose `inputs` is `return states`, the whole loop is one kernel: a step in Python
        costs more than the layer does.
        """
        state, times, envs = self.reset(), self._each_time, self._envs
        linear = isinstance(envs, Lockstep) and envs.is_linear and self._copies == 1
        if linear and (fused := actor.fused) is not None and self._is_layer_of_state(actor):
            assert isinstance(envs, Lockstep)
            path, actions = fused.closed_loop(state, envs.affine_steps())
            envs.adopt(path, actions)
            self._step = len(times)
            return self._tensor(path[:, None, :-1])
        states = []
        for time in times:
            states.append(state)
            state = self.advance(actor.output(actor.inputs(state, time)))
        return torch.stack(states, dim=2)

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The next states, (seeds, copies) rewards, and info: arrays with seeds x copies rows."""
        states = self.advance(actions)
        (rewards,), info = self._envs.outcomes(self._step - 1)
        by_seed = self._tensor(rewards.reshape(-1, self._copies))
        return states, by_seed, {key: values[0] for key, values in info.items()}

    def rewards(self) -> Tensor:
        """The rewards of the episodes so far, of shape (seeds, copies, steps)."""
        return self._by_episode(self._outcomes()[0])[..., 0]

    def info(self, key: str) -> Tensor:
        """One entry of each of their steps' info, of shape (seeds, copies, steps, size)."""
        return self._by_episode(np.asarray(self._outcomes()[1][key]))

    def stack(self, infos: Sequence[dict[str, Any]], key: str) -> Tensor:
        """`info`, from what `step` returned."""
        return self._by_episode(np.array([info[key] for info in infos]))

    def returns(self, beta: float) -> NDArray[np.float64]:
        """Each seed's mean of sum_k exp(-beta t_k) reward_k over the episodes just played."""
        rewards = np.ascontiguousarray(self._outcomes()[0].T)  # so a row sums alike in any batch
        totals = (rewards * np.exp(-beta * self._times[: self._step])).sum(axis=1)
        return np.asarray(totals.reshape(-1, self._copies).mean(axis=1))

    def close(self) -> None:
        if isinstance(self._envs, GymLockstep):
            self._envs.close()

    @staticmethod
    def _is_layer_of_state(actor: Network) -> bool:
        """Whether `inputs` is just `return states`, and `output` is the layer's own."""
        code = getattr(actor.inputs, "__code__", None)
        return (
            inspect.ismethod(actor.inputs)
            and getattr(code, "co_code", None) == _the_states.__code__.co_code
            and actor.output == MethodType(_OUTPUT, actor)
        )

    def _outcomes(self) -> tuple[NDArray[np.float64], dict[str, Any]]:
        if self._known is None:
            self._known = self._envs.outcomes(0)
        return self._known

    def _states(self, states: NDArray[Any]) -> Tensor:
        return self._tensor(states.reshape(len(self._seeds), self._copies, -1))

    def _by_episode(self, by_step: NDArray[Any]) -> Tensor:
        shape = len(self._seeds), self._copies, len(by_step), -1
        return self._tensor(by_step.swapaxes(0, 1).reshape(shape))

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array.astype(np.float32, order="C"))
        return tensor if self._on_cpu else tensor.to(self._device)  # even an idle .to() is slow


def _the_states(network: Network, states: Tensor, times: Tensor) -> Tensor:
    return states


_OUTPUT = Network.output  # as it is defined, whatever patches it later
