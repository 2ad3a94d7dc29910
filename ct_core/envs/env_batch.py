"""The envs of all the seeds in a run, stepped as one, in tensors with the seed first."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ct_core.envs.gym_lockstep import AdaptedLockstep, GymLockstep
from ct_core.envs.known_rewards import KnownRewards
from ct_core.envs.problem import Problem
from ct_core.nets import Network, PerSeed, Scaled, batch_policy
from ct_core.support import episode_seeds, say
from custom_envs.checks import Array
from custom_envs.interfaces import is_plain, plain_env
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
        copies: The episodes that each seed plays at once.
        dt: The time step.
        horizon: The length in time of an episode that does not end early.
        times: The time at which each step begins, of shape (steps,).
        bounds: The lowest and the highest action, each (m,).
        periods: Of each coordinate of the state, (d,). It is inf unless that is an angle.
        continuing: Whether the problem goes on for ever, so that an episode is only truncated.
        is_foreign: Whether the env is another library's.
        may_depend_on_time: Whether the env names a function of the time.
        u_nominal: The action at the operating point, (m,).
        exp_noise: The strength of the env's exploration noise: a number, or (m,).
        noise_precedes_clip: Whether the env gets clip(a + b), and charges for it.
    """

    def __init__(
        self, problem: Problem, seeds: Sequence[int], copies: int, device: torch.device
    ) -> None:
        self._problem = problem
        self._seeds = seeds
        self.copies = copies
        self._count = len(seeds) * copies
        self._device = device
        self._on_cpu = device.type == "cpu"
        self._times = np.arange(problem.steps) * problem.dt
        self._envs: Lockstep | GymLockstep
        if is_plain(problem.env):
            self._envs = Lockstep(plain_env(problem.env).simulator, self._count)
        elif problem.is_foreign:
            self._envs = AdaptedLockstep(problem, self._count)
        else:
            self._envs = GymLockstep(problem, self._count)
        self._step = 0
        self._known: tuple[NDArray[np.float64], Mapping[str, Any]] | None = None
        self._has_said_why = False

        traits = problem.traits
        self.update = 0
        self.dt = problem.dt
        self.horizon = problem.steps * problem.dt
        self.times = self._tensor(self._times)
        self._times_of_points = self.times.repeat(copies)
        low, high = problem.bounds
        self.bounds = self._tensor(low), self._tensor(high)
        self.periods = self._tensor(traits.periods)
        self.continuing = traits.continuing
        self.is_foreign = problem.is_foreign
        self.may_depend_on_time = bool(traits.functions_of_time)
        self.u_nominal = self._tensor(traits.u_nominal)
        noise = np.asarray(
            0 if traits.exp_noise is None else problem.added_noise or traits.exp_noise
        )
        self.exp_noise: Tensor | float = self._tensor(noise) if noise.ndim else float(noise)
        self.noise_precedes_clip = traits.noise_precedes_clip

    @property
    def update(self) -> int:
        """The number of updates already made. With the seed, it fixes the noise of each episode."""
        return self._update

    @update.setter
    def update(self, update: int) -> None:
        self._update = update
        self._rollout = 0
        self._is_begun = False
        self._earlier: list[tuple[Array, NDArray[np.intp]]] = []  # rewards and lengths

    @cached_property
    def has_fixed_start(self) -> bool:
        """Whether two episodes of a spare env begin in the same state."""
        with self._problem.make_env() as env:
            starts = [env.reset(seed=seed)[0] for seed in (0, 1)]
        return np.array_equal(*starts)

    @cached_property
    def known_rewards(self) -> KnownRewards:
        """The env's reward functions. An agent that calls them is no longer model-free."""
        return KnownRewards(self._problem.env)

    def clip(self, actions: Tensor) -> Tensor:
        """(..., m) actions, brought into the action space."""
        return actions.clamp(*self.bounds)

    def reset(self, *, same_noise: bool = False, twins: int = 1) -> Tensor:
        """The first states, of shape (seeds, copies, d).

        Each rollout has fresh noise. `same_noise` repeats that of the last one in this update.
        Each group of so many `twins` among a seed's copies shares one start and one noise.
        """
        if self._is_begun and self._step:
            self._earlier.append((self._outcomes()[0], self._envs.lengths))
            self._rollout += not same_noise
        seeds = episode_seeds(self._seeds, self._update, self.copies, self._rollout)
        if twins > 1:
            seeds = [seeds[row - row % self.copies % twins] for row in range(self._count)]
        self._step = 0
        self._known = None
        self._is_begun = True
        return self._states(self._envs.reset(seeds))

    def advance(self, actions: Tensor) -> Tensor:
        """Apply (seeds, copies, m) actions, and return the next states."""
        if self._step == self._problem.steps:
            raise gym.error.ResetNeeded("the episode has ended: call reset()")
        plain = self._on_cpu and not actions.requires_grad  # force=True costs microseconds
        flat = (actions.numpy() if plain else actions.numpy(force=True)).reshape(self._count, -1)
        if flat.shape[1] != self._problem.sizes.action_dim:
            raise ValueError(f"actions must be (seeds, copies, m), got {tuple(actions.shape)}")
        self._step += 1
        self._known = None
        return self._states(self._envs.advance(flat))

    def play(self, actor: Network | PerSeed) -> Tensor:
        """Reset, and `advance` by the actor's actions to the end. Returns the states before each.

        They are (seeds, copies, steps, d). For a linear env and an actor on the fused backend, the
        episodes are one kernel, as a step in Python costs more than the layer does.
        """
        return self.play_dithered(actor)[0]

    def play_dithered(
        self, actor: Network | PerSeed, dither: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`play`, with any (seeds, copies, steps, m) `dither` added to the actions.

        Returns the states, the actor's own actions, and the (seeds, copies, d) last states.
        """
        state = self.reset()
        if isinstance(actor, Network) and (
            played := self._play_in_one_kernel(actor, state, dither)
        ):
            return played
        policy = batch_policy(actor, self._problem.sizes)
        states = []
        actions = []
        for step, time in enumerate(self.times):
            action = policy(state, time)
            states.append(state)
            actions.append(action)
            state = self.advance(action if dither is None else action + dither[:, :, step])
        return torch.stack(states, 2), torch.stack(actions, 2), state

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The next states, (seeds, copies) rewards, and info: arrays with seeds x copies rows."""
        states = self.advance(actions)
        (rewards,), info = self._envs.outcomes(self._step - 1)
        by_seed = self._tensor(rewards.reshape(-1, self.copies))
        return states, by_seed, {key: values[0] for key, values in info.items()}

    def rewards(self) -> Tensor:
        """The rewards of the episodes so far, of shape (seeds, copies, steps)."""
        return self._by_episode(self._outcomes()[0])[..., 0]

    def info(self, key: str) -> Tensor:
        """One entry of each of their steps' info, of shape (seeds, copies, steps, size)."""
        return self._by_episode(np.asarray(self._outcomes()[1][key]))

    def played(self) -> Tensor:
        """1 for each step that an episode took, and 0 after its end: (seeds, copies, steps)."""
        if not self._envs.may_end_early:
            return self.times.new_ones(len(self._seeds), self.copies, self._step)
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
        if self._envs.may_end_early:
            by_seed = np.reshape([steps for _, steps in rollouts], (count, -1, self.copies))
            means["episodic_length"] = by_seed.mean(axis=(0, 2))
        return Played(count * self.copies, means)

    @np.errstate(all="ignore")
    def mean_by_seed(self, values: Array) -> Array:
        """The mean of (seeds, ...) `values`. If they are by step, only played steps count."""
        seeds = len(self._seeds)
        steps = seeds, self.copies, self._step
        by_step = values.shape[:3] == steps or (self.copies == 1 and values.shape[:2] == steps[::2])
        if not (self._envs.may_end_early and by_step) or (played := self.played()).all():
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
        return _row_means(np.add.reduce(by_episode, 1).reshape(-1, self.copies))

    def _by_copy(self, flags: NDArray[np.bool_]) -> Tensor:
        return torch.tensor(flags.reshape(-1, self.copies), device=self._device)

    @np.errstate(over="ignore")  # of a runaway's states, in float32
    def _play_in_one_kernel(
        self, actor: Network, start: Tensor, dither: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """None, with nothing changed, unless the kernel gives what the loop would.

        The kernel takes the actor's inputs to be the state in its `units`, and then functions of
        the time. Its episodes count only if `inputs` gives just that at every one of their states.
        """
        envs = self._envs
        if not (actor.fused and isinstance(envs, Lockstep) and envs.is_linear):
            return None
        seeds, copies, d = start.shape
        inputs = actor.get_buffer("first_layer").shape[1]
        kernels = actor.kernels_for(torch.Size([seeds, copies, inputs]))
        if kernels is None or inputs < d or not actor.keeps("output", "in_plant_units"):
            return None
        steps = len(self.times)
        scaled = None
        if dither is not None or inputs > d or hasattr(actor, "units"):
            at_zero = actor.inputs(start.new_zeros(seeds, steps, d), self.times)
            scaled = Scaled.of(actor, at_zero, dither)
        path, actions = kernels.closed_loop(envs.affine_steps(), scaled)
        states = self._tensor(path[:, :-1].reshape(seeds, copies, steps, d))

        assumed = states if scaled is None else scaled.inputs(states)
        actual = actor.inputs(states.flatten(1, 2), self._times_of_points)
        if not torch.equal(actual, assumed.flatten(1, 2)):
            if not self._has_said_why and states.isfinite().all():
                self._has_said_why = True
                say(
                    f"Playing step by step: {type(actor).__name__}.inputs is not the state in "
                    "its units, followed by functions of the time."
                )
            return None
        chosen = self._tensor(actions.reshape(seeds, copies, steps, -1))
        envs.adopt(path, actions if dither is None else (chosen + dither).flatten(0, 1).numpy())
        self._step = steps
        return states, chosen, self._states(path[:, -1])

    def _outcomes(self) -> tuple[NDArray[np.float64], Mapping[str, Any]]:
        if self._known is None:
            self._known = self._envs.outcomes(0)
        return self._known

    def _states(self, states: NDArray[Any]) -> Tensor:
        return self._tensor(states.reshape(len(self._seeds), self.copies, -1))

    def _by_episode(self, by_step: NDArray[Any]) -> Tensor:
        shape = len(self._seeds), self.copies, len(by_step), -1
        return self._tensor(by_step.swapaxes(0, 1).reshape(shape))

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array.astype(np.float32, order="C"))
        return tensor if self._on_cpu else tensor.to(self._device)  # even an idle .to() is slow


def _row_means(rows: Array) -> Array:
    """`rows.mean(axis=1)` to the last bit, in a third of the time."""
    return np.add.reduce(rows, 1) / rows.shape[1] if rows.shape[1] > 1 else rows[:, 0]
