"""Whole episodes of many copies of a system, with the least work between two actions.

It gives exactly what the vector env gives. But it draws all the noise at the start, and computes
rewards and info only when asked, for many steps at once: a NumPy call costs more than its sums.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.sde.coefficients import check_shapes
from custom_envs.sde.episode import LARGEST_OBSERVATION, settle
from custom_envs.sde.integrators import (
    clipped,
    exploration_noise,
    next_states,
    reward_and_info,
    unit_responses,
)
from custom_envs.sde.system import ControlAffineSystem, DivergenceError
from custom_envs.sde.times import later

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
    """`count` copies of `system` that begin together. Arrays have the step first, then the copy.

    A copy that has exited stays in its last state, with a reward and an info of 0.
    """

    def __init__(self, system: ControlAffineSystem, count: int) -> None:
        check_shapes(system)
        self._system, self._step = system, 0
        self._exit_steps: NDArray[np.intp] | None = None  # after which each copy exited, or 0
        self._states = np.zeros((system.steps + 1, count, system.state_dim))
        self._actions = np.zeros((system.steps, count, system.action_dim))
        self._bounds = [np.full(system.action_dim, end) for end in (system.u_min, system.u_max)]
        self._responses: tuple[list[bytes], list[Array]] | None = None

    def reset(self, seeds: Sequence[int]) -> Array:
        """The first states, as after the vector env's `reset(seed=seeds)`."""
        system = self._system
        d, m = system.state_dim, system.action_dim
        rows = np.empty((len(seeds), d + system.steps * system.normals_per_step))
        starts, draws = rows[:, :d], rows[:, d:].reshape(len(seeds), system.steps, -1)
        for copy, generator in enumerate(map(np.random.default_rng, seeds)):
            if system.noise_dt is None:
                generator.standard_normal(out=rows[copy])
            else:
                generator.standard_normal(out=starts[copy])
                system.draw_normals(generator, draws[copy])
        normals = draws.swapaxes(0, 1).copy()
        xi, wiener = normals[..., :m], np.zeros_like(self._actions)
        if system.exploration == "wiener":
            np.cumsum(math.sqrt(system.dt) * xi[:-1], axis=0, out=wiener[1:])
        self._noise = exploration_noise(system, xi, wiener)
        self._dw = math.sqrt(system.dt) * normals[..., m:]
        self._starts = system.first_states(starts)
        return self.rewind()

    def rewind(self) -> Array:
        """Begin the same episodes again, with the same noise."""
        self._states[0] = self._state = self._starts
        self._exit_steps = np.zeros(len(self._state), np.intp) if self._system.has_exits else None
        self._step = 0
        return self._state

    @np.errstate(all="ignore")
    def advance(self, actions: NDArray[np.floating]) -> Array:
        """Apply (count, m) actions, and return the next states."""
        system, step = self._system, self._step
        time = system.time_of(step)
        self._actions[step] = actions
        action = clipped(system, self._actions[step])
        control = action if self._noise is None else action + self._noise[step]
        if self._exit_steps is None:
            state = next_states(system, self._state, control, self._dw[step], action, time)
        else:
            state, rows = self._state.copy(), np.flatnonzero(self._exit_steps == 0)
            if len(rows):
                dw = self._dw[step, rows]
                state[rows] = next_states(
                    system, state[rows], control[rows], dw, action[rows], time
                )
                self._exit_steps[rows[system.at(later(time, system.dt)).exits(state[rows])]] = (
                    step + 1
                )
        self._states[step + 1], self._state, self._step = state, state, step + 1
        if not np.vdot(state, state) <= LARGEST_OBSERVATION**2:
            self.outcomes(0)  # raises, with the first step that failed
        return state

    @property
    def is_linear(self) -> bool:
        system = self._system
        has_room = system.steps * system.state_dim**2 <= MAX_MATRIX_ENTRIES
        is_kept = has_room or not system.dynamics_depend_on_time
        return system.is_linear and is_kept and not system.has_exits

    @np.errstate(all="ignore")
    def affine_steps(self) -> AffineSteps:
        """The episodes just reset, if `is_linear`: read off the one step, at unit vectors and 0."""
        system, d, m = self._system, self._system.state_dim, self._system.action_dim
        noise = np.zeros_like(self._actions) if self._noise is None else self._noise
        dw = self._dw.reshape(-1, self._dw.shape[-1])
        time = system.time_of(np.arange(system.steps).repeat(len(self._state)))
        offsets = next_states(system, np.zeros((len(dw), d)), noise.reshape(-1, m), dw, time=time)
        by_copy = offsets.reshape(system.steps, -1, d).swapaxes(0, 1).copy()
        F, G = self._unit_responses()
        return AffineSteps(self._state, F, G, by_copy, *self._bounds)

    def _unit_responses(self) -> list[Array]:
        """F and G. They are kept for as long as the matrices stay as they are."""
        system = self._system
        content = [matrix.tobytes() for matrix in system.linear_dynamics() or ()]
        if self._responses is None or self._responses[0] != content:
            steps = range(system.steps if system.dynamics_depend_on_time else 1)
            responses = np.array([unit_responses(system, system.time_of(k)) for k in steps])
            F, G, _ = np.split(responses, np.cumsum([system.state_dim, system.action_dim]), axis=1)
            self._responses = content, [F.copy(), G.copy()]
        return self._responses[1]

    def adopt(self, states: Array, actions: NDArray[np.floating]) -> None:
        """Take whole episodes, by copy, that were played through `affine_steps`."""
        self._states[:], self._actions[:] = states.swapaxes(0, 1), actions.swapaxes(0, 1)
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
        before, after, given, noise = (
            array.reshape(-1, array.shape[-1])[played]
            for array in (
                self._states[first:last],
                self._states[first + 1 : last + 1],
                self._actions[first:last],
                (self._actions if self._noise is None else self._noise)[first:last],
            )
        )
        actions, step, copies = clipped(system, given), step[played], copies[played]
        time = system.time_of(step - 1)
        rewards, info = reward_and_info(
            system.at(time), before, actions, None if self._noise is None else noise
        )
        _, failed, reason = settle(
            system, before, actions, after, step == system.steps, rewards, info, time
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
