"""Where the solver tries its policies: episodes of a simulator, and the work that they take."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.sde import LARGEST_OBSERVATION, CoefficientError, Simulator
from custom_envs.sde.scales import peak_of_reward
from custom_envs.sde.simulation import action_sizes
from custom_envs.solver.policy import Basis, Controller

Indices = NDArray[np.intp]
Act = Callable[[Array, int], Array]
"""From the (variants, N, D) states and the step's number to the actions."""

# A unit of work is about a second on an ordinary core: a call, and each number in its arguments.
WORK_PER_CALL, WORK_PER_NUMBER = 1e-4, 3e-8
SIZING_PATHS, SIZING_STEPS = 16, 50
TAKE_OFF = 10  # times as far in twice the time, which no chain of three integrators is
MOST_NUMBERS = 2**16  # in a call that could be split, which then fits in a cache
OVERFLOW = -1e100  # the return of a path that overflows


class Budget:
    """Work is counted and never timed, so that a result is the same on any machine."""

    def __init__(self, total: float, on_spending: Callable[[float], None] | None = None) -> None:
        self.total = total
        self.spent = 0.0
        self.on_spending = on_spending

    @property
    def left(self) -> float:
        return self.total - self.spent

    def spend(self, work: float) -> None:
        self.spent += work
        if self.on_spending is not None:
            self.on_spending(work)


class Traces(NamedTuple):
    """Episodes, with the axes (steps, variants, N), or (steps, N) once some have been chosen.

    A path that has ended keeps its last state before the end.
    """

    states: Array  # with one more step
    actions: Array  # before the clip
    normals: Array
    is_live: NDArray[np.bool_]  # with one more step: whether a path is in that state
    returns: Array  # without the steps

    def chosen(self, *index: Any) -> "Traces":
        parts: list[Any] = [part[:, *index] for part in self[:-1]]
        return Traces._make([*parts, self.returns[index]])


