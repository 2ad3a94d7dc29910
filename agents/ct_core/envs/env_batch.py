"""The envs of all the seeds in a run, stepped as one, in tensors with the seed first."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from types import MethodType
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ct_core.envs.gym_lockstep import WHOLE_EPISODES, GymLockstep
from ct_core.envs.known_rewards import KnownRewards
from ct_core.envs.problem import Problem
from ct_core.envs.programs import is_the_same_program
from ct_core.nets import Network
from ct_core.nets.fused import FusedLayer, Scaled
from ct_core.support import BadInputError, episode_seeds
from custom_envs.checks import Array
from custom_envs.interfaces import NotPlainError, plain_system
from custom_envs.sde import Lockstep


class Played(NamedTuple):
    """The episodes of one update: their number for each seed, and each seed's means by name."""

    episodes: int
    means: dict[str, Array]


class EnvBatch:
    """`copies` envs for each seed. An episode is `reset()`, then an `advance` for each of `times`.

    Afterwards `rewards` and `info` hold all its steps. `step` is `advance` with that step's reward
    and info at once, and is slower.

    An episode may end before the others. Its copy then stays in its last state, with rewards and
    info of 0, and `played` tells its real steps from those.

    Attributes:
        dt: The time step.
        horizon: The length in time of an episode that does not end early.
        times: The time at which each step begins, of shape (steps,).
    """

    def __init__(
        self,
        problem: Problem,
        seeds: Sequence[int],
        copies: int,
        device: torch.device,
        whole_episodes: bool = False,
    ) -> None:
        self._problem, self._seeds, self._copies, self._device = problem, seeds, copies, device
        self._on_cpu = device.type == "cpu"
        self.dt, self.update = problem.dt, 0
        self.horizon = problem.steps * problem.dt
        space = cast(gym.spaces.Box, problem.env.action_space)
        self._bounds = self._tensor(space.low), self._tensor(space.high)
        self._times = np.arange(problem.steps) * problem.dt
        self.times = torch.tensor(self._times, dtype=torch.float32, device=device)
        self._count, self._step = len(seeds) * copies, 0
        self._known: tuple[NDArray[np.float64], dict[str, Any]] | None = None
        self._envs = lockstep_for(problem, self._count, whole_episodes)
        self._may_end_early = self._envs.may_end_early and not whole_episodes
        if whole_episodes and getattr(problem.env.unwrapped, "has_exits", False):
            raise BadInputError(f"--env-id {problem.spec.id}: it has exits, and {WHOLE_EPISODES}")

    @property
    def update(self) -> int:
        """The number of updates already made. With the seed, it fixes the noise of each episode."""
        return self._update

    @update.setter
    def update(self, update: int) -> None:
        self._update, self._rollout, self._is_begun = update, 0, False
        self._earlier: list[tuple[Array, NDArray[np.intp]]] = []  # rewards and lengths

    @property
    def exp_noise(self) -> float:
        """The strength of the env's exploration noise."""
        return self._problem.added_noise or float(self._problem.env.get_wrapper_attr("exp_noise"))

    @property
    def noise_precedes_clip(self) -> bool:
        """Whether the env gets clip(a + b), and charges for it, as under `ContinuousTime`."""
        return self._problem.env.has_wrapper_attr("noise_precedes_clip")

    @cached_property
    def has_fixed_start(self) -> bool:
        """Whether two episodes of a spare env begin in the same state."""
        with self._problem.make_env() as env:
            starts = [env.reset(seed=seed)[0] for seed in (0, 1)]
        return np.array_equal(*starts)

    @cached_property
    def periods(self) -> Tensor:
        """The period of each coordinate of the state, (d,). It is inf unless that is an angle."""
        periods, d = getattr(self._problem.env.unwrapped, "periods", ()), self._problem.sizes[0]
        return self._tensor(
            np.asarray(periods) if np.shape(periods) == (d,) else np.full(d, np.inf)
        )

    @property
    def continuing(self) -> bool:
        """Whether the problem goes on for ever, so that an episode is only truncated at its end."""
        return self._problem.continuing

    @cached_property
    def known_rewards(self) -> KnownRewards:
        """The env's reward functions. An agent that calls them is no longer model-free."""
        return KnownRewards(self._problem.env, self._problem.sizes.state_dim)

    @property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest action, each (m,)."""
        return self._bounds

    def clip(self, actions: Tensor) -> Tensor:
        """(..., m) actions, brought into the action space."""
        return actions.clamp(*self._bounds)

    def reset(self, *, same_noise: bool = False) -> Tensor:
        """The first states, of shape (seeds, copies, d).

        Each rollout has fresh noise. `same_noise` repeats that of the last one in this update.
        """
        if self._is_begun and self._step:
            self._earlier.append((self._outcomes()[0], self._envs.lengths))
            self._rollout += not same_noise
        seeds = episode_seeds(self._seeds, self._update, self._copies, self._rollout)
        self._step, self._known, self._is_begun = 0, None, True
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

        They are (seeds, copies, steps, d). With the fused backend and an actor whose `inputs` is
        `return states`, the loop leaves torch out, and for a linear env it is one kernel: a step in
        Python costs more than the layer does.
        """
        if (played := self._play_compiled(actor, _the_states)) is None:
            return interaction_loop(self, actor)
        return played[0]

    def play_dithered(self, actor: Network, dither: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`play`, with `dither` added to the actions: the states, the actions, and the last states.

        It is as quick if the actor's `inputs` is that of the martingale agent.
        """
        played = self._play_compiled(actor, _in_units, dither)
        return dithered_loop(self, actor, dither) if played is None else played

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

    def played(self) -> Tensor:
        """1 for each step that an episode took, and 0 after its end: (seeds, copies, steps)."""
        if not self._may_end_early:
            return self._tensor(np.ones((len(self._seeds), self._copies, self._step), np.float32))
        return self._by_episode(np.arange(self._step)[:, None] < self._envs.lengths)[..., 0]

    @property
    def terminated(self) -> Tensor:
        """Which episodes have reached an end of the problem, as (seeds, copies) booleans."""
        return self._by_copy(self._envs.terminated)

    @property
    def truncated(self) -> Tensor:
        """Which episodes were cut short, as by a time limit, as (seeds, copies) booleans."""
        return self._by_copy(self._envs.truncated)

    @property
    def ended(self) -> bool:
        """Whether every episode has ended, so that a loop over `times` may stop."""
        return bool((self._envs.terminated | self._envs.truncated).all())

    def returns(self, beta: float) -> NDArray[np.float64]:
        """Each seed's mean of sum_k exp(-beta t_k) reward_k over the episodes just played."""
        return self._returns(self._outcomes()[0], beta)

    def this_update(self, beta: float) -> Played | None:
        """All the rollouts since `update` was set, or None if there were none."""
        rollouts = self._earlier
        if self._is_begun and self._step:
            rollouts = [*rollouts, (self._outcomes()[0], self._envs.lengths)]
        if not (count := len(rollouts)):
            return None
        means = {}
        with np.errstate(all="ignore"):
            for name, rate in (("discounted_return", beta), ("episodic_return", 0.0)):
                first, *others = (self._returns(rewards, rate) for rewards, _ in rollouts)
                means[name] = sum(others, first) / count if others else first
        if self._may_end_early:
            by_seed = np.reshape([steps for _, steps in rollouts], (count, -1, self._copies))
            means["episodic_length"] = by_seed.mean(axis=(0, 2))
        return Played(count * self._copies, means)

    @np.errstate(all="ignore")
    def mean_by_seed(self, values: Array) -> Array:
        """The mean of (seeds, ...) `values`. If they are by step, only played steps count."""
        seeds, steps = len(self._seeds), (len(self._seeds), self._copies, self._step)
        by_step = values.shape[:3] == steps or (
            self._copies == 1 and values.shape[:2] == steps[::2]
        )
        if not (self._may_end_early and by_step) or (played := self.played()).all():
            return _row_means(values.reshape(seeds, -1))
        where = played.bool().numpy(force=True)[..., None]
        return np.asarray(values.reshape(*steps, -1).mean(axis=(1, 2, 3), where=where))

    def close(self) -> None:
        if isinstance(self._envs, GymLockstep):
            self._envs.close()

    def _returns(self, rewards: Array, beta: float) -> Array:
        by_episode = np.ascontiguousarray(rewards.T)  # so a row sums alike in any batch
        if beta:
            by_episode = by_episode * np.exp(-beta * self._times[: len(rewards)])
        return _row_means(np.add.reduce(by_episode, 1).reshape(-1, self._copies))

    def _by_copy(self, flags: NDArray[np.bool_]) -> Tensor:
        return torch.tensor(flags.reshape(-1, self._copies), device=self._device)

    def _play_compiled(
        self, actor: Network, inputs: Callable[..., Tensor], dither: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """None unless the actor has these `inputs`, and `output` and `advance` are our own."""
        envs, fused = self._envs, getattr(actor, "fused", None)
        if not (
            isinstance(envs, Lockstep)
            and isinstance(fused, FusedLayer)
            and inspect.ismethod(actor.inputs)
            and is_the_same_program(actor.inputs.__func__, inputs)
            and actor.keeps("output")
            and self.advance == MethodType(_ADVANCE, self)
            and (dither is None or dither.shape[2:3] == self.times.shape)
        ):
            return None
        start, scaled = self.reset(), None
        if dither is not None:
            zeros = start.new_zeros(len(start), len(self.times), start.shape[-1])
            scaled = Scaled(cast(Tensor, actor.units), actor.inputs(zeros, self.times), dither)
        if envs.is_linear:
            path, actions = fused.closed_loop(start, envs.affine_steps(), scaled)
        else:
            path, actions = fused.stepped_loop(start, len(self.times), envs.advance, scaled)
        states, chosen = (
            self._tensor(x.reshape(*start.shape[:2], *x.shape[1:])) for x in (path[:, :-1], actions)
        )
        if envs.is_linear:
            envs.adopt(path, actions if dither is None else (chosen + dither).flatten(0, 1).numpy())
        self._step = self._problem.steps
        return states, chosen, self._states(path[:, -1])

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


def lockstep_for(
    problem: Problem, count: int, whole_episodes: bool = False
) -> Lockstep | GymLockstep:
    """`count` copies of the env: as one array if it is a plain system, and else one by one."""
    try:
        return Lockstep(plain_system(problem.env), count)
    except NotPlainError:
        return GymLockstep(problem, count, whole_episodes)


def interaction_loop(envs: EnvBatch, actor: Network) -> Tensor:
    """What the kernel of `EnvBatch.play` computes."""
    states = []
    state = envs.reset()
    for time in envs.times:
        states.append(state)
        state = envs.advance(actor.output(actor.inputs(state, time)))
    return torch.stack(states, 2)


def dithered_loop(envs: EnvBatch, actor: Network, dither: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What the kernel of `EnvBatch.play_dithered` computes."""
    states, actions = [], []
    state = envs.reset()
    for time, own_noise in zip(envs.times, dither.unbind(2), strict=True):
        states.append(state)
        actions.append(actor.output(actor.inputs(state, time)))
        state = envs.advance(actions[-1] + own_noise)
    return torch.stack(states, 2), torch.stack(actions, 2), state


def _row_means(rows: Array) -> Array:
    """`rows.mean(axis=1)` to the last bit, in a third of the time."""
    return np.add.reduce(rows, 1) / rows.shape[1] if rows.shape[1] > 1 else rows[:, 0]


def _the_states(self: Network, states: Tensor, times: Tensor) -> Tensor:
    return states


def _in_units(self: Any, states: Tensor, times: Tensor) -> Tensor:
    times = times.expand(states.shape[:-1])[..., None]
    return torch.cat([states, times * self.clock, torch.ones_like(times)], dim=-1) / self.units  # type: ignore[no-any-return]


_ADVANCE = EnvBatch.advance  # as defined, whatever patches it later
