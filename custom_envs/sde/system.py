"""A problem as a value: a plant, a task and a way to step them. Nothing in it ever changes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde import features
from custom_envs.sde.exact_step import LinearStep, exact_step
from custom_envs.sde.plant import Plant
from custom_envs.sde.stepping import Stepping
from custom_envs.sde.task import Task
from custom_envs.sde.times import OF_THE_DYNAMICS, Time, call_at


class Parameter(NamedTuple):
    """A number that is drawn uniformly for each episode."""

    name: str
    low: float
    high: float
    keyword: str  # "uncertain" or "setpoints"

    @property
    def middle(self) -> float:
        return self.low / 2 + self.high / 2


@dataclass(frozen=True, eq=False, kw_only=True)
class ControlAffineSystem(Plant, Task, Stepping):
    """An env makes one from its definition. `dataclasses.replace` gives another, unchecked.

    Attributes:
        functions_of_time: The names of the functions that take (N,) times as `t`.
        parameters: With the setpoints last.
        parameters_taken: Those that each function takes as keywords. They default to the middle.
        definition: A copy of the env that it came from, for the methods that know that env's form.
    """

    functions_of_time: frozenset[str]
    parameters: tuple[Parameter, ...]
    parameters_taken: Mapping[str, tuple[Parameter, ...]]
    definition: Any

    @property
    def setpoint_count(self) -> int:
        return sum(own.keyword == "setpoints" for own in self.parameters)

    @cached_property
    def features(self) -> frozenset[str]:
        is_present = {
            features.EXITS: self.has_exits,
            features.ANGLES: self.wraps,
            features.CONTINUING: self.continuing,
            features.TIMED_REWARDS: not self.functions_of_time.issubset(OF_THE_DYNAMICS),
            features.TIMED_DYNAMICS: self.dynamics_depend_on_time,
            features.CONTROLLED_DIFFUSION: self.has_controlled_diffusion,
            features.MERGED: self.exploration == "merged",
        }
        return frozenset(name for name in is_present if is_present[name])

    @property
    def dynamics_depend_on_time(self) -> bool:
        return not self.functions_of_time.isdisjoint(OF_THE_DYNAMICS)

    @property
    def noise_width(self) -> int:
        """The diffusion's normals in one substep. Over a whole step, k noises can spread to d."""
        return self.state_dim if self.integrator == "exact" else self.noise_dim

    @cached_property
    def normals_per_step(self) -> int:
        """The exploration's m, and then the diffusion's of each substep."""
        return self.action_dim + self.substeps * self.noise_width

    @cached_property
    def exact_step(self) -> LinearStep:
        """The step of integrator="exact"."""
        assert self.linear_dynamics is not None
        return exact_step(self.linear_dynamics, self.dt)

    def time_of(self, step: Any) -> Time:
        """The time of a step's start, or of (N,) steps. None if no function depends on it."""
        return step * self.dt if self.functions_of_time else None

    def at(self, time: Time) -> Self:
        """The system as it is at `time`, whose functions take no `t`."""
        if time is None or not self.functions_of_time:
            return self
        bound: dict[str, Any] = {
            name: partial(call_at, getattr(self, name), time) for name in self.functions_of_time
        }
        return replace(self, **bound, functions_of_time=frozenset())

    def lengthened(self, steps: int) -> Self:
        """A continuing system whose episodes are cut off after `steps` instead."""
        return replace(self, steps=steps, T=steps * self.dt)

    def coarsened(self, most_steps: int) -> Self:
        """A system whose episodes take as long, in at most so many steps."""
        if self.steps <= most_steps:
            return self
        coarse = replace(self, steps=most_steps, dt=self.steps * self.dt / most_steps)
        if self.integrator == "exact":
            return coarse
        return replace(coarse, integrator="runge-kutta", substeps=1)  # Euler's might not be stable

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        """dr/da, (N, m). Without a closed form it is a central difference within the clip."""
        if self.reward_slope is not None:
            return self.reward_slope(state, action)
        gradient = np.empty_like(action)
        for component, unit in enumerate(np.eye(self.action_dim)):
            offset = 1e-6 * (np.minimum(1, (self.u_max - self.u_min) / 2) + np.abs(action)) * unit
            above = np.minimum(action + offset, self.u_max)
            below = np.maximum(action - offset, self.u_min)
            change = self.reward_rate(state, above) - self.reward_rate(state, below)
            gradient[:, component] = change / (above - below)[:, component]
        return gradient
