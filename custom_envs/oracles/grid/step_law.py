"""The law of one step of the env from each of many states: a Gaussian around a mean."""

import math

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.oracles.linear_problem import linear_step
from custom_envs.sde import ControlAffineSystem, merged_diffusion

Rows = NDArray[np.intp]

_REACH = math.sqrt(3)  # standard deviations: differences over it match a Gaussian's fourth moment


class StepLaw:
    """It is exact for one Euler step and for linear dynamics.

    For substeps of other dynamics, the mean and the covariance are carried through the substeps,
    to second order in the noise. Then the covariance depends on the action too, as it does under a
    controlled diffusion.

    Attributes:
        unforced: (N, d), the mean at a = 0.
        push: (N, d, m), how far a unit of each action moves the state.
        is_affine: Whether an action only shifts the law, by `push`.
    """

    def __init__(self, system: ControlAffineSystem, state: Array) -> None:
        self._system, self._state, self.is_affine = system, state, True
        self._is_plain = system.takes_one_euler_step and not system.has_controlled_diffusion
        if self._is_plain:
            unforced = state + system.drift(state) * system.dt
            self.push = system.control_matrix(state) * system.dt
        elif system.linear_dynamics() is not None:
            F, G, W = linear_step(system)
            unforced, self.push = state @ F.T, np.broadcast_to(G, (len(state), *G.shape))
            self._noise = _cholesky((W + system.exp_noise**2 / system.dt * G @ G.T)[None])
        else:
            idle, self.is_affine = np.zeros((len(state), system.action_dim)), False
            unforced, self._noise, self.push = _carry_moments(system, state, idle)
        self.unforced = unforced
        # The states are the last axis, along which NumPy's loops are quick.
        self._unforced, self._push = map(np.ascontiguousarray, (unforced.T, self.push.T))
        self._jolts: Array | None = None

    def noise(self) -> Array:
        """L, with L L' the covariance at a = 0: (N, d, d), or (1, d, d) if it is a constant."""
        system, state = self._system, self._state
        if not self._is_plain:
            return self._noise
        gain, diffusion = system.control_matrix(state), system.diffusion_matrix(state)
        return merged_diffusion(gain, diffusion, system.exp_noise) * math.sqrt(system.dt)

    def landings(self, rows: Rows, actions: Array, normals: Array) -> Array:
        """(d, k, q, n): where (k, n, m) `actions` lead from (n,) `rows`, with (q, d) `normals`.

        The nonzero `normals` must be the same in every call.
        """
        k, n, m = actions.shape
        if not self.is_affine:
            state = np.tile(self._state[rows], (k, 1))
            mean, noise, _ = _carry_moments(self._system, state, actions.reshape(-1, m))
            points = mean[..., None] + noise @ normals.T
            return np.asarray(points.reshape(k, n, -1, len(normals)).transpose(2, 0, 3, 1))
        pushed = np.einsum("knm,mdn->dkn", actions, self._push.take(rows, axis=2))
        means: Array = (self._unforced.take(rows, axis=1)[:, None] + pushed)[:, :, None]
        if not normals.any():
            return means
        if self._jolts is None:
            jolts = np.broadcast_to(self.noise() @ normals.T, (*self._state.shape, len(normals)))
            self._jolts = np.ascontiguousarray(jolts.transpose(1, 2, 0))
        return means + self._jolts.take(rows, axis=2)[:, None]


def _carry_moments(
    system: ControlAffineSystem, mean: Array, action: Array
) -> tuple[Array, Array, Array]:
    """The mean, the noise and the push after the substeps, from states `mean`.

    The state is mean + sum_j columns_j z_j: the first m normals are the held exploration noise, and
    the other d the diffusion's. Angles stay unwrapped, so that they can be subtracted.
    """
    (count, d), m = mean.shape, system.action_dim
    length, spread = system.dt / system.substeps, system.exp_noise / math.sqrt(system.dt)
    probe = spread or 1e-6 * min(system.u_max, 1)  # without exploration, it only finds the push
    held = _REACH * probe * np.eye(m + d, m)[:, None]
    controls = (action + np.concat([held, -held, 0 * held[:1]])).reshape(-1, m)
    random = slice(0 if spread else m, None)
    columns = np.zeros((m + d, count, d))
    for _ in range(system.substeps):
        points = np.concat([mean + _REACH * columns, mean - _REACH * columns, mean[None]])
        flat = system.wrap(points.reshape(-1, d).copy())
        pushed = np.einsum("ndm,nm->nd", system.control_matrix(flat), controls)
        points += length * (system.drift(flat) + pushed).reshape(points.shape)
        above, below, (centre,) = np.split(points, [m + d, 2 * (m + d)])
        mean = centre + (above + below - 2 * centre)[random].sum(axis=0) / (2 * _REACH**2)
        columns = (above - below) / (2 * _REACH)
        fresh = math.sqrt(length) * system.controlled_diffusion(flat[-count:], action).transpose(
            2, 0, 1
        )
        columns[m:] = _root_of_sum(np.concat([columns[m:], fresh])).transpose(2, 0, 1)
    return mean, _root_of_sum(columns[random]), columns[:m].transpose(1, 2, 0) / probe


def _root_of_sum(columns: Array) -> Array:
    """An (N, d, d) root of the sum of the outer products of (k, N, d) `columns`."""
    by_coordinate = np.ascontiguousarray(columns.transpose(0, 2, 1))
    return _cholesky(np.einsum("kdn,ken->nde", by_coordinate, by_coordinate))


def _cholesky(covariance: Array) -> Array:
    """For (N, d, d) with d <= 2. NumPy's refuses a singular matrix."""
    root = np.zeros_like(covariance)
    first = np.sqrt(covariance[:, :1, 0])
    root[:, :, 0] = covariance[:, :, 0] / np.where(first > 0, first, np.inf)
    if covariance.shape[1] == 2:
        root[:, 1, 1] = np.sqrt(np.maximum(covariance[:, 1, 1] - root[:, 1, 0] ** 2, 0))
    return root
