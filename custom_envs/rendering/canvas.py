"""One frame: a picture of the system, beside the states and actions of its episode so far."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.rendering.pictures import INK, broken_at_wraps, names_of, picture_for
from custom_envs.sde import ControlAffineSystem, Scales

WIDTH, HEIGHT = 768, 384  # multiples of 16, as video codecs like
MAX_CURVES = 8
MOST_IN_A_LEGEND = 6
FAR = 4  # sizes: a coordinate whose origin is further from 0 is drawn around that origin
LARGEST_LEGEND = 0.6  # as a share of its panel's height


class Canvas:
    """A frame depends on the episode alone. The axes are drawn anew only when it outgrows them."""

    def __init__(self, system: ControlAffineSystem) -> None:
        self._system = system
        self._figure = Figure((WIDTH / 96, HEIGHT / 96), dpi=96, facecolor="white")
        self._agg: Any = FigureCanvasAgg(self._figure)
        margins = {"left": 0.09, "right": 0.98, "bottom": 0.13, "top": 0.91, "wspace": 0.34}
        axes = self._figure.subplot_mosaic("ps;pa", gridspec_kw=margins)
        self._centre = _centre_of_states(system)
        self._picture = picture_for(system)(system, axes["p"], self._centre)
        state_names, action_names = names_of(system)
        self._states = _Curves(axes["s"], "state", state_names, self._centre, "default")
        self._actions = _Curves(axes["a"], "action", action_names, system.u_nominal, "steps-post")
        for key in "sa":
            axes[key].set_xlim(0, system.steps * system.dt)
        axes["s"].tick_params(labelbottom=False)
        axes["a"].set_xlabel("time")
        self._figure.align_ylabels()
        self._figure.text(0.15, 0.94, type(system).__name__.removesuffix("Env"), color=INK)
        self._clock = self._figure.text(0.98, 0.94, "", color=INK, ha="right", animated=True)
        self._limits: list[float] = []

    def draw(self, states: Array, actions: Array) -> NDArray[np.uint8]:
        """The frame after (k, m) `actions` led through (k + 1, d) `states`."""
        system = self._system
        nominal = system.u_nominal
        pushes = actions - nominal
        widest = np.maximum(system.u_max - nominal, nominal - system.u_min)
        action_reach = np.minimum(_reach(np.abs(pushes).max(axis=0, initial=0)), 1.1 * widest)
        start = np.abs(system.x0_mean - self._centre) + 2 * system.x0_std
        state_reach = _reach(np.maximum(np.abs(states - self._centre).max(axis=0), start))
        state_reach = np.where(np.isfinite(system.periods), system.periods / 2, state_reach)
        if (limits := [*action_reach, *state_reach]) != self._limits:
            self._limits = limits
            self._states.set_reach(state_reach)
            self._actions.set_reach(action_reach)
            with np.errstate(all="ignore"):  # a picture may reach where the system is not defined
                self._picture.set_reach(state_reach)
            self._agg.draw()
            self._background = self._agg.copy_from_bbox(self._figure.bbox)

        times = np.arange(len(states), dtype=np.float64) * system.dt
        self._states.show(times, broken_at_wraps(states, system.periods))
        self._actions.show(times, np.concat([actions, actions[-1:]]))  # to the last step's end
        self._clock.set_text(f"t = {times[-1]:.4g}")
        effort = pushes[-1] / action_reach if len(actions) else np.zeros(system.action_dim)
        with np.errstate(all="ignore"):
            moving = self._picture.show(states, effort)

        self._agg.restore_region(self._background)
        for artist in (*moving, *self._states.lines, *self._actions.lines, self._clock):
            self._figure.draw_artist(artist)
        return np.array(self._agg.buffer_rgba())[..., :3].copy()


class _Curves:
    """Coordinates against time. If they lie around different centres, each gets its own scale."""

    def __init__(
        self, axes: Axes, kind: str, names: Sequence[str], centre: Array, drawstyle: str
    ) -> None:
        self._axes = axes
        self._names = names[:MAX_CURVES]
        self._centre = centre
        self._is_scaled = bool(np.ptp(centre))
        self.lines = [axes.plot([], [], drawstyle=drawstyle, animated=True)[0] for _ in self._names]
        label = names[0] if len(names) == 1 else f"{kind}, scaled" if self._is_scaled else kind
        axes.set_ylabel(label, parse_math=False)
        axes.axhline(0 if self._is_scaled else centre[0], color="0.85", linewidth=0.8)

    def set_reach(self, reach: Array) -> None:
        self._reach = reach
        labels = list(self._names)
        if self._is_scaled:
            self._axes.set_ylim(-1.05, 1.05)
            ranges = zip(labels, self._centre, reach, strict=False)
            labels = [f"{name}: {centre:.4g} ± {size:.3g}" for name, centre, size in ranges]
        else:
            self._axes.set_ylim(*self._centre[0] + 1.05 * reach.max() * np.array([-1, 1]))
        if 1 < len(labels) <= MOST_IN_A_LEGEND:
            columns = 1 if self._is_scaled else 2
            look: dict[str, Any] = {"fontsize": 7, "ncols": columns, "frameon": False}
            legend = self._axes.legend(self.lines, [""] * len(labels), loc="upper right", **look)
            for text, label in zip(legend.get_texts(), labels, strict=True):
                text.set(text=label, parse_math=False)
            # The curves keep to the room below it.
            share = (self._axes.bbox.y1 - legend.get_window_extent().y0) / self._axes.bbox.height
            low, high = self._axes.get_ylim()
            self._axes.set_ylim(low, low + (high - low) / (1 - min(share, LARGEST_LEGEND)))

    def show(self, times: Array, values: Array) -> None:
        values = (values - self._centre) / self._reach if self._is_scaled else values
        for line, column in zip(self.lines, values.T, strict=False):
            line.set_data(times[: len(column)], column)


def _centre_of_states(system: ControlAffineSystem) -> Array:
    units = Scales.of(system)
    return np.where(np.abs(units.origin) > FAR * units.size, units.origin, 0)


def _reach(size: Array) -> Array:
    """The power of two that holds `size` with room to spare; 1 for nothing."""
    return np.exp2(np.ceil(np.log2(np.where(size > 0, 1.1 * size, 1))))
