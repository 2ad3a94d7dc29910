"""The discounted Riccati recursion: the optimum when there is no clip."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtr

from custom_envs.checks import Array
from custom_envs.oracles.linear_problem import LinearProblem, Stage
from custom_envs.oracles.offer import MAX_TABLE_ENTRIES, NoOracleError, NoReturnError
from custom_envs.sde import UnboundedError

# The clip counts as inactive if an episode is expected to touch it less often than this.
NEGLIGIBLE_CLIPPING = 1e-6
ROUNDING = 1e-13  # a direction with less than this share of an effect has none
OBSERVATION_ERROR = 2.5e-8  # float32's relative rounding error, in RMS
MAX_SETTLING_STEPS = 200_000
LARGEST_LOSS = 1e-4  # to that rounding, as a share of the cost


class Squares(NamedTuple):
    """The quadratic form sum_i signs_i (rows_i x)^2."""

    rows: Array
    signs: Array

    @property
    def matrix(self) -> Array:
        return np.asarray(self.rows.T * self.signs @ self.rows)


class RiccatiSolution:
    """The cost-to-go s'P_k s + c_k and the feedback a = -K_k s, backwards from P = Qf:

        M_k = R + gamma G'P G
        K_k = M_k^+ (N' + gamma G'P F)
        P_k = Q + gamma F'P F - K_k'M_k K_k
        c_k = gamma (c + trace(P W))

    Each form is kept as a sum of squares. To form G'P G would square its condition number, and so
    lose an action that has a ten-millionth of another's effect, which R = 0 makes free to use.

    A continuing problem is iterated until P settles, and its tables have that one step.

    Attributes:
        problem: The problem, with any constant drift as a last coordinate of the state.
        gains, curvatures, action_costs: K, P and M at each step.
        exact: Whether the clip is inactive.
        doubt: Why no agent could play this feedback, if none could.
    """

    grid_error = 0.0
    shortfall: float | None = None  # how much more its own policy costs: unknown if the clip binds

    def __init__(self, problem: LinearProblem) -> None:
        self.problem = problem = problem.with_constant() if problem.has_constant_drift else problem
        (d, m), steps = problem.sizes, 1 if problem.continuing else problem.steps
        if steps * (d * (d + m) + m * m) > MAX_TABLE_ENTRIES:
            raise NoOracleError(f"{steps:,} steps of {d} coupled states are too many to store")
        self.gains, self.action_costs = np.empty((steps, m, d)), np.empty((steps, m, m))
        self.curvatures, self._offset = np.empty((steps + 1, d, d)), np.zeros(steps + 1)
        self.curvatures[steps] = problem.Qf
        self._sensitivity = np.empty((steps, d))  # the cost of a unit error in each observed state

        self._costs = [_joint_cost(stage) for stage in problem.stages]
        P = _as_squares(problem.Qf)
        if problem.continuing:
            P = self._settle(P)
        else:
            for step in reversed(range(steps)):
                P = self._step_back(P, step)
        start = P.signs @ ((P.rows @ problem.x0_mean) ** 2 + P.rows**2 @ problem.x0_std**2)
        self.expected_cost = float(start + self._offset[0])
        self.exact, self.doubt = self._follow_the_paths()
        self.shortfall = 0.0 if self.exact else None

    def row(self, step: int) -> int:
        """Where the tables have this step."""
        return 0 if self.problem.continuing else step

    def lifted(self, state: Array) -> Array:
        """`state` with the constant coordinate, if `problem` has one."""
        return np.pad(
            state, ((0, 0), (0, len(self.problem.Qf) - state.shape[1])), constant_values=1
        )

    def action(self, state: Array, step: int) -> Array:
        feedback = -self.lifted(state) @ self.gains[self.row(step)].T
        return np.asarray(np.clip(feedback, self.problem.low, self.problem.high))

    def cost_to_go(self, state: Array, step: int) -> Array:
        state, row = self.lifted(state), self.row(step)
        return np.asarray(np.vecdot(state, state @ self.curvatures[row]) + self._offset[row])

    def _step_back(self, P: Squares, step: int) -> Squares:
        """Fill in the tables at `step`, from the P that follows it. Returns its own P."""
        stage = self.problem.stage(step)
        cost = self._costs[step if len(self._costs) > 1 else 0]
        discount = self.problem.discount_after(step)
        of_state, of_action = np.hsplit(cost.rows, [len(stage.F)])
        ahead = np.sqrt(discount) * P.rows
        signs = np.concat([cost.signs, P.signs])
        effect = Squares(np.concat([of_action, ahead @ stage.G]), signs)
        unforced = np.concat([of_state, ahead @ stage.F])
        uncancelled = np.concat([of_action, np.abs(ahead) @ np.abs(stage.G)])
        gain = _minimiser(effect, unforced, np.linalg.norm(uncancelled, axis=0))
        removed = effect.rows @ gain
        noise_cost = P.signs @ np.vecdot(ahead, ahead @ stage.W)
        P = _compressed(unforced - removed, signs)
        self.gains[step], self.curvatures[step], self.action_costs[step] = (
            gain,
            P.matrix,
            effect.matrix,
        )
        self._offset[step] = discount * self._offset[step + 1] + noise_cost
        self._sensitivity[step] = signs @ removed**2
        return P

    def _settle(self, P: Squares) -> Squares:
        rest = (
            1 - self.problem.gamma
        )  # at the slowest, a change is this share of all that will follow
        previous, least = P.matrix, 1e-12 * np.abs(np.diag(self.problem.stage(0).Q))
        for _ in range(min(4 * self.problem.steps, MAX_SETTLING_STEPS)):
            P = self._step_back(P, 0)
            size = np.sqrt(np.abs(np.diag(self.curvatures[0])) + least)
            if (
                np.abs(self.curvatures[0] - previous)
                <= (1e-9 * rest + 1e-13) * np.outer(size, size)
            ).all():
                self._offset[0] /= rest
                return P
            previous = self.curvatures[0].copy()
        raise NoReturnError(
            "the optimal cost does not settle: a mode that no action can hold grows about as fast "
            "as the discount falls, or faster"
        )

    @np.errstate(all="ignore")
    def _follow_the_paths(self) -> tuple[bool, str | None]:
        """`exact` and `doubt`, from the unclipped feedback's paths, which are Gaussian."""
        problem = self.problem
        mean, covariance = problem.x0_mean, np.diag(problem.x0_std**2)
        clipped = lost = largest = 0.0
        for step in range(min(problem.steps, MAX_SETTLING_STEPS)):
            gain = self.gains[self.row(step)]
            clipped += chance_of_clipping(problem, step, gain, mean, covariance)
            if not clipped <= NEGLIGIBLE_CLIPPING:
                return False, None
            squares = mean**2 + np.abs(covariance.diagonal())
            lost += (
                problem.gamma**step
                * OBSERVATION_ERROR**2
                * self._sensitivity[self.row(step)]
                @ squares
            )
            largest = max(largest, squares.max())
            stage = problem.stage(step)
            closed_loop = stage.F - stage.G @ gain
            mean = closed_loop @ mean
            covariance = closed_loop @ covariance @ closed_loop.T + stage.W

        start = np.diag(problem.stage(0).Q + problem.Qf) @ (problem.x0_mean**2 + problem.x0_std**2)
        if lost <= LARGEST_LOSS * abs(self.expected_cost) + 1e-10 * start:
            return True, None
        return True, (
            f"the optimum needs states that grow to {largest**0.5:.2g} and cancel in the cost, "
            "which is beyond the precision of float32 observations; a control cost (R) or a clip "
            "(u_max) gives a problem that an agent can solve"
        )


def chance_of_clipping(
    problem: LinearProblem, step: int, gain: Array, mean: Array, covariance: Array
) -> float:
    """Of a = -gain s, for a Gaussian s. In a continuing problem it is discounted."""
    width = np.minimum(np.abs(problem.low), np.abs(problem.high))
    if not np.isfinite(width).any():
        return 0.0
    centre = -gain @ mean
    least = 1e-12 * np.nan_to_num(width, posinf=0) + 1e-300
    deviation = np.maximum(np.sqrt(np.abs(np.vecdot(gain, gain @ covariance))), least)
    beyond = np.array([centre - problem.high, problem.low - centre]) / deviation
    return float(ndtr(beyond).sum() * (problem.gamma**step if problem.continuing else 1))


def _joint_cost(stage: Stage) -> Squares:
    """One step's cost, in the state followed by the action."""
    if stage.N.any():
        return _as_squares(np.block([[stage.Q, stage.N], [stage.N.T, stage.R]]))
    Q, R = _as_squares(stage.Q), _as_squares(stage.R)
    return Squares(block_diag(Q.rows, R.rows), np.concat([Q.signs, R.signs]))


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