class Testbed:
    """A problem over a fixed number of steps. z is a state followed by an action.

    Attributes:
        sizes: A usual size of each coordinate of z.
        basis: The linear features, in those sizes.
    """

    def __init__(
        self, simulator: Simulator, beta: float, duration: float, budget: Budget, rng: Generator
    ) -> None:
        self.beta = beta
        self.budget = budget
        self.rng = rng
        self._uncounted = simulator
        system = simulator.system
        # An adaptive step calls the drift the more often, the wilder a path is.
        counted = replace(system, drift=partial(self._counted, system.drift))
        self._original = simulator.with_system(counted)
        self._set_clock(self._original, duration)
        self.state_size = simulator.state_size
        self.action_dim = system.action_dim
        self.size = self.state_size + self.action_dim
        self.low = np.full(self.action_dim, system.u_min)
        self.high = np.full(self.action_dim, system.u_max)
        self.start = simulator.start(np.zeros((1, simulator.normals_per_start)))[0]
        self._periods = self._padded(system.periods, math.inf)
        self.sizes = self._measure_sizes()
        moves = np.eye(self.state_size + 1, self.state_size) * self.sizes[: self.state_size]
        *moved, origin = simulator.observe(self.start + moves)
        spans = np.abs(moved - origin).max(axis=0)
        horizon = math.inf if system.continuing else self.duration
        self.basis = Basis.linear(origin, np.where(spans > 0, spans, 1), simulator.periods, horizon)

    def on_clock(self, most_steps: int, duration: float | None = None) -> Self:
        """The same problem in about so many steps, if it has more."""
        duration = duration or self.duration
        system = self._original.system
        if self._original.takes_any_clock:
            system = system.coarsened(math.ceil(system.steps * most_steps * system.dt / duration))
        other = copy.copy(self)
        other._set_clock(self._original.with_system(system), duration)
        return other

    def transformed(self, transform: Callable[[Simulator], Simulator], share: float) -> "Testbed":
        """Another problem that is made from this one, with a share of its budget."""
        budget = Budget(share * self.budget.total, self.budget.spend)
        whole = Testbed(transform(self._uncounted), self.beta, self.duration, budget, self.rng)
        return whole.on_clock(self.steps)

    def with_state_sizes(self, sizes: Array) -> Self:
        other = copy.copy(self)
        other.sizes = np.concat([sizes, self.sizes[self.state_size :]])
        return other

    @property
    def zero_policy(self) -> Controller:
        return Controller.holding(self.basis, self.simulator.system.u_nominal)

    def work_of(self, rows: int) -> float:
        """That of one step, for so many rows."""
        return WORK_PER_CALL + WORK_PER_NUMBER * rows * (self.size + 4)

    def paths_within(self, work: float, least: int, most: int) -> int:
        """An even number of episodes that takes about this much work."""
        count = work / (self.steps * (self.work_of(1) - WORK_PER_CALL))
        return 2 * round(min(max(count, least), most) / 2)

    def clipped(self, actions: Array) -> Array:
        return self.simulator.system.clipped(actions)

    def difference(self, first: Array, second: Array) -> Array:
        """Of two arrays of states. For an angle it is the shorter way round."""
        difference = first - second
        if self.simulator.system.wraps:
            turns = np.where(self._periods < math.inf, self._periods, 0)
            difference -= turns * np.round(difference / self._periods)
        return difference

    def observe(self, states: Array) -> Array:
        seen = self.simulator.observe(states.reshape(-1, self.state_size))
        return seen.reshape(*states.shape[:-1], -1)

    def step(self, z: Array, normals: Array, steps: Any) -> Array:
        """The next states from (N, size) points. `steps` is their step's number, or one each."""
        self.budget.spend(self.work_of(len(z)) / 2)
        time = self.simulator.system.time_of(steps)
        return self.simulator.step(z[:, : self.state_size], z[:, self.state_size :], normals, time)

    def reward(self, z: Array, steps: Any) -> Array:
        self.budget.spend(self.work_of(len(z)) / 2)
        time = self.simulator.system.time_of(steps)
        return self.simulator.reward(z[:, : self.state_size], z[:, self.state_size :], time)

    def ending(self, after: Array, step: int) -> tuple[Array, NDArray[np.bool_]]:
        """What a step earns by ending in the states `after`, and which ones end the episode."""
        rewards = np.zeros(len(after))
        is_last = np.full(len(after), step == self.steps - 1)
        time = self.simulator.system.time_of(step)
        return rewards, self.simulator.add_final_rewards(after, is_last, rewards, time)

    def last_rewards(self, states: Array) -> Array:
        """For ending in these states, without the discount."""
        return self.ending(states, self.steps - 1)[0]

    def wrapped(self, points: Array) -> Array:
        """(N, ...) points that begin with a state, with its angles wrapped in place."""
        system = self.simulator.system
        if system.wraps:
            points[:, : system.state_dim] = system.wrap(points[:, : system.state_dim].copy())
        return points

    def play(
        self,
        act: Act,
        count: int,
        variants: int = 1,
        loudness: float = 1,
        record: bool = True,
        watch: Callable[[Array], None] | None = None,
    ) -> Traces:
        """Fresh episodes in pairs of opposite noise, which all the variants share.

        `loudness` multiplies the noise. Without `record`, only the returns are kept. `watch` gets
        the states that each step reaches.
        """
        simulator = self.simulator
        shape = variants, count
        state = simulator.start(self._normals(shape, simulator.normals_per_start, loudness))
        kept = self.steps if record else 0
        states = np.empty((kept + 1, *state.shape))
        actions = np.zeros((kept, len(state), self.action_dim))
        normals = np.zeros((kept, len(state), simulator.normals_per_step))
        is_live = np.zeros((kept + 1, len(state)), bool)
        states[0] = state
        is_live[0] = True
        returns = np.zeros(len(state))
        live = np.arange(len(state))
        unpaid: list[tuple[Array, Any, Any]] = []  # a call for many steps is far quicker
        for step in range(self.steps):
            action = act(state.reshape(*shape, -1), step).reshape(len(state), -1)
            noise = self._normals(shape, simulator.normals_per_step, loudness)
            rows = live if len(live) < len(state) else slice(None)
            z = np.concat([state, self.clipped(action)], axis=1)[rows]
            after = self.step(z, noise[rows], step)
            unpaid.append((z, live, np.full(len(live), step)))
            if not np.abs(after).max() < LARGEST_OBSERVATION:
                is_sound = (np.abs(after) < LARGEST_OBSERVATION).all(axis=1)
                returns[live[~is_sound]] = OVERFLOW
                live, after = live[is_sound], after[is_sound]
            if simulator.system.has_exits or step == self.steps - 1:
                returns[live] += self.discounts[step] * self.ending(after, step)[0]
                has_left = simulator.exits(after, simulator.system.time_of(step))
                live, after = live[~has_left], after[~has_left]
            state[live] = after
            if watch is not None:
                watch(state)
            if record:
                states[step + 1], actions[step], normals[step] = state, action, noise
                is_live[step + 1, live] = True
            if len(unpaid) * z.size > MOST_NUMBERS or step == self.steps - 1 or not len(live):
                points, paths, steps = map(np.concat, zip(*unpaid, strict=True))
                np.add.at(returns, paths, self.discounts[steps] * self.reward(points, steps))
                unpaid.clear()
            if not len(live):
                states[step + 1 :] = state
                break
        returns = np.nan_to_num(returns, nan=OVERFLOW).clip(OVERFLOW, -OVERFLOW)
        records = states, actions, normals, is_live
        parts = (x.reshape(len(x), *shape, *x.shape[2:]) for x in records)
        return Traces._make([*parts, returns.reshape(shape)])

    def compare(self, controllers: Sequence[Controller], count: int, **options: Any) -> Traces:
        """`play`, with a variant for each controller."""

        def act(states: Array, step: int) -> Array:
            pairs = zip(controllers, self.observe(states), strict=True)
            return np.array([own(seen, step * self.dt) for own, seen in pairs])

        return self.play(act, count, len(controllers), **options)

    def _counted(self, drift: Callable[..., Array], state: Array, **time: Array) -> Array:
        self.budget.spend(WORK_PER_CALL / 2 + WORK_PER_NUMBER * state.size / 2)
        return drift(state, **time)

    def _normals(self, shape: tuple[int, int], channels: int, loudness: float) -> Array:
        variants, count = shape
        if not loudness:
            return np.zeros((variants * count, channels))
        half = loudness * self.rng.standard_normal((count // 2, channels))
        return np.concat([half, -half] * variants)

    def _set_clock(self, simulator: Simulator, duration: float) -> None:
        self.simulator = simulator
        self.dt = simulator.system.dt
        self.steps = round(duration / self.dt)
        self.duration = self.steps * self.dt
        self.times: Array = np.arange(self.steps, dtype=np.float64) * self.dt
        self.discounts = np.exp(-self.beta * self.times)

    def _padded(self, of_the_plant: Array, filler: float) -> Array:
        """For a state to which a transform has added coordinates."""
        return np.concat([of_the_plant, np.full(self.state_size - len(of_the_plant), filler)])

    def _measure_sizes(self) -> Array:
        """A state's is its distance from the reward's peak, or how far it soon moves if pushed.

        An action's is the push that would move some coordinate by that much over an episode.
        """
        system = self.simulator.system
        distances = np.abs(system.x0_mean - peak_of_reward(system)) * np.isinf(system.periods)
        travel, share = self._travel(np.zeros(self.action_dim))
        sizes = np.maximum(self._padded(distances, 0), travel)
        pushes = action_sizes(system, sizes[: system.state_dim]) / share
        sizes = np.minimum(np.maximum(sizes, self._travel(pushes)[0]), self._periods / 4)
        return np.concat([np.where(sizes > 0, sizes, 1), pushes])

    def _travel(self, pushes: Array) -> tuple[Array, float]:
        """In the first quarter, or in the share of it before an unstable plant takes off."""
        early = self.on_clock(SIZING_STEPS, self.duration / 4 + self.dt)
        actions = pushes * self.rng.standard_normal((1, SIZING_PATHS, self.action_dim))
        actions += self.simulator.system.u_nominal
        try:
            states = early.play(lambda *_: actions, SIZING_PATHS).states[1:, 0]
        except CoefficientError:  # a function need not exist where they lead
            return np.zeros(self.state_size), 1.0
        offsets = np.abs(self.difference(states, self.start))
        travel = np.median(np.maximum.accumulate(offsets), axis=1)
        halfway = travel[np.arange(1, early.steps + 1) // 2]
        (tame,) = np.nonzero((travel <= TAKE_OFF * halfway).all(axis=1))
        return travel[tame[-1]], (tame[-1] + 1) / early.steps
