"""One frame: a picture of the system, beside the states and actions of its episode so far."""

from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.rendering.pictures import INK, broken_at_wraps, picture_for
from custom_envs.sde import ControlAffineSystem

WIDTH, HEIGHT = 768, 384  # multiples of 16, as video codecs like
MAX_CURVES = 8


class Canvas:
    """A frame depends on the episode alone. The axes are drawn anew only when it outgrows them."""

    def __init__(self, system: ControlAffineSystem) -> None:
        self._system = system
        self._figure = Figure((WIDTH / 96, HEIGHT / 96), dpi=96, facecolor="white")
        self._agg: Any = FigureCanvasAgg(self._figure)
        margins = {"left": 0.09, "right": 0.98, "bottom": 0.13, "top": 0.91, "wspace": 0.28}
        self._axes = self._figure.subplot_mosaic("ps;pa", gridspec_kw=margins)
        self._picture = picture_for(system)(system, self._axes["p"])
        self._curves = {}
        for key, label, size in (
            ("s", "state", system.state_dim),
            ("a", "action", system.action_dim),
        ):
            axes = self._axes[key]
            axes.set(xlim=(0, system.steps * system.dt), ylabel=label)
            axes.axhline(0, color="0.85", linewidth=0.8)
            style = "steps-post" if key == "a" else "default"
            self._curves[key] = [
                axes.plot([], [], drawstyle=style, animated=True, label=f"{key}{index + 1}")[0]
                for index in range(min(size, MAX_CURVES))
            ]
            if 1 < size <= 4:
                axes.legend(loc="upper right", fontsize=8, ncols=size, frameon=False)
        self._axes["s"].tick_params(labelbottom=False)
        self._axes["a"].set_xlabel("time")
        self._figure.align_ylabels()
        self._figure.text(0.09, 0.94, type(system).__name__.removesuffix("Env"), color=INK)
        self._clock = self._figure.text(0.98, 0.94, "", color=INK, ha="right", animated=True)
        self._limits: list[float] = []

    def draw(self, states: Array, actions: Array) -> NDArray[np.uint8]:
        """The frame after (k, m) `actions` led through (k + 1, d) `states`."""
        system = self._system
        bound = np.maximum(system.u_max, -system.u_min).max()
        action_reach = min(float(_reach(np.abs(actions).max(initial=0))), 1.1 * bound)
        start = np.abs(system.x0_mean) + 2 * system.x0_std
        state_reach = _reach(np.maximum(np.abs(states).max(axis=0), start))
        state_reach = np.where(np.isfinite(system.periods), system.periods / 2, state_reach)
        if (limits := [action_reach, *state_reach]) != self._limits:
            self._limits = limits
            self._axes["s"].set_ylim(-1.05 * state_reach.max(), 1.05 * state_reach.max())
            self._axes["a"].set_ylim(-action_reach, action_reach)
            with np.errstate(all="ignore"):  # a picture may reach where the system is not defined
                self._picture.set_reach(state_reach)
            self._agg.draw()
            self._background = self._agg.copy_from_bbox(self._figure.bbox)

        times = np.arange(len(states)) * system.dt
        held = np.concat([actions, actions[-1:]])  # to the end of the last step
        for key, values in (("s", broken_at_wraps(states, system.periods)), ("a", held)):
            for curve, column in zip(self._curves[key], values.T, strict=False):
                curve.set_data(times[: len(column)], column)
        self._clock.set_text(f"t = {times[-1]:.4g}")
        effort = actions[-1] / action_reach if len(actions) else np.zeros(system.action_dim)
        with np.errstate(all="ignore"):
            moving = self._picture.show(states, effort)

        self._agg.restore_region(self._background)
        for artist in (*moving, *self._curves["s"], *self._curves["a"], self._clock):
            self._figure.draw_artist(artist)
        return np.array(self._agg.buffer_rgba())[..., :3].copy()


def _reach(size: Array) -> Array:
    """The power of two that holds `size` with room to spare; 1 for nothing."""
    return np.exp2(np.ceil(np.log2(np.where(size > 0, 1.1 * size, 1))))
