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
from custom_envs.sde.episode import LARGEST_OBSERVATION, first_states, settle
from custom_envs.sde.integrators import clipped, exploration_noise, next_states, reward_and_info
from custom_envs.sde.system import ControlAffineSystem, DivergenceError


class AffineSteps(NamedTuple):
    """The episodes of a linear system, as s_{k+1} = s_k F + clip(a_k) G + offset_k for each row."""

    start: Array  # (copies, d)
    F: Array
    G: Array
    offsets: Array  # (copies, steps, d): what the noise adds
    u_max: float


class Lockstep:
    """`count` copies of `system` that begin together. Arrays have the step first, then the copy."""

    def __init__(self, system: ControlAffineSystem, count: int) -> None:
        check_shapes(system)
        self._system, self._step = system, 0
        self._states = np.zeros((system.steps + 1, count, system.state_dim))
        self._actions = np.zeros((system.steps, count, system.action_dim))
        self._responses: tuple[list[bytes], list[Array]] = [], []

    def reset(self, seeds: Sequence[int]) -> Array:
        """The first states, as after the vector env's `reset(seed=seeds)`."""
        system, self._step = self._system, 0
        d, m = system.state_dim, system.action_dim
        draws = np.empty((len(seeds), d + system.steps * system.normals_per_step))
        for seed, row in zip(seeds, draws, strict=True):
            np.random.default_rng(seed).standard_normal(out=row)
        normals = draws[:, d:].reshape(len(seeds), system.steps, -1).swapaxes(0, 1).copy()
        xi, wiener = normals[..., :m], np.zeros_like(self._actions)
        if system.exploration == "wiener":
            np.cumsum(math.sqrt(system.dt) * xi[:-1], axis=0, out=wiener[1:])
        self._noise = exploration_noise(system, xi, wiener)
        self._dw = math.sqrt(system.dt) * normals[..., m:]
        self._states[0] = self._state = first_states(system, draws[:, :d])
        return self._state

    @np.errstate(all="ignore")
    def advance(self, actions: NDArray[np.floating]) -> Array:
        """Apply (count, m) actions, and return the next states."""
        system, step = self._system, self._step
        self._actions[step] = actions
        control = clipped(system, self._actions[step])
        if self._noise is not None:
            control += self._noise[step]
        state = next_states(system, self._state, control, self._dw[step])
        self._states[step + 1], self._state, self._step = state, state, step + 1
        if not np.vdot(state, state) <= LARGEST_OBSERVATION**2:
            self.outcomes(0)  # raises, with the first step that failed
        return state

    @property
    def is_linear(self) -> bool:
        return self._system.linear_dynamics() is not None

    @np.errstate(all="ignore")
    def affine_steps(self) -> AffineSteps:
        """The episodes just reset, if `is_linear`: read off the one step, at unit vectors and 0."""
        system, d, m = self._system, self._system.state_dim, self._system.action_dim
        noise = np.zeros_like(self._actions) if self._noise is None else self._noise
        dw = self._dw.reshape(-1, self._dw.shape[-1])
        offsets = next_states(system, np.zeros((len(dw), d)), noise.reshape(-1, m), dw)
        by_copy = offsets.reshape(system.steps, -1, d).swapaxes(0, 1).copy()
        F, G = self._unit_responses()
        return AffineSteps(self._state, F, G, by_copy, system.u_max)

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
        before, after, given, noise = (
            array.reshape(-1, array.shape[-1])
            for array in (
                self._states[first:last],
                self._states[first + 1 : last + 1],
                self._actions[first:last],
                (self._actions if self._noise is None else self._noise)[first:last],
            )
        )
        actions, step = clipped(system, given), np.arange(first + 1, last + 1).repeat(count)
        rewards, info = reward_and_info(
            system, before, actions, None if self._noise is None else noise
        )
        fault = settle(system, before, actions, after, step == system.steps, rewards, info)
        if np.count_nonzero(finite := np.isfinite(given)) < given.size:  # the clip hides an inf
            stray = np.flatnonzero(~finite.all(axis=1))
            if fault is None or step[stray[0]] <= step[fault[0][0]]:
                fault = stray, "the action is not finite"
        if fault is not None:
            rows, reason = fault
            raise DivergenceError(reason, np.unique(rows[step[rows] == step[rows[0]]] % count))
        info = {key: values.reshape(-1, count, values.shape[1]) for key, values in info.items()}
        info["time"] = step.reshape(-1, count).astype(np.float64) * system.dt
        return rewards.reshape(-1, count), info

    @property
    def lengths(self) -> NDArray[np.intp]:
        """The steps that each copy has taken."""
        return np.full(len(self._state), self._step)

    @property
    def terminated(self) -> NDArray[np.bool_]:
        return np.full(len(self._state), self._step == self._system.steps)

    @property
    def truncated(self) -> NDArray[np.bool_]:
        return np.zeros(len(self._state), bool)
