"""The one interface through which a problem is simulated: start, step, reward and observe.

Everything takes a batch of N rows, and treats each row on its own. The noise is passed in, as
standard normal draws, so whoever draws them decides which episodes share their luck.
"""

import copy
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.sde.features import OF_REAL_PLANTS
from custom_envs.sde.integrators import exploration_noise, noisy_step
from custom_envs.sde.system import ControlAffineSystem
from custom_envs.sde.times import Time, later, of_rows

Mask = NDArray[np.bool_]
Part = TypeVar("Part", bound="Simulator")


def names_of(kind: str, given: Sequence[str] | None, count: int) -> tuple[str, ...]:
    return tuple(given or (f"{kind} {index}" for index in range(count)))


class Simulator:
    """Simulates a system as it is. `time` is that of a step's start, from `system.time_of`.

    Attributes:
        system: It has the clock and the actions' bounds.
        features: What sets this problem apart.
        state_size: A state's numbers. The plant's own come first.
        periods: One for each coordinate of an observation.
        normals_per_start: The draws that `start` takes for each row.
        normals_per_step: Likewise for `step`. The system's own come first.
        takes_any_clock: Whether `with_system` may be given a system with another dt.
    """

    takes_any_clock = True

    def __init__(self, system: ControlAffineSystem) -> None:
        self.system = system
        self.features = system.features
        self.state_size = system.state_dim
        self.periods = system.periods
        self.normals_per_start = system.state_dim
        self.normals_per_step = system.normals_per_step

    def start(self, normals: Array, plant_state: Array | None = None) -> Array:
        """The first states. If `plant_state` is given, the plant starts there."""
        if plant_state is None:
            return self.system.first_states(normals)
        return self.system.wrap(plant_state.copy())

    def step(self, state: Array, action: Array, normals: Array, time: Time) -> Array:
        """The states after dt, under clipped actions."""
        return noisy_step(self.system, state, action, normals, time)

    def reward(self, state: Array, action: Array, time: Time) -> Array:
        """What a step earns on its way: r(s, a) dt."""
        return self.system.at(time).reward_rate(state, action) * self.system.dt

    def exits(self, after: Array, time: Time) -> Mask:
        """Which steps end their episodes by the state that they reach."""
        return self.system.at(later(time, self.system.dt)).exits(after)

    def add_final_rewards(self, after: Array, is_last: Mask, reward: Array, time: Time) -> Mask:
        """Add what steps earn by ending their episodes to `reward`. Returns which ones terminate.

        A continuing problem is only truncated at T. An exit in the last step counts as an exit.
        """
        system = self.system
        end = later(time, system.dt)
        terminated = ends_at_T = np.zeros_like(is_last) if system.continuing else is_last
        if system.has_exits:
            exited = self.exits(after, time)
            terminated, ends_at_T = ends_at_T | exited, ends_at_T & ~exited
            if exited.any():
                reward[exited] += system.at(of_rows(end, exited)).exit_reward(after[exited])
        if np.count_nonzero(ends_at_T):
            terminal_reward = system.at(of_rows(end, ends_at_T)).terminal_reward
            reward[ends_at_T] += terminal_reward(after[ends_at_T])
        return terminated

    def info(self, state: Array, action: Array, normals: Array, time: Time) -> dict[str, Array]:
        """What a step reports besides its reward."""
        system = self.system
        info = {"reward_action_gradient": system.at(time).reward_action_gradient(state, action)}
        if system.exploration != "merged":
            info["exploration_noise"] = exploration_noise(system, normals)
        return info

    def report(self, state: Array) -> dict[str, Array]:
        """What is reported of a state that has been reached, besides its observation."""
        return {}

    def sent(self, state: Array, action: Array, normals: Array) -> Array:
        """What sets out for the plant: the action, with the exploration noise that is reported."""
        if self.system.exploration == "merged":
            return action
        return action + exploration_noise(self.system, normals)

    def observe(self, state: Array) -> Array:
        """What a policy sees."""
        return state

    @property
    def labels(self) -> tuple[str, ...]:
        """A name for each coordinate of an observation."""
        return names_of("state", self.system.state_names, self.system.state_dim)

    def part(self, kind: type[Part]) -> Part | None:
        """The outermost simulator of this kind among those that make up this one."""
        return self if isinstance(self, kind) else None

    def with_system(self, system: ControlAffineSystem) -> "Simulator":
        """The same kind of problem, made from another system."""
        return Simulator(system)

    def draw_normals(self, generator: np.random.Generator, out: Array) -> None:
        """Fill the (steps, normals_per_step) `out` with one path's noise.

        With a `noise_dt`, each is the scaled sum of the draws on that finer grid.
        """
        system = self.system
        if system.noise_dt is None:
            generator.standard_normal(out=out)
            return
        count = round(system.dt / system.noise_dt)
        m, parts = system.action_dim, system.substeps
        diffusion = np.arange(m, system.normals_per_step)
        others = np.delete(np.arange(self.normals_per_step), diffusion)
        channels = len(others) + system.noise_width
        for rows in np.array_split(out, min(len(out), 1 + len(out) * count * channels // 2**20)):
            fine = generator.standard_normal((len(rows), parts, count // parts, channels))
            sums = fine.sum(axis=2) / math.sqrt(count // parts)
            rows[:, others] = sums[..., : len(others)].sum(axis=1) / math.sqrt(parts)
            rows[:, diffusion] = sums[..., len(others) :].reshape(len(rows), -1)


class Transform(Simulator):
    """A new kind of problem, made from another. A subclass overrides the methods that differ.

    Args:
        inner: The problem that it changes.
        own_states: The numbers that it adds to the end of a state. They start at 0, and stay.
        own_normals: The draws that it adds to the end of a step's.
    """

    feature: str
    takes_any_clock = False

    def __init__(self, inner: Simulator, own_states: int = 0, own_normals: int = 0) -> None:
        super().__init__(inner.system)
        self.inner = inner
        self.features = inner.features | {self.feature}
        self.state_size = inner.state_size + own_states
        self.periods = inner.periods
        self.normals_per_start = inner.normals_per_start
        self.normals_per_step = inner.normals_per_step + own_normals

    def inner_states(self, state: Array) -> Array:
        return state[:, : self.inner.state_size]

    def own_states(self, state: Array) -> Array:
        """A view of them."""
        return state[:, self.inner.state_size :]

    def inner_normals(self, state: Array, normals: Array) -> Array:
        return normals[:, : self.inner.normals_per_step]

    def start(self, normals: Array, plant_state: Array | None = None) -> Array:
        first = self.inner.start(normals[:, : self.inner.normals_per_start], plant_state)
        return np.hstack([first, np.zeros((len(first), self.state_size - self.inner.state_size))])

    def step(self, state: Array, action: Array, normals: Array, time: Time) -> Array:
        inner_normals = self.inner_normals(state, normals)
        after = self.inner.step(self.inner_states(state), action, inner_normals, time)
        return np.concat([after, self.own_states(state)], axis=1)

    def reward(self, state: Array, action: Array, time: Time) -> Array:
        return self.inner.reward(self.inner_states(state), action, time)

    def exits(self, after: Array, time: Time) -> Mask:
        return self.inner.exits(self.inner_states(after), time)

    def add_final_rewards(self, after: Array, is_last: Mask, reward: Array, time: Time) -> Mask:
        return self.inner.add_final_rewards(self.inner_states(after), is_last, reward, time)

    def info(self, state: Array, action: Array, normals: Array, time: Time) -> dict[str, Array]:
        inner_normals = self.inner_normals(state, normals)
        return self.inner.info(self.inner_states(state), action, inner_normals, time)

    def report(self, state: Array) -> dict[str, Array]:
        report = self.inner.report(self.inner_states(state))
        if self.feature in OF_REAL_PLANTS and "state" not in report:
            report["state"] = state[:, : self.system.state_dim].copy()
        return report

    def sent(self, state: Array, action: Array, normals: Array) -> Array:
        return self.inner.sent(self.inner_states(state), action, self.inner_normals(state, normals))

    def observe(self, state: Array) -> Array:
        return self.inner.observe(self.inner_states(state))

    @property
    def labels(self) -> tuple[str, ...]:
        return self.inner.labels

    def part(self, kind: type[Part]) -> Part | None:
        return super().part(kind) or self.inner.part(kind)

    def with_system(self, system: ControlAffineSystem) -> Simulator:
        other = copy.copy(self)
        other.system = system
        other.inner = self.inner.with_system(system)
        return other
