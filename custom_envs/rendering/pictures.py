"""Pictures of a system in its present state. The general ones follow from its coefficients."""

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

    def __init__(self, system: ControlAffineSystem, axes: Axes, centre: Array) -> None:
        self._system = system.at(system.time_of(0))
        self._axes = axes
        self._centre = centre
        self._names = names_of(system)[0]

    def set_reach(self, reach: Array) -> None:
        """Make room for coordinates that are up to so far from the centre, (d,)."""
        self._axes.clear()
        self._reach = reach
        self._draw_scenery()
        self._axes.set_autoscale_on(False)
        for label in (self._axes.xaxis.label, self._axes.yaxis.label):
            label.set_parse_math(False)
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

    def _drift(self, states: Array) -> Array:
        """Under the nominal action."""
        system = self._system
        return np.asarray(
            system.drift(states.copy()) + system.control_matrix(states) @ system.u_nominal
        )

    def _push(self, state: Array, effort: Array) -> Array:
        """The direction of h(s) a in the picture, with the length of the largest effort."""
        push = self._system.control_matrix(state[None])[0] @ effort / self._reach
        return np.asarray(np.nan_to_num(push / np.linalg.norm(push) * np.abs(effort).max()))


class Landscape(Picture):
    """One state: a ball on the potential that the drift runs down."""

    def _draw_scenery(self) -> None:
        self._line = self._centre[0] + np.linspace(-self._reach[0], self._reach[0], 401)
        drift = self._drift(self._line[:, None])[:, 0]
        height = -scipy.integrate.cumulative_trapezoid(
            np.where(np.isfinite(drift), drift, 0), self._line, initial=0
        )
        self._height = height - height.min()
        rise = self._height.max() or 1
        self._axes.fill_between(self._line, -rise, self._height, color="0.93")
        self._axes.plot(self._line, self._height, color=SCENERY)
        self._axes.set(xlim=self._line[[0, -1]], ylim=(-0.15 * rise, 1.15 * rise))
        self._axes.set(xlabel=self._names[0], ylabel="potential of the drift")

    def show(self, states: Array, effort: Array) -> Sequence[Artist]:
        position = states[-1, 0], np.interp(states[-1, 0], self._line, self._height)
        return self._place(position, np.array([self._push(states[-1], effort)[0], 0]))


class PhasePlane(Picture):
    """Two states: the path among the directions of the drift."""

    def _draw_scenery(self) -> None:
        plane = np.stack(np.meshgrid(*np.outer(self._reach, np.linspace(-0.93, 0.93, 14))), axis=-1)
        points = self._centre + plane.reshape(-1, 2)
        heading = self._drift(points) / self._reach
        heading /= np.linalg.norm(heading, axis=1, keepdims=True)
        self._axes.quiver(*points.T, *heading.T, color=SCENERY, pivot="middle", scale=22)
        across, up = self._centre[:, None] + np.outer(self._reach, [-1, 1])
        self._axes.set(xlim=across, ylim=up, xlabel=self._names[0], ylabel=self._names[1])

    def show(self, states: Array, effort: Array) -> Sequence[Artist]:
        self._trail.set_data(*broken_at_wraps(states, self._system.periods).T)
        return [self._trail, *self._place(states[-1], self._push(states[-1], effort))]


class Coordinates(Picture):
    """More states: a stem for each coordinate."""

    def _draw_scenery(self) -> None:
        is_scaled = self._centre.any()
        self._scale = self._reach if is_scaled else 1
        reach = 1 if is_scaled else self._reach.max()
        d = self._system.state_dim
        self._axes.axhline(0, color=SCENERY)
        self._axes.set(xlim=(0.5, d + 0.5), ylim=(-reach, reach))
        self._axes.set(xlabel="coordinate", ylabel="s, scaled" if is_scaled else "s")
        self._axes.locator_params(axis="x", integer=True)
        self._axes.locator_params(axis="y", nbins=4)

    def show(self, states: Array, effort: Array) -> Sequence[Artist]:
        state = (states[-1] - self._centre) / self._scale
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


class Quadrotor(Picture):
    """A bar at the first two coordinates, tilted anticlockwise by the third."""

    def _draw_scenery(self) -> None:
        reach = self._reach[:2].max()
        self._axes.plot(0, 0, "+", color=INK)
        self._axes.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
        self._axes.set(xlabel=self._names[0], ylabel=self._names[1])
        self._bar = self._axes.plot([], [], color=BODY, linewidth=4, animated=True)[0]

    def show(self, states: Array, effort: Array) -> Sequence[Artist]:
        position = states[-1, :2]
        sin, cos = np.sin(states[-1, 2]), np.cos(states[-1, 2])
        arm = self._reach[:2].max() / 8 * np.array([cos, sin])
        self._bar.set_data(*np.transpose([position - arm, position + arm]))
        self._trail.set_data(*states[:, :2].T)
        self._body.set_markersize(8)
        return [
            self._trail,
            self._bar,
            *self._place(position, effort.mean() * np.array([-sin, cos])),
        ]


PICTURES: dict[str, type[Picture]] = {
    "pendulum": Pendulum,
    "cart-pole": CartPole,
    "quadrotor": Quadrotor,
}


def names_of(system: ControlAffineSystem) -> tuple[Sequence[str], Sequence[str]]:
    """The labels of the states and of the actions: the system's own, or s1, s2 and so on."""

    def numbered(letter: str, count: int) -> list[str]:
        return [f"{letter}{index + 1}" for index in range(count)] if count > 1 else [letter]

    return (
        system.state_names or numbered("s", system.state_dim),
        system.action_names or numbered("a", system.action_dim),
    )


def picture_for(system: ControlAffineSystem) -> type[Picture]:
    if system.picture is not None:
        return PICTURES[system.picture]
    by_dimension: dict[int, type[Picture]] = {1: Landscape, 2: PhasePlane}
    return by_dimension.get(system.state_dim, Coordinates)


def broken_at_wraps(states: Array, periods: Array) -> Array:
    """`states` with NaN after each jump around a period, so that no line crosses the picture."""
    jumped = np.abs(np.diff(states, axis=0, prepend=states[:1])) > periods / 2
    return np.where(jumped, np.nan, states)
