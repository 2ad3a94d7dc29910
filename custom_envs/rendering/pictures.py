"""Pictures of a system in its present state. All but the pendulum follow from the coefficients."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch

from custom_envs.checks import Array
from custom_envs.sde import ControlAffineSystem

INK, SCENERY, BODY, CONTROL = "0.15", "0.65", "tab:blue", "tab:red"


class Picture(ABC):
    """Scenery that is drawn once for each reach, and a body with its trail and its control."""

    def __init__(self, system: ControlAffineSystem, axes: Axes) -> None:
        self._system, self._axes = system, axes

    def set_reach(self, reach: Array) -> None:
        """Make room for coordinates of up to this size, (d,)."""
        self._axes.clear()
        self._reach = reach
        self._draw_scenery()
        self._axes.set_autoscale_on(False)
        self._trail = self._axes.plot([], [], color=BODY, alpha=0.5, animated=True)[0]
        self._body = self._axes.plot([], [], "o", color=BODY, markersize=13, animated=True)[0]
        self._arrow = FancyArrowPatch((0, 0), (0, 0), color=CONTROL, linewidth=2, animated=True)
        self._arrow.set(arrowstyle="-|>", mutation_scale=14)
        self._axes.add_artist(self._arrow)

    @abstractmethod
    def _draw_scenery(self) -> None: ...

    @abstractmethod
    def show(self, states: Array, effort: Array) -> Sequence[Artist]:
        """The moving parts, for the (k, d) states so far and the last action scaled to [-1, 1]."""

    def _place(self, position: Any, push: Any) -> list[Artist]:
        """The body, and an arrow from it whose length is `push` thirds of the picture."""
        span = np.ptp([self._axes.get_xlim(), self._axes.get_ylim()], axis=1)
        self._body.set_data(*np.reshape(position, (2, 1)))
        self._arrow.set_positions(position, position + span / 3 * push)
        self._arrow.set_visible(bool(np.linalg.norm(push) > 0.1))  # or it would be all head
        return [self._arrow, self._body]

    def _push(self, state: Array, effort: Array) -> Array:
        """The direction of h(s) a in the picture, with the length of the largest effort."""
        push = self._system.control_matrix(state[None])[0] @ effort / self._reach
        return np.asarray(np.nan_to_num(push / np.linalg.norm(push) * np.abs(effort).max()))


class Landscape(Picture):
    """One state: a ball on the potential that the drift runs down."""

    def _draw_scenery(self) -> None:
        self._line = np.linspace(-self._reach[0], self._reach[0], 401)
        drift = self._system.drift(self._line[:, None].copy())[:, 0]
        height = -scipy.integrate.cumulative_trapezoid(
            np.where(np.isfinite(drift), drift, 0), self._line, initial=0
        )
        self._height = height - height.min()
        rise = self._height.max() or 1
        self._axes.fill_between(self._line, -rise, self._height, color="0.93")
        self._axes.plot(self._line, self._height, color=SCENERY)
        self._axes.set(xlim=self._line[[0, -1]], ylim=(-0.15 * rise, 1.15 * rise))
        self._axes.set(xlabel="s", ylabel="potential of the drift")

    def show(self, states: Array, effort: Array) -> Sequence[Artist]:
        position = states[-1, 0], np.interp(states[-1, 0], self._line, self._height)
        return self._place(position, np.array([self._push(states[-1], effort)[0], 0]))


class PhasePlane(Picture):
    """Two states: the path among the directions of the drift."""

    def _draw_scenery(self) -> None:
        plane = np.stack(np.meshgrid(*np.outer(self._reach, np.linspace(-0.93, 0.93, 14))), axis=-1)
        points = plane.reshape(-1, 2)
        heading = self._system.drift(points.copy()) / self._reach
        heading /= np.linalg.norm(heading, axis=1, keepdims=True)
        self._axes.quiver(*points.T, *heading.T, color=SCENERY, pivot="middle", scale=22)
        (right, top), labels = self._reach, {"xlabel": "s1", "ylabel": "s2"}
        self._axes.set(xlim=(-right, right), ylim=(-top, top), **labels)

    def show(self, states: Array, effort: Array) -> Sequence[Artist]:
        self._trail.set_data(*broken_at_wraps(states, self._system.periods).T)
        return [self._trail, *self._place(states[-1], self._push(states[-1], effort))]


class Coordinates(Picture):
    """More states: a stem for each coordinate."""

    def _draw_scenery(self) -> None:
        reach, d = self._reach.max(), self._system.state_dim
        self._axes.axhline(0, color=SCENERY)
        self._axes.set(xlim=(0.5, d + 0.5), ylim=(-reach, reach), xlabel="coordinate", ylabel="s")
        self._axes.locator_params(axis="x", integer=True)

    def show(self, states: Array, effort: Array) -> Sequence[Artist]:
        state = states[-1]
        places = np.arange(1, len(state) + 1)
        self._trail.set_data(places.repeat(3), np.outer(state, [0, 1, np.nan]).ravel())
        self._body.set(data=(places, state), markersize=np.clip(130 / len(state), 1, 9))
        return [self._trail, self._body]


class Pendulum(Picture):
    """The first coordinate as an angle, clockwise from upright."""

    def _draw_scenery(self) -> None:
        turn = np.linspace(0, 2 * np.pi, 100)
        self._axes.plot(np.sin(turn), np.cos(turn), ":", color=SCENERY)
        self._axes.plot(0, 0, "o", color=INK)
        self._axes.set(xlim=(-1.35, 1.35), ylim=(-1.35, 1.35), aspect="equal")
        self._axes.set_axis_off()

    def show(self, states: Array, effort: Array) -> Sequence[Artist]:
        x, y = np.sin(states[-1, 0]), np.cos(states[-1, 0])
        self._trail.set(data=([0, x], [0, y]), linewidth=4)
        return [self._trail, *self._place((x, y), 0.7 * effort[0] * np.array([y, -x]))]


class CartPole(Picture):
    """A cart at the first coordinate, and its pole at the third, clockwise from upright."""

    def _draw_scenery(self) -> None:
        reach, self._length = max(self._reach[0], 1), getattr(self._system, "length", 0.5)
        self._axes.axhline(0, color=SCENERY)
        self._axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal", xlabel="x")
        self._axes.set_yticks([])

    def show(self, states: Array, effort: Array) -> Sequence[Artist]:
        x, _, theta, _ = states[-1]
        tip = x + self._length * np.sin(theta), self._length * np.cos(theta)
        self._trail.set(data=([x, tip[0]], [0, tip[1]]), linewidth=4, marker="o", markevery=[1])
        self._body.set(marker="s", markersize=18)
        return [self._trail, *self._place((x, 0), np.array([effort[0], 0]))]


PICTURES: dict[str, type[Picture]] = {"pendulum": Pendulum, "cart-pole": CartPole}


def picture_for(system: ControlAffineSystem) -> type[Picture]:
    if system.picture is not None:
        return PICTURES[system.picture]
    by_dimension: dict[int, type[Picture]] = {1: Landscape, 2: PhasePlane}
    return by_dimension.get(system.state_dim, Coordinates)


def broken_at_wraps(states: Array, periods: Array) -> Array:
    """`states` with NaN after each jump around a period, so that no line crosses the picture."""
    jumped = np.abs(np.diff(states, axis=0, prepend=states[:1])) > periods / 2
    return np.where(jumped, np.nan, states)
