"""Whole episodes of many copies of a system, with the least work between two actions.

It gives exactly what the vector env gives. But it draws all the noise at the start, and computes
rewards and info only when asked, for many steps at once: a NumPy call costs more than its sums.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.sde.episode import LARGEST_OBSERVATION, settle
from custom_envs.sde.errors import DivergenceError
from custom_envs.sde.features import CONTINUING, MERGED, TIMED_DYNAMICS, TIMED_REWARDS, WIENER
from custom_envs.sde.integrators import unit_responses
from custom_envs.sde.simulator import Simulator

# What these add to a state depends on the noise alone.
AFFINE_FEATURES = frozenset({CONTINUING, MERGED, TIMED_DYNAMICS, TIMED_REWARDS, WIENER})
MAX_MATRIX_ENTRIES = 2**24  # of the F of all steps


class AffineSteps(NamedTuple):
    """The episodes of a linear system, as s_{k+1} = s_k F_k + clip(a_k) G_k + offset_k, by rows."""

    start: Array  # (copies, d)
    F: Array  # (steps, d, d), or (1, d, d) if it is constant
    G: Array  # (steps, m, d), likewise
    offsets: Array  # (copies, steps, d): what the noise adds
    low: Array  # (m,): the clip
    high: Array


class Lockstep:
    """`count` copies of a problem that begin together. Arrays have the step first, then the copy.

    A copy that has exited stays in its last state, with a reward and an info of 0.
    """

    def __init__(self, simulator: Simulator, count: int) -> None:
        self._simulator = simulator
        self._system = system = simulator.system
        self._step = 0
        self._exit_steps: NDArray[np.intp] | None = None  # after which each copy exited, or 0
        self._states = np.zeros((system.steps + 1, count, simulator.state_size))
        self._actions = np.zeros((system.steps, count, system.action_dim))

    def reset(self, seeds: Sequence[int]) -> Array:
        """The first observations, as after the vector env's `reset(seed=seeds)`."""
        simulator, system = self._simulator, self._system
        first = simulator.normals_per_start
        rows = np.empty((len(seeds), first + system.steps * simulator.normals_per_step))
        starts, draws = rows[:, :first], rows[:, first:].reshape(len(seeds), system.steps, -1)
        for copy, generator in enumerate(map(np.random.default_rng, seeds)):
            if system.noise_dt is None:
                generator.standard_normal(out=rows[copy])  # the same, in one call
            else:
                generator.standard_normal(out=starts[copy])
                simulator.draw_normals(generator, draws[copy])
        self._normals = draws.swapaxes(0, 1).copy()
        self._starts = simulator.start(starts)
        return self.rewind()

    def rewind(self) -> Array:
        """Begin the same episodes again, with the same noise."""
        self._states[0] = self._state = self._starts
        self._exit_steps = np.zeros(len(self._state), np.intp) if self._system.has_exits else None
        self._step = 0
        return self._simulator.observe(self._state)

    @np.errstate(all="ignore")
    def advance(self, actions: NDArray[np.floating]) -> Array:
        """Apply (count, m) actions, and return the next observations."""
        simulator, step = self._simulator, self._step
        time = self._system.time_of(step)
        self._actions[step] = actions
        action = self._system.clipped(self._actions[step])
        if self._exit_steps is None:
            state = simulator.step(self._state, action, self._normals[step], time)
        else:
            state, rows = self._state.copy(), np.flatnonzero(self._exit_steps == 0)
            if len(rows):
                after = simulator.step(state[rows], action[rows], self._normals[step, rows], time)
                state[rows] = after
                self._exit_steps[rows[simulator.exits(after, time)]] = step + 1
        self._states[step + 1], self._state, self._step = state, state, step + 1
        if not np.vdot(state, state) <= LARGEST_OBSERVATION**2:
            self.outcomes(0)  # raises, with the first step that failed
        return simulator.observe(state)

    @cached_property
    def is_linear(self) -> bool:
        """Whether it has `affine_steps`."""
        system = self._system
        has_room = system.steps * system.state_dim**2 <= MAX_MATRIX_ENTRIES
        is_kept = has_room or not system.dynamics_depend_on_time
        is_affine = system.is_linear and system.integrator != "adaptive"
        return is_affine and is_kept and self._simulator.features <= AFFINE_FEATURES

    @np.errstate(all="ignore")
    def affine_steps(self) -> AffineSteps:
        """The episodes just reset: read off the one step, at unit vectors and at 0."""
        d = self._system.state_dim
        offsets = self._steps_from_rest()[..., :d].swapaxes(0, 1).copy()
        F, G, low, high = self._affine_parts
        return AffineSteps(self._state[:, :d].copy(), F, G, offsets, low, high)

    def _steps_from_rest(self) -> Array:
        """Where each step leads from a plant at 0, under no action. It fills a transform's part."""
        simulator, system, count = self._simulator, self._system, len(self._state)
        d, steps = system.state_dim, system.steps
        if simulator.state_size == d:  # then the steps are independent, and one call serves
            time = system.time_of(np.arange(steps).repeat(count))
            at_rest = np.zeros((steps * count, d)), np.zeros((steps * count, system.action_dim))
            normals = self._normals.reshape(steps * count, -1)
            return simulator.step(*at_rest, normals, time).reshape(steps, count, d)
        no_action = np.zeros((count, system.action_dim))
        for step, normals in enumerate(self._normals):
            state = self._states[step].copy()
            state[:, :d] = 0
            self._states[step + 1] = simulator.step(state, no_action, normals, system.time_of(step))
        return self._states[1:]

    @cached_property
    def _affine_parts(self) -> list[Array]:
        system = self._system
        steps = range(system.steps if system.dynamics_depend_on_time else 1)
        responses = np.array([unit_responses(system, system.time_of(k)) for k in steps])
        F, G, _ = np.split(responses, np.cumsum([system.state_dim, system.action_dim]), axis=1)
        bounds = [np.full(system.action_dim, end) for end in (system.u_min, system.u_max)]
        return [F.copy(), G.copy(), *bounds]

    def adopt(self, states: Array, actions: NDArray[np.floating]) -> None:
        """Take whole episodes, by copy, that were played through `affine_steps`."""
        self._states[..., : self._system.state_dim] = states.swapaxes(0, 1)
        self._actions[:] = actions.swapaxes(0, 1)
        self._state, self._step = self._states[-1], self._system.steps
        if not np.abs(states).max() <= LARGEST_OBSERVATION:
            self.outcomes(0)

    @np.errstate(all="ignore")
    def outcomes(self, first: int) -> tuple[Array, dict[str, Array]]:
        """The rewards and the info of the steps taken, from step `first` on.

        Raises `DivergenceError` for the copies that failed at the earliest step that any did.
        """
        system, last, count = self._system, self._step, len(self._state)
        step = np.arange(first + 1, last + 1).repeat(count)
        copies = np.arange(count)[None].repeat(last - first, axis=0).ravel()
        played = slice(None) if self._exit_steps is None else step <= self.lengths[copies]
        before, after, given, normals = (
            array.reshape(-1, array.shape[-1])[played]
            for array in (
                self._states[first:last],
                self._states[first + 1 : last + 1],
                self._actions[first:last],
                self._normals[first:last],
            )
        )
        actions, step, copies = system.clipped(given), step[played], copies[played]
        time = system.time_of(step - 1)
        rewards, _, info, failed, reason = settle(
            self._simulator, before, actions, normals, after, step == system.steps, time
        )
        if np.count_nonzero(finite := np.isfinite(given)) < given.size:  # the clip hides an inf
            stray = np.flatnonzero(~finite.all(axis=1))
            if not len(failed) or step[stray[0]] <= step[failed[0]]:
                failed, reason = stray, "the action is not finite"
        if len(failed):
            raise DivergenceError(reason, copies[failed[step[failed] == step[failed[0]]]])

        def by_step(values: Array) -> Array:
            if self._exit_steps is not None:
                values, known = np.zeros(((last - first) * count, *values.shape[1:])), values
                values[played] = known
            return values.reshape(last - first, count, *values.shape[1:])

        info["time"] = step.astype(np.float64) * system.dt
        return by_step(rewards), {key: by_step(values) for key, values in info.items()}

    @property
    def may_end_early(self) -> bool:
        return self._system.has_exits

    @property
    def lengths(self) -> NDArray[np.intp]:
        """The steps that each copy has taken."""
        if self._exit_steps is None:
            return np.full(len(self._state), self._step)
        return np.where(self._exit_steps > 0, self._exit_steps, self._step)

    @property
    def terminated(self) -> NDArray[np.bool_]:
        at_T = self._step == self._system.steps and not self._system.continuing
        if self._exit_steps is None:
            return np.full(len(self._state), at_T)
        return (self._exit_steps > 0) | at_T

    @property
    def truncated(self) -> NDArray[np.bool_]:
        return np.asarray((self.lengths == self._system.steps) & self._system.continuing)
