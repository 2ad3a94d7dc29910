"""The discounted finite-horizon Riccati recursion: the optimum when there is no clip."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from custom_envs.checks import Array
from custom_envs.oracles.linear_problem import LinearProblem
from custom_envs.oracles.oracle import MAX_TABLE_ENTRIES, NoOracleError

# The clip counts as inactive if an episode is expected to touch it less often than this.
NEGLIGIBLE_CLIPPING = 1e-6
ROUNDING = 1e-13  # a direction with less than this share of an effect has none
OBSERVATION_ERROR = 2.5e-8  # float32's relative rounding error, in RMS
LARGEST_LOSS = 1e-4  # to that rounding, as a share of the cost


class UnboundedError(NoOracleError):
    """Without a clip, larger actions earn ever more."""


class Squares(NamedTuple):
    """The quadratic form sum_i signs_i (rows_i x)^2."""

    rows: Array
    signs: Array

    @property
    def matrix(self) -> Array:
        return np.asarray(self.rows.T * self.signs @ self.rows)


class RiccatiSolution:
    """The cost-to-go s'P_k s + c_k and the feedback a = -K_k s, backwards from P = Qf:

        K_k = (R + gamma G'P G)^+ gamma G'P F
        P_k = Q + K_k'R K_k + gamma (F - G K_k)'P (F - G K_k)
        c_k = gamma (c + trace(P W))

    Each form is kept as a sum of squares. To form G'P G would square its condition number, and so
    lose an action that has a ten-millionth of another's effect, which R = 0 makes free to use.

    Attributes:
        exact: Whether the clip is inactive.
        doubt: Why no agent could play this feedback, if none could.
    """

    grid_error = 0.0

    def __init__(self, problem: LinearProblem) -> None:
        F, G, steps = problem.F, problem.G, problem.steps
        d, m = G.shape
        if steps * d * (d + m) > MAX_TABLE_ENTRIES:
            raise NoOracleError(f"{steps:,} steps of {d} coupled states are too many to store")
        self._problem = problem
        self._gain = np.empty((steps, m, d))
        self._curvature = np.empty((steps + 1, d, d))
        self._offset = np.zeros(steps + 1)
        self._curvature[steps] = problem.Qf
        self._sensitivity = np.empty((steps, d))  # the cost of a unit error in each observed state

        Q, R, P = map(_as_squares, (problem.Q, problem.R, problem.Qf))
        for step in reversed(range(steps)):
            discount = problem.discount_after(step)
            ahead, signs = np.sqrt(discount) * P.rows, np.concat([R.signs, P.signs])
            effect = np.concat([R.rows, ahead @ G])
            unforced = np.concat([np.zeros((len(R.rows), d)), ahead @ F])
            uncancelled = np.concat([R.rows, np.abs(ahead) @ np.abs(G)])
            gain = _minimiser(Squares(effect, signs), unforced, np.linalg.norm(uncancelled, axis=0))
            removed = effect @ gain
            noise_cost = P.signs @ np.vecdot(ahead, ahead @ problem.W)
            P = _compressed(np.concat([Q.rows, unforced - removed]), np.concat([Q.signs, signs]))
            self._gain[step], self._curvature[step] = gain, P.matrix
            self._offset[step] = discount * self._offset[step + 1] + noise_cost
            self._sensitivity[step] = signs @ removed**2

        start = P.signs @ ((P.rows @ problem.x0_mean) ** 2 + P.rows**2 @ problem.x0_std**2)
        self.expected_cost = float(start + self._offset[0])
        self.exact, self.doubt = self._follow_the_paths()

    def action(self, state: Array, step: int) -> Array:
        u_max = self._problem.u_max
        return np.asarray(np.clip(-state @ self._gain[step].T, -u_max, u_max))

    def cost_to_go(self, state: Array, step: int) -> Array:
        return np.asarray(np.vecdot(state, state @ self._curvature[step]) + self._offset[step])

    @np.errstate(all="ignore")
    def _follow_the_paths(self) -> tuple[bool, str | None]:
        """`exact` and `doubt`, from the unclipped feedback's paths, which are Gaussian."""
        problem = self._problem
        mean, covariance = problem.x0_mean, np.diag(problem.x0_std**2)
        clipped = lost = largest = 0.0
        for step, gain in enumerate(self._gain):
            if np.isfinite(problem.u_max):
                centre = gain @ mean
                variance = np.vecdot(gain, gain @ covariance)
                deviation = np.maximum(np.sqrt(np.abs(variance)), 1e-12 * problem.u_max)
                clipped += ndtr((np.array([centre, -centre]) - problem.u_max) / deviation).sum()
                if not clipped <= NEGLIGIBLE_CLIPPING:
                    return False, None
            squares = mean**2 + np.abs(covariance.diagonal())
            lost += problem.gamma**step * OBSERVATION_ERROR**2 * self._sensitivity[step] @ squares
            largest = max(largest, squares.max())
            closed_loop = problem.F - problem.G @ gain
            mean = closed_loop @ mean
            covariance = closed_loop @ covariance @ closed_loop.T + problem.W

        start = np.diag(problem.Q + problem.Qf) @ (problem.x0_mean**2 + problem.x0_std**2)
        if lost <= LARGEST_LOSS * abs(self.expected_cost) + 1e-10 * start:
            return True, None
        return True, (
            f"the optimum needs states that grow to {largest**0.5:.2g} and cancel in the cost, "
            "which is beyond the precision of float32 observations; a control cost (R) or a clip "
            "(u_max) gives a problem that an agent can solve"
        )


def _as_squares(matrix: Array) -> Squares:
    """A symmetric matrix, scaled first so that the units of its coordinates cancel."""
    scale = np.sqrt(np.abs(np.diag(matrix)))
    scale[scale == 0] = scale.max(initial=0) or 1
    values, axes = np.linalg.eigh(matrix / scale / scale[:, None])
    share = values / (np.abs(values).max(initial=0) or 1)
    kept = (share > ROUNDING) | (share < -1e-6)  # float32 entries leave that much below zero
    rows = (axes * np.sqrt(np.abs(values))).T * np.where(matrix.any(axis=0), scale, 0)
    return Squares(rows[kept], np.sign(values[kept]))


def _compressed(rows: Array, signs: Array) -> Squares:
    """The same form, with at most as many rows of each sign as it has columns."""
    plus, minus = (
        np.asarray(np.linalg.qr(part, mode="r")) if len(part) > part.shape[1] else part
        for part in (rows[signs > 0], rows[signs < 0])
    )
    return Squares(np.concat([plus, minus]), np.repeat([1.0, -1.0], [len(plus), len(minus)]))


def _minimiser(effect: Squares, unforced: Array, units: Array) -> Array:
    """The K that minimises sum_i signs_i ((unforced - effect K) s)_i^2 for every s.

    `units` has the size of each action's effect, so that the actions' own units cancel.
    """
    units = np.where(units > 0, units, 1)
    left, strengths, right = np.linalg.svd(effect.rows / units, full_matrices=False)
    kept = strengths > ROUNDING
    left, strengths, right = left[:, kept], strengths[kept], right[kept]
    removed = left.T * effect.signs @ unforced
    if (effect.signs < 0).any():
        curvature = Squares(left, effect.signs).matrix
        if np.linalg.eigvalsh(curvature).min(initial=1) <= ROUNDING:
            raise UnboundedError(
                "the return is unbounded: the cost matrices are not semidefinite, and the "
                "actions can steer the state to where the cost is negative"
            )
        removed = np.linalg.solve(curvature, removed)
    return np.asarray(right.T / strengths @ removed / units[:, None])
