"""A system in units of its own, so that no search depends on those it was written in."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde.rows import constant, matvec
from custom_envs.sde.simulation import action_sizes, at_the_end, holding, resting_rate, simulate
from custom_envs.sde.simulator import Simulator
from custom_envs.sde.system import ControlAffineSystem

IDLE_PATHS = 8
MOST_STEPS = 400
REACHES = np.geomspace(1e-9, 1e9, 91)  # from the start, at which the reward's peak is looked for
ZOOMS, ZOOM_POINTS = 3, 33
NEGLIGIBLE = 1e-3  # of a state's size: an origin as near as this to 0 is 0


@dataclass(frozen=True, eq=False)
class Scales:
    """s = origin + size x and a = nominal + push u, where x and u are near 1 in size.

    The origin is where the reward peaks. A size is a power of 2, so scaling by it rounds nothing.
    """

    origin: Array
    size: Array
    nominal: Array
    push: Array

    @classmethod
    def as_written(cls, system: ControlAffineSystem) -> Self:
        d, m = system.state_dim, system.action_dim
        return cls(np.zeros(d), np.ones(d), np.zeros(m), np.ones(m))

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, system: ControlAffineSystem) -> Self:
        start = system.x0_mean
        origin = np.where(np.isinf(system.periods), peak_of_reward(system), 0)
        size = np.maximum.reduce([np.abs(start - origin), system.x0_std, _idle_travel(system)])
        origin[np.abs(origin) <= NEGLIGIBLE * size] = 0
        push = action_sizes(system, size)
        return cls(origin, _power_of_two(size), system.u_nominal, _power_of_two(push))

    def states(self, x: Array) -> Array:
        return self.origin + self.size * x

    def own_states(self, s: Array) -> Array:
        return (s - self.origin) / self.size

    def actions(self, u: Array) -> Array:
        return self.nominal + self.push * u

    def own_actions(self, a: Any) -> Array:
        return np.asarray((a - self.nominal) / self.push)

    def rescaled(self, system: ControlAffineSystem) -> ControlAffineSystem:
        """The same problem in x and u, for simulation alone."""
        functions = _Rescaled(system, self)
        unscaled = ["reward_rate", "terminal_reward"]
        if system.has_exits:
            unscaled += ["exits", "exit_reward"]
        noise = "controlled_diffusion" if system.has_controlled_diffusion else "diffusion"
        changed: dict[str, Any] = {name: partial(functions.unscaled, name) for name in unscaled}
        changed |= {name: partial(functions.scaled, name) for name in ("control_matrix", noise)}
        timed = system.functions_of_time
        if self.nominal.any() and "control_matrix" in timed:
            timed |= {"drift"}
        return replace(
            system,
            **changed,
            is_linear=False,
            reward_slope=None,
            drift=functions.drift,
            wrap=functions.wrap,
            first_states=functions.first_states,
            functions_of_time=timed - {"reward_slope"},
            x0_mean=self.own_states(system.x0_mean),
            x0_std=system.x0_std / self.size,
            periods=system.periods / self.size,
            u_min=self.own_actions(system.u_min),
            u_max=self.own_actions(system.u_max),
            u_nominal=self.own_actions(system.u_nominal),
            exp_noise=system.exp_noise / self.push,
        )


def in_own_units(system: ControlAffineSystem) -> tuple[ControlAffineSystem, Scales]:
    """Constant linear dynamics stay as they are, as their exact step needs the matrices."""
    if system.linear_dynamics is not None:
        return system, Scales.as_written(system)
    units = Scales.of(system)
    return units.rescaled(system), units


class _Rescaled:
    """The functions of a system, in x and u."""

    def __init__(self, system: ControlAffineSystem, units: Scales) -> None:
        self._system = system
        self._units = units
        self._has_nominal = bool(units.nominal.any())

    def unscaled(self, name: str, x: Array, *u: Array, **time: Array) -> Any:
        function: Callable[..., Array] = getattr(self._system, name)
        return function(self._units.states(x), *map(self._units.actions, u), **time)

    def scaled(self, name: str, x: Array, *u: Array, **time: Array) -> Array:
        """For a function that gives (N, d) or (N, d, k) changes of the state."""
        result: Array = self.unscaled(name, x, *u, **time)
        size = self._units.size if result.ndim == 2 else self._units.size[:, None]
        factor = (self._units.push if name == "control_matrix" else 1) / size
        is_constant = len(result) > 1 and result.strides[0] == 0
        return constant(result[0] * factor, x) if is_constant else result * factor

    def drift(self, x: Array, t: Array | None = None) -> Array:
        """It includes the push of the nominal action."""
        now = self._system.at(t)
        state = self._units.states(x)
        velocity = now.drift(state)
        if self._has_nominal:
            nominal = constant(self._units.nominal, state)
            velocity = velocity + matvec(now.control_matrix(state), nominal)
        return velocity / self._units.size

    def wrap(self, x: Array) -> Array:
        if self._system.wraps:
            state = self._units.states(x)
            x += (self._system.wrap(state.copy()) - state) / self._units.size
        return x

    def first_states(self, normals: Array) -> Array:
        return self._units.own_states(self._system.first_states(normals))


def _idle_travel(system: ControlAffineSystem) -> Array:
    """How far each coordinate moves in the first quarter of an episode without control."""
    calm = replace(system.coarsened(MOST_STEPS), integrator="runge-kutta", substeps=1)
    early = replace(calm, steps=calm.steps // 4 + 1, continuing=True, exploration="white")
    with contextlib.suppress(ValueError):  # a user's function need not exist where that leads
        states = simulate(Simulator(early), 0, holding(system.u_nominal), IDLE_PATHS).states
        moves = system.wrap((states - states[0]).reshape(-1, system.state_dim))
        return np.median(np.nanmax(np.abs(moves).reshape(states.shape), axis=0), axis=0)
    return np.zeros(system.state_dim)


def peak_of_reward(system: ControlAffineSystem) -> Array:
    """Along each coordinate in turn, from the start. One without a peak keeps its start."""
    peak = system.x0_mean.copy()

    def rewards(axis: int, places: Array) -> Array:
        states = np.tile(peak, (len(places), 1))
        states[:, axis] = places
        total = system.T * resting_rate(system, states)
        total = total + at_the_end(system).terminal_reward(states)
        return np.where(np.isfinite(total), total, -np.inf)

    for axis in np.flatnonzero(np.isinf(system.periods)).tolist():
        with contextlib.suppress(ValueError):  # a user's function need not exist so far out
            peak[axis] = _nearest_peak(partial(rewards, axis), peak[axis])
    return peak


def _nearest_peak(rewards: Callable[[Array], Array], start: float) -> float:
    places = start + np.concat([-REACHES[::-1], [0], REACHES])
    for _ in range(1 + ZOOMS):
        values = rewards(places)
        tops = np.flatnonzero(values == values.max())
        best = tops[np.abs(places[tops] - start).argmin()]
        around = places[max(best - 1, 0) : best + 2]
        if abs(places[best] - start) > REACHES[-1] / 1e3:  # the reward rises for ever
            return start
        found = float(places[best])
        places = np.union1d(np.linspace(around[0], around[-1], ZOOM_POINTS), [found])
    return found


def _power_of_two(sizes: Array) -> Array:
    is_known = (sizes > 0) & np.isfinite(sizes)
    return np.asarray(np.exp2(np.round(np.log2(np.where(is_known, sizes, 1)))))
