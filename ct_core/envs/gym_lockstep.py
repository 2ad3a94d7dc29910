"""`Lockstep`'s interface to an env that is more than a system, such as one under a wrapper."""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, SupportsFloat, cast

import numpy as np
from numpy.typing import NDArray

from ct_core.envs.problem import Problem
from ct_core.support import BadInputError
from custom_envs import ContinuousTime, DivergenceError
from custom_envs.checks import Array

Info = dict[str, Any]


class GymLockstep:
    """`count` copies of the problem's env, and a record of their steps.

    A copy whose episode has ended stays in its last state, with a reward and an info of 0. The loop
    is our own, as a `SyncVectorEnv` would restart that copy, and merges the infos at every step.
    """

    may_end_early = True

    def __init__(self, problem: Problem, count: int) -> None:
        self._problem = problem
        self._copies = [problem.make_training_env() for _ in range(count)]
        self._step_functions = [env.step for env in self._copies]
        self._cut = math.inf

    def reset(self, seeds: Sequence[int]) -> NDArray[Any]:
        count = len(self._copies)
        self._observations = [
            env.reset(seed=seed)[0] for env, seed in zip(self._copies, seeds, strict=True)
        ]
        self._rewards: list[list[SupportsFloat]] = []
        self._infos: list[list[Info]] = [[] for _ in range(count)]
        self._step = 0
        self._playing = list(range(count))
        self.terminated = np.zeros(count, bool)
        self.truncated = np.zeros(count, bool)
        return self._states()

    def advance(self, actions: NDArray[Any]) -> NDArray[Any]:
        _check_finite("action", actions)
        sent = self._as_sent(actions)
        self._step += 1
        is_cut = self._step >= self._cut
        rewards: list[SupportsFloat] = [0.0] * len(self._copies)
        for row in self._playing.copy():
            try:
                outcome = self._step_functions[row](sent[row])
            except DivergenceError as error:
                raise DivergenceError(str(error), [row]) from error
            self._observations[row], rewards[row], terminated, truncated, info = outcome
            self._infos[row].append(_as_it_is_now(info))
            if terminated or truncated or is_cut:
                self.terminated[row] = terminated
                self.truncated[row] = truncated or is_cut
                self._playing.remove(row)
        self._rewards.append(rewards)
        if self._playing and self._step == self._problem.steps:
            raise BadInputError(
                f"--env-id {self._problem.spec.id}: an episode goes on beyond its T / dt = "
                f"{self._step} steps"
            )
        return self._states()

    def outcomes(self, first: int) -> tuple[Array, Mapping[str, Any]]:
        """The rewards from step `first` on, and those steps' info."""
        return np.array(self._rewards[first:], float), _Infos(self._infos, first, self._step)

    @property
    def lengths(self) -> NDArray[np.intp]:
        return np.array([len(own) for own in self._infos])

    def close(self) -> None:
        for copy in self._copies:
            copy.close()

    def _as_sent(self, actions: NDArray[Any]) -> NDArray[Any]:
        return actions.copy()  # a wrapper may keep them, and an agent write its next ones there

    def _states(self) -> NDArray[Any]:
        observations = np.array(self._observations).reshape(len(self._copies), -1)
        _check_finite("observation", observations)
        return observations[:, : self._problem.sizes.state_dim]  # without any time


class AdaptedLockstep(GymLockstep):
    """For another library's env. It does the work of `ContinuousTime` for all the copies at once.

    For each copy alone, that would add a quarter to a step of HalfCheetah.
    """

    def __init__(self, problem: Problem, count: int) -> None:
        super().__init__(problem, count)
        self._adapters = cast(list[ContinuousTime], self._copies)
        self._step_functions = [adapter.env.step for adapter in self._adapters]
        self._cut = self._adapters[0].cut

    def reset(self, seeds: Sequence[int]) -> NDArray[Any]:
        states = super().reset(seeds)
        shape = self._adapters[0].env.observation_space.shape or ()
        self._observations = [own.reshape(shape) for own in self._observations]  # as steps give
        self._noise = np.stack([own.draw_noise(self._problem.steps) for own in self._adapters], 1)
        return states

    def outcomes(self, first: int) -> tuple[Array, Mapping[str, Any]]:
        rewards, infos = super().outcomes(first)
        steps = np.arange(first, self._step)[:, None]
        is_played = steps < self.lengths
        own = {
            "exploration_noise": self._noise[first : self._step] * is_played[..., None],
            "time": (steps + 1) * self._problem.dt * is_played,
        }
        return rewards, ChainMap(own, infos)  # type: ignore[arg-type]

    def _as_sent(self, actions: NDArray[Any]) -> NDArray[Any]:
        return self._adapters[0].as_sent(actions + self._noise[self._step])


def _check_finite(name: str, values: NDArray[Any]) -> None:
    if np.count_nonzero(np.isfinite(values)) < values.size:  # which is quicker than `all`
        rows = np.flatnonzero(~np.isfinite(values).all(axis=1))
        raise DivergenceError(f"the {name} is not finite", rows.tolist())


def _as_it_is_now(info: Info) -> Info:
    """An env may write its next step into the same dict, or into the same arrays."""
    if np.ndarray not in map(type, info.values()):
        return info.copy()
    return {key: x.copy() if type(x) is np.ndarray else x for key, x in info.items()}


class _Infos(Mapping[str, Any]):
    """Each entry as a (steps, copies, ...) array, which is put together only if it is asked for.

    It is 0 where an info lacks it.
    """

    def __init__(self, by_copy: list[list[Info]], first: int, last: int) -> None:
        self._by_copy = [own[first:last] for own in by_copy]
        self._steps = last - first
        self._latest = [own[-1] for own in by_copy]

    @cached_property
    def _examples(self) -> Info:
        infos = chain(self._latest, *self._by_copy)
        return {key: value for info in infos for key, value in info.items()}

    def __getitem__(self, key: str) -> NDArray[Any]:
        example = self._examples[key]
        shape = self._steps, len(self._by_copy)
        if isinstance(example, np.ndarray | np.generic | float | int):
            kinds = {np.asarray(info.get(key, example)).dtype for info in chain(*self._by_copy)}
            values = np.zeros((*shape, *np.shape(example)), np.result_type(example, *kinds))
        else:
            values = np.zeros(shape, object)
        for row, own in enumerate(self._by_copy):
            for step, info in enumerate(own):
                values[step, row] = info.get(key, 0)
        return values

    def __iter__(self) -> Iterator[str]:
        return iter(self._examples)

    def __len__(self) -> int:
        return len(self._examples)
