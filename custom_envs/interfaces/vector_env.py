"""The native Gymnasium `VectorEnv`: all copies of a control-affine env step as one array."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces.single_env import ControlAffineEnv, Observation
from custom_envs.rendering import Viewer, render
from custom_envs.sde import ALL, Paths, as_action

Mask = NDArray[np.bool_]
Seeds = int | Sequence[int | None] | None

_OF_A_SINGLE_ENV = {"state", "action_space", "observation_space", *dir(gym.Env)}


class ControlAffineVectorEnv(VectorEnv[Observation, ArrayLike, Any]):
    """`num_envs` copies of `env`, with Gymnasium's next-step autoreset.

    Copy i after `reset(seed=s)` repeats exactly the single env after `reset(seed=s + i)`. Its
    settings, such as `dt` and `exp_noise`, are read and assigned through this one.
    """

    metadata = ControlAffineEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
    _viewer: Viewer | None = None  # Gymnasium may close an env whose constructor failed

    def __init__(
        self,
        env: ControlAffineEnv,
        num_envs: int,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        self._paths = Paths(env.simulator, num_envs, env.observe_time)
        self.single_env, self.num_envs = env, int(num_envs)
        self.metadata = dict(self.metadata)
        self.max_episode_steps = (
            None
            if max_episode_steps in (None, -1)  # -1 is Gymnasium's "no limit"
            else checks.integer("max_episode_steps", max_episode_steps, 1)
        )
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, self.num_envs)
        self.action_space = batch_space(env.action_space, self.num_envs)
        self._generators: list[np.random.Generator] = []  # made on first use
        self._seeds, self._started = list(self._seed_list(env.initial_seed)), False
        self._ended = np.zeros(self.num_envs, dtype=bool)
        self.render_mode = render_mode
        if render_mode is not None:
            self._viewer = Viewer(self._paths, render_mode, env.metadata)

    def __getattr__(self, name: str) -> Any:
        if self._is_of_system(name):
            return getattr(self.single_env, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_of_system(name):
            setattr(self.single_env, name, value)
        else:
            super().__setattr__(name, value)

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Each copy's generator, as Gymnasium's own vector envs give them."""
        return tuple(self._made_generators())

    @property
    def np_random_seed(self) -> tuple[int | None, ...]:  # type: ignore[override]
        """The seed of each of `np_random`."""
        self._made_generators()
        return tuple(self._seeds)

    @classmethod
    def from_keywords(
        cls,
        make_env: Callable[..., ControlAffineEnv],
        num_envs: int,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
        **keywords: Any,
    ) -> Self:
        """With `make_env` bound, this is a vector entry point for `gym.register`."""
        return cls(make_env(**keywords), num_envs, max_episode_steps, render_mode)

    def reset(
        self, *, seed: Seeds = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Restart all copies, or those in `options["reset_mask"]`.

        `options["state"]` is one start for all copies, of shape (d,), or one for each, (N, d).
        """
        options = dict(options or {})
        mask = np.array(options.pop("reset_mask", np.ones(self.num_envs, dtype=bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise ValueError(f"reset_mask must be {self.num_envs} booleans, not all False")
        start, seeds = self._paths.requested_start(options), self._seed_list(seed)
        rows = np.flatnonzero(mask)

        if not (self._started or mask.all()):
            raise gym.error.ResetNeeded("the first reset() must cover all the copies")
        for row in rows.tolist():
            if seeds[row] is not None:
                self._seeds[row] = seeds[row]
                if self._generators:
                    self._generators[row] = np.random.default_rng(seeds[row])
        self._paths.follow(self.single_env.simulator, self._made_generators())
        self._paths.restart(rows, self._generators, start)
        self._started = True
        self._ended[rows] = False
        if self._viewer is not None:
            self._viewer.record()
        return self._paths.observe(), self._with_masks({}, np.zeros_like(mask), rows)

    def step(self, actions: ArrayLike) -> tuple[Observation, Array, Mask, Mask, dict[str, Any]]:
        """Advance every copy by dt. One that has ended restarts instead, with reward 0."""
        if not self._started:
            raise gym.error.ResetNeeded("no episode is running: call reset() before step()")
        actions = as_action(actions, (self.num_envs, self.single_env.action_dim))
        self._paths.follow(self.single_env.simulator, self._generators)
        running = ~self._ended
        if np.count_nonzero(self._ended):
            reward, terminated, values = self._advance_or_restart(running, actions)
        else:
            reward, terminated, values = self._paths.advance(ALL, self._generators, actions)

        truncated = self._paths.truncated(self.max_episode_steps)
        self._ended = terminated | truncated
        if self._viewer is not None:
            self._viewer.record(actions)
        info = self._with_masks(values, running, np.flatnonzero(~running))
        return self._paths.observe(), reward, terminated, truncated, info

    def render(self) -> Any:
        """A frame for each copy, if `render_mode` is "rgb_array". "human" shows the first copy."""
        return render(self._viewer)

    def close_extras(self, **kwargs: Any) -> None:
        if self._viewer is not None:
            self._viewer.close()

    def _made_generators(self) -> list[np.random.Generator]:
        if not self._generators:
            for copy, seed in enumerate(self._seeds):
                generator, self._seeds[copy] = seeding.np_random(seed)
                self._generators.append(generator)
        return self._generators

    def _is_of_system(self, name: str) -> bool:
        """Whether `name` belongs to the SDE, and not to its life as a single env."""
        if name.startswith("_") or name in _OF_A_SINGLE_ENV or hasattr(type(self), name):
            return False
        return "single_env" in vars(self) and hasattr(self.single_env, name)

    def _advance_or_restart(
        self, running: Mask, actions: Array
    ) -> tuple[Array, Mask, dict[str, Array]]:
        reward, terminated = np.zeros(self.num_envs), np.zeros(self.num_envs, dtype=bool)
        info = {}
        if running.any():
            rows = np.flatnonzero(running)
            reward[rows], terminated[rows], values = self._paths.advance(
                rows, self._generators, actions
            )
            for key, value in values.items():
                info[key] = np.zeros((self.num_envs, *value.shape[1:]))
                info[key][rows] = value
        self._paths.restart(np.flatnonzero(~running), self._generators)
        return reward, terminated, info

    def _with_masks(
        self, values: dict[str, Array], has_stepped: Mask, restarted: NDArray[np.intp]
    ) -> dict[str, Any]:
        """The steps' `values` and the restarts' own, each with a mask of its copies."""
        info: dict[str, Any] = values | {f"_{key}": has_stepped.copy() for key in values}
        for key, rows in self._paths.report(restarted).items() if len(restarted) else ():
            info.setdefault(key, np.zeros((self.num_envs, *rows.shape[1:])))[restarted] = rows
            info.setdefault(f"_{key}", np.zeros(self.num_envs, bool))[restarted] = True
        return info

    def _seed_list(self, seed: Seeds) -> Sequence[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if not isinstance(seed, Sequence | np.ndarray):
            first = checks.integer("seed", seed, 0)
            return range(first, first + self.num_envs)
        if len(seed) != self.num_envs:
            raise ValueError(f"seed must list {self.num_envs} seeds, got {len(seed)}")
        return [None if item is None else checks.integer("seed", item, 0) for item in seed]
