"""Frames and a window for any control-affine env. The libraries are an extra, imported on use."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.sde import Paths

if TYPE_CHECKING:
    from custom_envs.rendering.canvas import Canvas
    from custom_envs.rendering.window import Window

Frame = NDArray[np.uint8]

MAX_RECORDED_VALUES = 2**27  # 1 GiB


def require(purpose: str, *modules: str, extra: str = "render") -> None:
    """Raise `DependencyNotInstalled`, with the command that mends it, if a module is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise gym.error.DependencyNotInstalled(
            f"{purpose} needs {' and '.join(missing)}: in a clone of ticks-to-flows, run "
            f'pip install -c constraints.txt -e ".[{extra}]"'
        )


class Viewer:
    """Keeps the running episode of each of `paths`, and draws it."""

    def __init__(self, paths: Paths, mode: str, metadata: Mapping[str, Any]) -> None:
        if not isinstance(mode, str) or mode not in metadata["render_modes"]:
            raise ValueError(f"render_mode must be None, 'rgb_array' or 'human', got {mode!r}")
        require(f"render_mode={mode!r}", "matplotlib", *["pygame"] * (mode == "human"))
        self._paths, self.mode, self._metadata = paths, mode, metadata
        system = paths.system
        rows = (len(paths.state), system.steps + 1)
        if (values := np.prod(rows) * (system.state_dim + system.action_dim)) > MAX_RECORDED_VALUES:
            raise ValueError(
                f"render_mode needs copies x steps x (d + m) = {values:.2g} numbers, above the "
                f"limit of {MAX_RECORDED_VALUES:.2g}"
            )
        self._states = np.zeros((*rows, system.state_dim))
        self._actions = np.zeros((*rows, system.action_dim))  # each leads to the state beside it
        self._started = False
        self._canvas: Canvas | None = None
        self._window: Window | None = None

    def record(self, actions: Array | None = None) -> None:
        """Note where the paths are, after a reset or after a step with `actions`."""
        now = np.arange(len(self._states)), self._paths.step_index
        self._states[now], self._started = self._paths.state, True
        if actions is not None:
            self._actions[now] = self._paths.system.clipped(actions)
        if self.mode == "human":
            from custom_envs.rendering.window import Window

            self._window = self._window or Window(self._metadata["render_fps"])
            self._window.show(self._frame(0))

    def frames(self) -> tuple[Frame, ...]:
        if not self._started:
            raise gym.error.ResetNeeded("there is nothing to render: call reset() first")
        return tuple(self._frame(copy) for copy in range(len(self._states)))

    def close(self) -> None:
        if self._window is not None:
            self._window.close()
        self._canvas = self._window = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_canvas": None, "_window": None}  # a copy opens its own

    def _frame(self, copy: int) -> Frame:
        from custom_envs.rendering.canvas import Canvas

        self._canvas = self._canvas or Canvas(self._paths.system)
        end = self._paths.step_index[copy] + 1
        return self._canvas.draw(self._states[copy, :end], self._actions[copy, 1:end])


def render(viewer: Viewer | None) -> tuple[Frame, ...] | None:
    """What `render()` returns. In a window, each step has shown its frame already."""
    if viewer is None:
        gym.logger.warn("render() draws nothing unless the env is made with a render_mode")
    return viewer.frames() if viewer is not None and viewer.mode == "rgb_array" else None
