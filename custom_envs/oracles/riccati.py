"""The discounted finite-horizon Riccati recursion: the optimum when there is no clip."""

import numpy as np
from scipy.special import ndtr

from custom_envs.checks import Array
from custom_envs.oracles.linear_problem import LinearProblem
from custom_envs.oracles.oracle import MAX_TABLE_ENTRIES, NoOracleError

# The clip counts as inactive if an episode is expected to touch it less often than this.
NEGLIGIBLE_CLIPPING = 1e-6


class RiccatiSolution:
    """The cost-to-go s'P_k s + c_k and the feedback a = -K_k s, backwards from P = Qf:

        K_k = (R + gamma G'P G)^+ gamma G'P F
        P_k = Q + K_k'R K_k + gamma (F - G K_k)'P (F - G K_k)
        c_k = gamma (c + trace(P W))

    The pseudo-inverse admits R = 0, and this form of P_k stays semidefinite under rounding.
    """

    grid_error = 0.0

    def __init__(self, problem: LinearProblem) -> None:
        F, G, R, steps = problem.F, problem.G, problem.R, problem.steps
        d, m = G.shape
        if steps * d * (d + m) > MAX_TABLE_ENTRIES:
            raise NoOracleError(f"{steps:,} steps of {d} coupled states are too many to store")
        self._problem = problem
        self._gain = np.empty((steps, m, d))
        self._curvature = np.empty((steps + 1, d, d))
        self._offset = np.zeros(steps + 1)
        self._curvature[steps] = problem.Qf

        for step in reversed(range(steps)):
            discount = problem.discount_after(step)
            ahead = discount * self._curvature[step + 1]
            gain = _solve_semidefinite(R + G.T @ ahead @ G, G.T @ ahead @ F)
            closed_loop = F - G @ gain
            curvature = problem.Q + gain.T @ R @ gain + closed_loop.T @ ahead @ closed_loop
            self._gain[step], self._curvature[step] = gain, (curvature + curvature.T) / 2
            self._offset[step] = discount * self._offset[step + 1] + np.vdot(ahead, problem.W)

        spread = np.diag(self._curvature[0]) @ problem.x0_std**2
        self.expected_cost = float(self.cost_to_go(problem.x0_mean[None], 0)[0] + spread)
        self.exact = np.isinf(problem.u_max).item() or not self._clip_binds()

    def action(self, state: Array, step: int) -> Array:
        u_max = self._problem.u_max
        return np.asarray(np.clip(-state @ self._gain[step].T, -u_max, u_max))

    def cost_to_go(self, state: Array, step: int) -> Array:
        return np.asarray(np.vecdot(state, state @ self._curvature[step]) + self._offset[step])

    def _clip_binds(self) -> bool:
        """Whether the unclipped feedback, whose paths are Gaussian, leaves [-u_max, u_max]."""
        problem = self._problem
        mean, covariance, clipped = problem.x0_mean, np.diag(problem.x0_std**2), 0.0
        for gain in self._gain:
            centre = gain @ mean
            variance = np.vecdot(gain, gain @ covariance)
            deviation = np.maximum(np.sqrt(np.abs(variance)), 1e-12 * problem.u_max)
            clipped += ndtr((np.array([centre, -centre]) - problem.u_max) / deviation).sum()
            if clipped > NEGLIGIBLE_CLIPPING:
                return True
            closed_loop = problem.F - problem.G @ gain
            mean = closed_loop @ mean
            covariance = closed_loop @ covariance @ closed_loop.T + problem.W
        return False


def _solve_semidefinite(matrix: Array, right: Array) -> Array:
    """A solution of `matrix` x = `right`, scaled first so that the actions' units cancel."""
    scale = np.sqrt(np.maximum(np.diag(matrix), 0))[:, None]
    scale[scale == 0] = 1
    solution = np.linalg.lstsq(matrix / scale / scale.T, right / scale, rcond=1e-12)[0]
    return np.asarray(solution / scale)
