"""The law of one step of the env from each of many states: a Gaussian around a mean."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.oracles.linear_problem import linear_step
from custom_envs.sde import ControlAffineSystem, Time, later, substep

Rows = NDArray[np.intp]

_REACH = math.sqrt(3)  # standard deviations: differences over it match a Gaussian's fourth moment


def is_affine(system: ControlAffineSystem) -> bool:
    """Whether an action only shifts a step's law, in proportion. That law is then Gaussian."""
    is_plain = system.takes_one_euler_step and not system.has_controlled_diffusion
    return is_plain or system.is_linear


class StepLaw:
    """s' = unforced + push a + noise z, for the actions a near one `anchor` in each state.

    That is exact, whatever the anchor, if the system `is_affine`. For other steps the mean and the
    covariance are carried through the substeps, to second order in the noise.

    Attributes:
        unforced: (N, d).
        push: (N, d, m).
        noise: (N, d, d), or (1, d, d) if it is a constant.
    """

    def __init__(
        self, system: ControlAffineSystem, state: Array, time: Time, anchor: Array | None = None
    ) -> None:
        dt, exploration = system.dt, system.exp_noise / math.sqrt(system.dt)
        if system.is_linear:
            F, G, W = linear_step(system, time)
            self.unforced = state @ F.T
            self.push = np.broadcast_to(G, (len(state), *G.shape))
            self.noise = _cholesky((W + exploration**2 * G @ G.T)[None])
        elif is_affine(system):
            now = system.at(time)
            self.unforced = state + now.drift(state) * dt
            self.push = now.control_matrix(state) * dt
            sources = [exploration * self.push, math.sqrt(dt) * now.diffusion_matrix(state)]
            self.noise = _root_of_sum(np.concat(sources, axis=2).transpose(2, 0, 1))
        else:
            anchor = np.tile(system.u_nominal, (len(state), 1)) if anchor is None else anchor
            mean, self.noise, self.push = _carry_moments(system, state, anchor, time)
            self.unforced = mean - np.matvec(self.push, anchor)
        # The states are the last axis, along which NumPy's loops are quick.
        self._unforced, self._push = map(np.ascontiguousarray, (self.unforced.T, self.push.T))
        self._noise = np.broadcast_to(self.noise, (len(state), *self.noise.shape[1:])).T.copy()

    def adopt(self, rows: Rows, other: "StepLaw") -> None:
        """Let `landings` use `other`, which is the law of these `rows` around other anchors."""
        self._unforced[..., rows] = other._unforced
        self._push[..., rows] = other._push
        self._noise[..., rows] = other._noise

    def landings(self, rows: Rows, actions: Array, normals: Array) -> Array:
        """(d, k, q, n): where (k, n, m) `actions` lead from (n,) `rows`, with (q, d) `normals`."""
        pushed = np.einsum("knm,mdn->dkn", actions, self._push.take(rows, axis=2))
        means: Array = (self._unforced.take(rows, axis=1)[:, None] + pushed)[:, :, None]
        if not normals.any():
            return means
        jolts = normals @ self._noise.take(rows, axis=2).swapaxes(0, 1)
        return means + jolts[:, None]


def _carry_moments(
    system: ControlAffineSystem, mean: Array, action: Array, time: Time
) -> tuple[Array, Array, Array]:
    """The mean, the noise and the push after the substeps, from states `mean`.

    Each source of noise is a column: the m of the held exploration, then d for the diffusion so
    far, then the k of the present substep. A substep moves the points on either side along each.
    """
    (count, d), m, k = mean.shape, system.action_dim, system.noise_width
    system = replace(system, exploration="white")
    length = system.dt / system.substeps
    spread = np.full(m, system.exp_noise / math.sqrt(system.dt))
    width = np.min(system.u_max - system.u_min)
    # For an action without noise, the probe only finds the push.
    probe = np.where(spread > 0, spread, 1e-6 * min(width, 1 + np.abs(action).max()))

    def random(columns: Array) -> Array:
        return np.delete(columns, np.flatnonzero(spread == 0), axis=0)

    columns = np.zeros((m, count, d))
    for _ in range(system.substeps):
        sources = len(columns) + k
        sides = _REACH * np.concat([np.eye(sources), -np.eye(sources), np.zeros((1, sources))])
        points = mean + np.tensordot(sides[:, :-k], columns, 1)
        after = substep(
            system,
            system.wrap(points.reshape(-1, d)),
            (action + probe * sides[:, None, :m]).reshape(-1, m),
            np.tile(action, (len(sides), 1)),
            math.sqrt(length) * sides[:, -k:].repeat(count, axis=0),
            length,
            time,
        ).reshape(points.shape)
        time = later(time, length)
        offsets = system.wrap((after[:-1] - after[-1]).reshape(-1, d))
        above, below = offsets.reshape(2, sources, count, d)
        mean = after[-1] + random(above + below).sum(axis=0) / (2 * _REACH**2)
        columns = (above - below) / (2 * _REACH)
        columns = np.concat([columns[:m], _root_of_sum(columns[m:]).transpose(2, 0, 1)])
    return mean, _root_of_sum(random(columns)), columns[:m].transpose(1, 2, 0) / probe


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
        rest = covariance[:, 1, 1] - root[:, 1, 0] ** 2
        root[:, 1, 1] = np.sqrt(np.where(rest > 1e-12 * covariance[:, 1, 1], rest, 0))
    return root
