"""The Gymnasium `Env` interface to a control-affine system."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.control_affine import ControlAffineSystem
from custom_envs.paths import ALL, LARGEST_OBSERVATION, Paths, as_action

Observation = NDArray[np.float32]


class ControlAffineEnv(ControlAffineSystem, gym.Env[Observation, ArrayLike]):
    """Base class of the environments: a subclass adds coefficients and defaults.

    Args:
        observe_time: Append the time to each observation.
        seed: The seed of the first `reset`, if that is given none.
        render_mode: Must be None.
        **settings: The keywords of `ControlAffineSystem`.
    """

    metadata: dict[str, Any] = {"render_modes": []}  # noqa: RUF012

    def __init__(
        self,
        *,
        observe_time: bool = False,
        seed: int | None = None,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        if not isinstance(observe_time, bool | np.bool_):
            raise ValueError(f"observe_time must be True or False, got {observe_time!r}")
        if render_mode is not None and render_mode not in self.metadata["render_modes"]:
            raise ValueError(f"render_mode={render_mode!r} is not supported by this env")
        self.observe_time, self.render_mode = bool(observe_time), render_mode
        self.initial_seed = None if seed is None else checks.integer("seed", seed, 0)
        if self.initial_seed is not None:
            gym.Env.reset(self, seed=self.initial_seed)

        low, high = [-np.inf] * self.state_dim, [np.inf] * self.state_dim
        if observe_time:
            low, high = [*low, 0.0], [*high, self.steps * self.dt]
        self.observation_space = gym.spaces.Box(
            np.array(low, np.float32), np.array(high, np.float32)
        )
        bound = self.u_max if self.u_max < LARGEST_OBSERVATION else np.inf
        self.action_space = gym.spaces.Box(-bound, bound, (self.action_dim,), np.float32)
        self._path = Paths(self, 1, self.observe_time)
        self._running = False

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
        self._path.restart(ALL, [self.np_random], start)
        self._running = True
        return self._path.observe()[0], {"time": 0.0}

    def step(self, action: ArrayLike) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Advance by dt. The reward is r(s, clip(a)) dt, plus the terminal reward at the end."""
        if not self._running:
            raise gym.error.ResetNeeded("no episode is running: call reset() before step()")
        actions = as_action(action, (self.action_dim,))[None]
        reward, terminated, infos = self._path.advance(ALL, [self.np_random], actions)
        self._running = not terminated[0]
        info = {key: value[0] for key, value in infos.items()} | {"time": float(infos["time"][0])}
        return self._path.observe()[0], float(reward[0]), not self._running, False, info
