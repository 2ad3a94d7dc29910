"""Dynamic programming on a grid, for one state and one clipped action.

With y = F s + G a the mean of the next state, and U_k(y) = gamma E V_{k+1}(y + noise):

    V_k(s) = min over |a| <= u_max of  Q s^2 + R a^2 + U_k(y)
    V_k'(s) = 2 Q s + F U_k'(y)                                     (the envelope theorem)

V is even and convex, so the grid covers s >= 0 and the minimum needs no search. Values and slopes
are both carried, for cubic Hermite interpolation: it is exact for a quadratic, so it adds no false
diffusion when a step is shorter than a cell.
"""

import math

import numpy as np
import scipy

from custom_envs.checks import Array
from custom_envs.oracles.linear_problem import LinearProblem
from custom_envs.oracles.offer import MAX_TABLE_ENTRIES, NoOracleError
from custom_envs.oracles.quadrature import normal_quadrature

RELATIVE_TOLERANCE = 1e-4
REFINEMENTS = (1, 2, 4, 8, 16)


def solve_on_grid(problem: LinearProblem) -> "GridSolution":
    """Halve the cells, and double the quadrature nodes, until the optimal cost settles."""
    # Without noise the optimum can be zero, which no relative tolerance would accept.
    start = problem.x0_mean.item() ** 2 + problem.x0_std.item() ** 2
    negligible = (
        0.0
        if problem.stage(0).W.item()
        else 1e-8 * (problem.stage(0).Q + problem.Qf).item() * start
    )
    previous = math.inf
    for refinement in REFINEMENTS:
        solution = GridSolution(problem, refinement)
        solution.grid_error = abs(solution.expected_cost - previous)
        if solution.grid_error <= max(RELATIVE_TOLERANCE * solution.expected_cost, negligible):
            return solution
        previous = solution.expected_cost
    raise NoOracleError("the grid does not converge: the clip is too tight for so unstable a drift")


class GridSolution:
    """The backward recursion on one grid, whose cells shrink as 1 / `refinement`."""

    exact, doubt = True, None
    grid_error = math.inf
    shortfall = 0.0

    def __init__(self, problem: LinearProblem, refinement: int) -> None:
        self._problem = problem
        self._grid = grid = _graded_grid(problem, spacing=0.06 / refinement)
        if 2 * problem.steps * len(grid) > MAX_TABLE_ENTRIES:
            raise NoOracleError(f"{problem.steps:,} steps are too many for the grid")
        self._ahead = np.empty((problem.steps, 2, len(grid)))  # U_k and U_k' on the grid

        nodes, weights = normal_quadrature(refinement)
        landing = grid + math.sqrt(problem.stage(0).W.item()) * nodes[:, None]
        cost = problem.Qf.item() * np.array([grid**2, 2 * grid])
        for step in reversed(range(problem.steps)):
            expected = weights @ _interpolate(grid, cost, landing)
            self._ahead[step] = problem.discount_after(step) * expected
            cost = self._cost_and_slope(grid, step)

        # The start may be wide beside the kinks of V, so it gets a dense rule.
        nodes, weights = normal_quadrature(100 * refinement)
        starts = problem.x0_mean + problem.x0_std * nodes
        self.expected_cost = float(weights @ self._cost_and_slope(starts, 0)[0])

    def action(self, state: Array, step: int) -> Array:
        problem = self._problem
        stage = problem.stage(step)
        G = stage.G.item()
        R = stage.R.item()
        unforced = stage.F.item() * state
        if R == 0:
            best = -unforced / G  # dead-beat: U is least at y = 0
        else:
            # 2 R a + G U'(y) = 0 gives the action that ends at each y, and so the F s it began at.
            actions = -G * self._ahead[step, 1] / (2 * R)
            origins = np.maximum.accumulate(self._grid - G * actions)
            best = np.sign(unforced) * np.interp(np.abs(unforced), origins, actions)
        return np.asarray(np.clip(best, problem.low, problem.high))

    def cost_to_go(self, state: Array, step: int) -> Array:
        if step == self._problem.steps:
            return np.asarray(self._problem.Qf.item() * state[:, 0] ** 2)
        return np.asarray(self._cost_and_slope(state[:, 0], step)[0])

    def _cost_and_slope(self, state: Array, step: int) -> Array:
        F, G, _, _, Q, R, _ = (matrix.item() for matrix in self._problem.stage(step))
        action = self.action(state, step)
        ahead, slope = _interpolate(self._grid, self._ahead[step], F * state + G * action)
        return np.array([Q * state**2 + R * action**2 + ahead, 2 * Q * state + F * slope])


def _graded_grid(problem: LinearProblem, spacing: float) -> Array:
    """Even cells within one step's push of 0, then growing ones, far past where paths can go."""
    push = abs(problem.stage(0).G.item()) * problem.high.item()
    spread = problem.x0_std.item() + math.sqrt(problem.stage(0).W.item() * problem.steps)
    reach = abs(problem.x0_mean.item()) + 9 * spread + push * problem.steps
    return np.asarray(push * np.sinh(np.arange(0, math.asinh(1e3 * reach / push), spacing)))


def _interpolate(grid: Array, table: Array, points: Array) -> Array:
    """An even function and its slope at `points`, from both on `grid`; a parabola beyond it."""
    spline = scipy.interpolate.CubicHermiteSpline(grid, *table)
    stretch = np.maximum(np.abs(points) / grid[-1], 1)
    inside = np.abs(points) / stretch
    return np.array([spline(inside) * stretch**2, spline(inside, 1) * stretch * np.sign(points)])
