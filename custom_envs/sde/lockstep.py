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
from custom_envs.sde.integrators import clipped, exploration_noise, next_states, reward_and_info
from custom_envs.sde.system import ControlAffineSystem, DivergenceError


class AffineSteps(NamedTuple):
    """The episodes of a linear system, as s_{k+1} = s_k F + clip(a_k) G + offset_k for each row."""

    start: Array  # (copies, d)
    F: Array
    G: Array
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
        self._responses: tuple[list[bytes], list[Array]] = [], []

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
        self._actions[step] = actions
        action = clipped(system, self._actions[step])
        control = action if self._noise is None else action + self._noise[step]
        if self._exit_steps is None:
            state = next_states(system, self._state, control, self._dw[step], action)
        else:
            state, rows = self._state.copy(), np.flatnonzero(self._exit_steps == 0)
            if len(rows):
                dw = self._dw[step, rows]
                state[rows] = next_states(system, state[rows], control[rows], dw, action[rows])
                self._exit_steps[rows[system.exits(state[rows])]] = step + 1
        self._states[step + 1], self._state, self._step = state, state, step + 1
        if not np.vdot(state, state) <= LARGEST_OBSERVATION**2:
            self.outcomes(0)  # raises, with the first step that failed
        return state

    @property
    def is_linear(self) -> bool:
        return self._system.linear_dynamics() is not None and not self._system.has_exits

    @np.errstate(all="ignore")
    def affine_steps(self) -> AffineSteps:
        """The episodes just reset, if `is_linear`: read off the one step, at unit vectors and 0."""
        system, d, m = self._system, self._system.state_dim, self._system.action_dim
        noise = np.zeros_like(self._actions) if self._noise is None else self._noise
        dw = self._dw.reshape(-1, self._dw.shape[-1])
        offsets = next_states(system, np.zeros((len(dw), d)), noise.reshape(-1, m), dw)
        by_copy = offsets.reshape(system.steps, -1, d).swapaxes(0, 1).copy()
        F, G = self._unit_responses()
        return AffineSteps(self._state, F, G, by_copy, *self._bounds)

    def _unit_responses(self) -> list[Array]:
        """F and G. They are kept for as long as the matrices stay as they are."""
        system, d = self._system, self._system.state_dim
        content = [matrix.tobytes() for matrix in system.linear_dynamics() or ()]
        if self._responses[0] != content:
            state, control = np.hsplit(np.eye(d + system.action_dim), [d])
            calm = np.zeros((len(state), self._dw.shape[-1]))
            self._responses = content, np.vsplit(next_states(system, state, control, calm), [d])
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
        rewards, info = reward_and_info(
            system, before, actions, None if self._noise is None else noise
        )
        _, failed, reason = settle(
            system, before, actions, after, step == system.steps, rewards, info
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
