"""Both sides of the optimal cost of a linear problem whose clip binds.

With Riccati's gains K and action costs M, any policy at all costs

    Riccati's cost + E sum_k gamma^k v_k' M_k v_k,          v_k = a_k + K_k s_k

On one path of the noise, the least such sum that keeps every action within the clip is a convex
problem. It may see the future, so its mean is a lower bound. It is a tight one, as Riccati's part
has already paid for the noise. Solving it at each step without noise is a policy, model-predictive
control, whose cost is the upper bound.
"""

import math

import numpy as np
import scipy
from scipy.linalg import block_diag

from custom_envs.checks import Array
from custom_envs.oracles.riccati import RiccatiSolution

# Actions in one problem. A longer episode is cut short, which only loosens the bounds.
MAX_BOUND_ACTIONS, MAX_PLAN_ACTIONS = 400, 128
MAX_ACTIONS = 64
MOST_PATHS, PLAYED_PATHS = 1024, 48


class Bracket:
    """`expected_cost` is the lower bound, and the policy costs `shortfall` more.

    Both come from sampled paths, and `grid_error` is twice their standard error.
    """

    exact, doubt = False, None

    def __init__(self, riccati: RiccatiSolution) -> None:
        self._riccati = riccati
        self._plan: tuple[int, _Window | None] = -1, None  # the last one, by its first row
        problem, m = riccati.problem, riccati.gains.shape[1]
        window = _Window(riccati, 0, min(problem.steps, MAX_BOUND_ACTIONS // m))
        count = 2 * int(np.clip(2**28 // len(window.low) ** 3, PLAYED_PATHS, MOST_PATHS) // 2)
        feedback, _ = self._play(count, window.steps, clipped=False)
        least = np.array([window.solve(actions)[0] for actions in feedback])
        extra = self._play(PLAYED_PATHS, problem.steps, clipped=True)[1] - least[:PLAYED_PATHS]
        self.expected_cost = riccati.expected_cost + float(least.mean())
        self.shortfall = max(float(extra.mean()), 0.0)
        pairs = (x.reshape(-1, 2).mean(axis=1) for x in (least, extra))
        self.grid_error = 2 * math.sqrt(sum(x.var(ddof=1) / len(x) for x in pairs))

    def action(self, state: Array, step: int) -> Array:
        return self._planned(self._riccati.lifted(state), step)[1]

    def cost_to_go(self, state: Array, step: int) -> Array:
        """A lower bound too: Riccati's, plus the sum on the path without noise."""
        unclipped = self._riccati.cost_to_go(state, step)
        if self._riccati.row(step) == len(self._riccati.gains):
            return unclipped
        return unclipped + self._planned(self._riccati.lifted(state), step)[0]

    def _planned(self, state: Array, step: int) -> tuple[Array, Array]:
        """The least sum without noise from each state, and the action that begins it."""
        problem, row = self._riccati.problem, self._riccati.row(step)
        if self._plan[0] != row:
            steps = min(problem.steps - row, MAX_PLAN_ACTIONS // len(problem.low))
            self._plan = row, _Window(self._riccati, row, steps)
        window = self._plan[1]
        assert window is not None
        actions, sums = state @ window.feedback.T, np.zeros(len(state))
        for path in np.flatnonzero(((actions < window.low) | (actions > window.high)).any(axis=1)):
            sums[path], actions[path] = window.solve(actions[path])
        return sums, np.clip(actions[:, : len(problem.low)], problem.low, problem.high)

    def _play(self, count: int, steps: int, clipped: bool) -> tuple[Array, Array]:
        """The actions and the sums of `count` paths, in pairs of opposite noise."""
        riccati, problem = self._riccati, self._riccati.problem
        variances, axes = np.linalg.eigh([stage.W for stage in problem.stages])
        roots = axes * np.sqrt(np.maximum(variances, 0))[:, None]
        roots = np.broadcast_to(roots, (problem.steps, *roots.shape[1:]))
        actions = []
        sums = np.zeros(count)

        def normals(stream: int) -> Array:  # the first paths are the same for any count
            half = np.random.default_rng([1, stream]).standard_normal(
                (count // 2, 1, len(problem.Qf))
            )
            return np.concat([half, -half], axis=1).reshape(count, -1)

        state = problem.x0_mean + problem.x0_std * normals(0)
        for step in range(steps):
            feedback = -state @ riccati.gains[riccati.row(step)].T
            action = self._planned(state, step)[1] if clipped else feedback
            v, M = action - feedback, riccati.action_costs[riccati.row(step)]
            sums += problem.gamma**step * np.vecdot(v, v @ M)
            stage = problem.stage(step)
            state = state @ stage.F.T + action @ stage.G.T + normals(step + 1) @ roots[step].T
            actions += [] if clipped else [action]
        return np.hstack([np.empty((count, 0)), *actions]), sums


class _Window:
    """The actions of consecutive steps, as `feedback` s + `_response` x. The sum is |x|^2."""

    def __init__(self, riccati: RiccatiSolution, first: int, steps: int) -> None:
        problem, self.steps = riccati.problem, steps
        d, m = problem.sizes
        rows = [riccati.row(first + step) for step in range(steps)]
        state, maps = np.eye(d, d + steps * m), []  # as a map of the first state and of each v
        for step, row in enumerate(rows):
            maps.append(np.eye(m, d + steps * m, d + step * m) - riccati.gains[row] @ state)
            state = problem.stage(row).F @ state + problem.stage(row).G @ maps[-1]
        self.feedback, of_v = np.hsplit(np.concat(maps), [d])

        # An action that costs nothing, such as the last one if R = 0, is given a trifling cost.
        trifle = np.diag(
            1e-10 * riccati.action_costs.diagonal(axis1=1, axis2=2).max(axis=0) + 1e-100
        )
        costs = (riccati.action_costs[rows] + trifle) * problem.gamma ** np.arange(steps)[
            :, None, None
        ]
        self._response = of_v @ block_diag(*np.linalg.inv(np.linalg.cholesky(costs)).mT)
        self.low, self.high = np.tile(problem.low, steps), np.tile(problem.high, steps)
        self._bounded = np.isfinite([self.low, self.high]).ravel()
        walls = np.concat([self._response, -self._response])[self._bounded]
        self._lengths = np.linalg.norm(walls, axis=1)
        self._walls = walls.T / self._lengths

    def solve(self, unclipped: Array) -> tuple[float, Array]:
        """The least sum that brings the `unclipped` actions within the clip, and those actions.

        It is a least-distance problem, whose dual is non-negative least squares (Lawson and
        Hanson). The sum is taken from the dual, and so is a lower bound even if the solver falls
        short.
        """
        needs = (
            np.concat([self.low - unclipped, unclipped - self.high])[self._bounded] / self._lengths
        )
        if not 0 < (largest := needs.max()) < math.inf:
            return 0.0 if largest <= 0 else math.inf, unclipped
        matrix = np.vstack([self._walls, np.maximum(needs / largest, -1e12)])
        try:
            weights = scipy.optimize.nnls(
                matrix, np.eye(1, len(matrix), len(matrix) - 1)[0], maxiter=20 * len(needs)
            )[0]
        except RuntimeError:
            weights = np.maximum(needs, 0)
        direction, reach = self._walls @ weights, needs @ weights
        x = direction * reach / (direction @ direction)
        return float(x @ x), unclipped + self._response @ x
