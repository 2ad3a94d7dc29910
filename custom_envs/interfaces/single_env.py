"""The Gymnasium `Env` interface to a control-affine system."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.rendering import Viewer, render
from custom_envs.sde import ALL, LARGEST_OBSERVATION, Paths, SystemDefinition, as_action

Observation = NDArray[np.float32]

_OF_AN_EPISODE = {"_running", "_np_random", "_np_random_seed", "spec"}  # and not of the problem


class ControlAffineEnv(SystemDefinition, gym.Env[Observation, ArrayLike]):
    """Base class of the environments: a subclass adds coefficients and defaults.

    Every env takes these keywords:

    - `state_dim`, `action_dim`: d and m, unless the subclass fixes them as class attributes.
    - `dt`, `T`: The time step and the length of an episode.
    - `x0_mean`, `x0_std`: The Gaussian start; a scalar applies to every coordinate.
    - `u_max`, `u_min`: The clip, as a number or one for each action; either may be infinite.
      `u_min` defaults to `-u_max`.
    - `u_nominal`: The action at the operating point, which the zero policy holds. By default it is
      0 where that lies strictly within the clip, and otherwise the middle or the finite bound.
    - `state_names`, `action_names`: A label for each coordinate, such as "temperature (K)".
    - `continuing`: The problem never ends. Episodes are truncated at T, with no terminal reward.
    - `exp_noise`: The strength of the exploration noise, as a number or one for each action.
    - `exploration`: Its scheme: "white", "merged" or "wiener".
    - `periods`: The period of each coordinate, such as 2 pi for an angle, or None.
    - `beta`: The discount rate. By default it is 0.1, or 1 / T if that is less.
    - `integrator`: "euler", "runge-kutta", "adaptive", or "exact" for linear dynamics. The
      default, "auto", becomes the cheapest of these that simulates the SDE to about 1%.
    - `substeps`: The steps of the integrator in each step of dt. Given alone, they are Euler's.
    - `noise_dt`: A finer grid on which the noise is drawn, so that every dt shares one path.
    - `measured`, `measurement`, `sensor_noise`, `delay`, `rate_limit`, `uncertain`, `setpoints`,
      `state_min`, `state_max`, `risk`, `memory`: Those of a real plant; see docs/real_plants.md.
    - `observe_time`: Append the time to each observation.
    - `seed`: The seed of the first `reset`, if that is given none.
    - `render_mode`: None, "rgb_array" or "human".
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array", "human"], "render_fps": 25}
    defaults: ClassVar[Mapping[str, Any]] = {}  # for the arguments from dt to substeps
    _viewer: Viewer | None = None  # Gymnasium may close an env whose constructor failed
    _running = False

    def __init__(
        self,
        *,
        observe_time: bool = False,
        seed: int | None = None,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        settings = {**self.defaults, **settings}
        for name in ("state_dim", "action_dim"):
            fixed = getattr(type(self), name, None)
            if fixed is not None and settings.setdefault(name, fixed) != fixed:
                raise ValueError(f"{name} is fixed at {fixed} in {type(self).__name__}")
        self.metadata = dict(self.metadata)  # Gymnasium's vector envs write into it
        self.observe_time = checks.boolean("observe_time", observe_time)
        self.render_mode = render_mode
        super().__init__(**settings)
        self._make_spaces(self.periods)
        self.initial_seed = None if seed is None else checks.integer("seed", seed, 0)
        if self.initial_seed is not None:
            gym.Env.reset(self, seed=self.initial_seed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_AN_EPISODE:
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def _complete(self) -> None:
        super()._complete()
        if self._spaces == (self.observation_space, self.action_space):  # or they are a subclass's
            self._make_spaces(self.simulator.periods)
        vars(self).pop("_path", None)
        if self.render_mode is not None:
            self._viewer = Viewer(self._path, self.render_mode, self.metadata)

    def _make_spaces(self, periods: checks.Array) -> None:
        low, high = list(-periods / 2), list(periods / 2)
        if self.observe_time:
            low, high = [*low, 0.0], [*high, self.steps * self.dt]
        self.observation_space = gym.spaces.Box(
            np.array(low, np.float32), np.array(high, np.float32)
        )
        ends = np.array([np.full(self.action_dim, end) for end in (self.u_min, self.u_max)])
        ends = np.where(np.abs(ends) < LARGEST_OBSERVATION, ends, np.copysign(np.inf, ends))
        self.action_space = gym.spaces.Box(*ends.astype(np.float32))
        self._spaces = self.observation_space, self.action_space

    @cached_property
    def _path(self) -> Paths:
        return Paths(self.simulator, 1, self.observe_time)

    @property
    def state(self) -> checks.Array:
        """A copy of the simulation's float64 state, of shape (d,)."""
        return self._path.state[0].copy()  # type: ignore[no-any-return]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start from N(x0_mean, x0_std^2), or from `options["state"]`."""
        start = self._path.requested_start(options or {})
        super().reset(seed=None if seed is None else checks.integer("seed", seed, 0))
        self._path.follow(self.simulator, [self.np_random])
        self._path.restart(ALL, [self.np_random], start)
        self._running = True
        if self._viewer is not None:
            self._viewer.record()
        return self._path.observe()[0], _of_one_path(self._path.report(ALL))

    def step(self, action: ArrayLike) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Advance by dt. The reward is r(s, clip(a)) dt, plus the terminal reward at the end."""
        if not self._running:
            raise gym.error.ResetNeeded("no episode is running: call reset() before step()")
        actions = as_action(action, (self.action_dim,))[None]
        self._path.follow(self.simulator, [self.np_random])
        reward, terminated, infos = self._path.advance(ALL, [self.np_random], actions)
        truncated = self.continuing and bool(self._path.truncated()[0])
        if terminated[0] or truncated:
            self._running = False
        if self._viewer is not None:
            self._viewer.record(actions)
        info = _of_one_path(infos)
        return self._path.observe()[0], float(reward[0]), bool(terminated[0]), truncated, info

    def render(self) -> Any:
        """The episode so far as an (height, width, 3) array, if `render_mode` is "rgb_array"."""
        frames = render(self._viewer)
        return None if frames is None else frames[0]

    def close(self) -> None:
        if self._viewer is not None:
            self._viewer.close()


def _of_one_path(info: dict[str, checks.Array]) -> dict[str, Any]:
    return {key: rows[0] if rows.ndim > 1 else float(rows[0]) for key, rows in info.items()}
