"""`uncertain` and `setpoints`: numbers that are drawn for each episode, and that functions name."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde.features import SETPOINTS, UNCERTAIN
from custom_envs.sde.rows import constant
from custom_envs.sde.simulator import Simulator, Transform
from custom_envs.sde.system import ControlAffineSystem, Parameter
from custom_envs.sde.times import MAY_TAKE_TIME, OF_THE_DYNAMICS, Time, argument_names

MAX_PARAMETERS = 256


def parameters_of(uncertain: Any, setpoints: Any) -> tuple[Parameter, ...]:
    """From the two keywords, with the setpoints last."""
    parameters: dict[str, Parameter] = {}
    for keyword, ranges in (("uncertain", uncertain), ("setpoints", setpoints)):
        if not isinstance(ranges, Mapping | None):
            raise ValueError(
                f'{keyword} must be like {{"gain": (1, 2)}}, got {checks.brief(ranges)}'
            )
        for name, given in (ranges or {}).items():
            if name in parameters or name == "t":
                raise ValueError(f"{keyword} cannot name {name!r}, as that name is taken")
            ends = checks.real_array(f"{keyword}[{name!r}]", given)
            if ends.shape != (2,) or ends[0] > ends[1]:
                raise ValueError(
                    f"{keyword}[{name!r}] must be (low, high), got {checks.brief(given)}"
                )
            parameters[name] = Parameter(name, float(ends[0]), float(ends[1]), keyword)
    checks.integer("the number of uncertain and setpoints", len(parameters), 0, MAX_PARAMETERS)
    return tuple(parameters.values())


def named_by(
    function: Any, parameters: Collection[Parameter], positional: int
) -> tuple[Parameter, ...]:
    """Those that a function names, after so many arguments of its own."""
    names = argument_names(function) if parameters else []
    return tuple(own for own in parameters if own.name in names[positional:])


@dataclass(frozen=True)
class AtTheMiddle:
    """A function whose parameters, where they are not given, are the middles of their ranges."""

    function: Callable[..., Any]
    parameters: tuple[Parameter, ...]

    def __call__(self, state: Array, *action: Array, **given: Array) -> Any:
        for own in self.parameters:
            if own.name not in given:
                given[own.name] = np.full(len(state), own.middle)
        return self.function(state, *action, **given)


class Parameters(Transform):
    """The state holds them, as further coordinates of a plant that does not move them.

    So each row keeps its own, however an integrator splits the rows.
    """

    def __init__(self, system: ControlAffineSystem) -> None:
        d = system.state_dim
        self._hidden = len(system.parameters) - system.setpoint_count
        self.feature = UNCERTAIN if self._hidden else SETPOINTS
        super().__init__(Simulator(_widened(system)))
        self.system = system
        self.takes_any_clock = True
        self.features |= {SETPOINTS} if system.setpoint_count else set()
        self.periods = np.append(system.periods, np.full(system.setpoint_count, np.inf))
        self._plain = Simulator(system)
        self._seen = np.r_[:d, d + self._hidden : self.state_size]
        self._are_in_the_dynamics = not system.parameters_taken.keys().isdisjoint(OF_THE_DYNAMICS)
        self.normals_per_step = system.normals_per_step

    @property
    def labels(self) -> tuple[str, ...]:
        return (*self._plain.labels, *(own.name for own in self.system.parameters[self._hidden :]))

    def start(self, normals: Array, plant_state: Array | None = None) -> Array:
        of_the_plant, draws = np.hsplit(normals, [self.system.state_dim])
        low, high = np.array([(own.low, own.high) for own in self.system.parameters]).T
        values = low + (high - low) * scipy.special.ndtr(draws)
        return np.hstack([self._plain.start(of_the_plant, plant_state), values])

    def step(self, state: Array, action: Array, normals: Array, time: Time) -> Array:
        if self._are_in_the_dynamics:
            return self.inner.step(state, action, normals, time)
        plant, values = np.hsplit(state, [self.system.state_dim])
        return np.concat([self._plain.step(plant, action, normals, time), values], axis=1)

    def observe(self, state: Array) -> Array:
        return state[:, self._seen]

    def with_system(self, system: ControlAffineSystem) -> Simulator:
        return Parameters(system)


def _widened(system: ControlAffineSystem) -> ControlAffineSystem:
    count = len(system.parameters)
    names = (MAY_TAKE_TIME - {"reward_action_gradient"}) | {"reward_slope"}
    functions: dict[str, Any] = {
        name: partial(_of_wide_states, system, name)
        for name in names
        if getattr(system, name) is not None
    }
    return replace(
        system,
        **functions,
        state_dim=system.state_dim + count,
        wrap=partial(_wrapped, system),
        periods=np.append(system.periods, np.full(count, np.inf)),
        x0_mean=np.append(system.x0_mean, [own.middle for own in system.parameters]),
        x0_std=np.append(system.x0_std, np.zeros(count)),
    )


def _of_wide_states(
    system: ControlAffineSystem, name: str, state: Array, *action: Array, **keywords: Array
) -> Any:
    d = system.state_dim
    for own in system.parameters_taken.get(name, ()):
        keywords[own.name] = state[:, d + system.parameters.index(own)].copy()
    result = getattr(system, name)(state[:, :d], *action, **keywords)
    if name not in OF_THE_DYNAMICS:
        return result
    is_one_for_all = result.strides[0] == 0
    rows = result[:1] if is_one_for_all else result
    if name == "diffusion" and rows.ndim == 2:
        rows = rows[..., None] * np.eye(d)
    wide = np.zeros((len(rows), state.shape[1], *rows.shape[2:]))
    wide[:, :d] = rows
    return constant(wide[0], state) if is_one_for_all else wide


def _wrapped(system: ControlAffineSystem, state: Array) -> Array:
    if system.wraps:
        state[:, : system.state_dim] = system.wrap(state[:, : system.state_dim].copy())
    return state
