"""The offer for a linear problem: each independent part of it, by the method that suits it."""

import contextlib
from collections.abc import Sequence

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.bracket import MAX_ACTIONS, Bracket
from custom_envs.oracles.linear_problem import Costs, Indices, LinearProblem, LinearStep
from custom_envs.oracles.offer import NoOracleError, Offer
from custom_envs.oracles.riccati import RiccatiSolution
from custom_envs.oracles.scalar_grid import GridSolution, solve_on_grid
from custom_envs.sde import ControlAffineSystem

Solution = RiccatiSolution | GridSolution | Bracket

BRACKET_PATHS = 16  # its policy solves a convex problem in each state


def linear_offer(
    env: ControlAffineSystem,
    beta: float,
    costs: Sequence[Costs],
    bracket: bool,
    step: LinearStep | None = None,
) -> Offer:
    """Riccati where the clip does not bind, and a grid where it binds on a plain scalar part.

    Where it binds on any other part, the claim is only a bound: a `Bracket`, or without `bracket`,
    Riccati's own, which is quick and loose. `costs` and `step` are as in `LinearProblem.of`.
    """
    parts = _Parts(env, np.array([cost.setpoint for cost in costs]))
    solved: dict[tuple[bytes, ...], Solution] = {}
    try:
        with np.errstate(over="raise", invalid="raise"):
            problem = LinearProblem.of(env, beta, costs, step)
            for states, actions, part in problem.independent_parts():
                if (key := part.fingerprint()) not in solved:
                    solved[key] = _solve(part, bracket)
                parts.solutions.append((states, actions, solved[key]))
    except FloatingPointError:
        raise NoOracleError("the optimal cost overflows") from None

    solutions = [solution for _, _, solution in parts.solutions]
    claim = -sum(solution.expected_cost for solution in solutions)
    shortfalls = [solution.shortfall for solution in solutions]
    is_linear = all(isinstance(x, RiccatiSolution) and x.exact for x in solutions)
    return Offer(
        "the linear theory",
        parts.action,
        claim,
        error=sum(solution.grid_error for solution in solutions),
        is_bound=True,
        is_attained=all(solution.exact for solution in solutions),
        earned=None if None in shortfalls else claim - sum(filter(None, shortfalls)),
        doubt=next((solution.doubt for solution in solutions if solution.doubt), None),
        value=parts.value,
        linear_law=parts.linear_law if is_linear else None,
        most_paths=BRACKET_PATHS if any(isinstance(x, Bracket) for x in solutions) else None,
    )


class _Parts:
    """The whole problem's policy and value, from the `solutions` of its parts."""

    def __init__(self, env: ControlAffineSystem, setpoints: Array) -> None:
        self._setpoints = setpoints  # of each step and of the end, or one for all
        # An action that is in no part moves nothing, and costs least at 0.
        self._idle = np.zeros(env.action_dim).clip(env.u_min, env.u_max)
        self.solutions: list[tuple[Indices, Indices, Solution]] = []

    def action(self, state: Array, step: int) -> Array:
        action = np.tile(self._idle, (len(state), 1))
        error = self._error(state, step)
        for states, actions, solution in self.solutions:
            action[:, actions] = solution.action(error[:, states], step)
        return action

    def value(self, state: Array, step: int) -> Array:
        value = np.zeros(len(state))
        error = self._error(state, step)
        for states, _, solution in self.solutions:
            value -= solution.cost_to_go(error[:, states], step)
        return value

    def linear_law(self, step: int) -> tuple[Array, Array]:
        d, m = self._setpoints.shape[1], len(self._idle)
        gain, cost = np.zeros((m, d)), np.zeros((d, d))
        for states, actions, part in self.solutions:
            assert isinstance(part, RiccatiSolution)
            size, row = len(states), part.row(step)
            gain[np.ix_(actions, states)] = part.gains[min(row, len(part.gains) - 1), :, :size]
            cost[np.ix_(states, states)] = part.curvatures[row, :size, :size]
        return gain, cost

    def _error(self, state: Array, step: int) -> Array:
        return np.asarray(state - self._setpoints[step if len(self._setpoints) > 1 else 0])


def _solve(problem: LinearProblem, bracket: bool) -> Solution:
    if (unclipped := RiccatiSolution(problem)).exact:
        return unclipped
    if problem.sizes == (1, 1) and problem.is_even:
        with contextlib.suppress(NoOracleError):
            return solve_on_grid(problem)
    if bracket and len(problem.low) <= MAX_ACTIONS:
        # These arise where the clip cannot hold the plant.
        with contextlib.suppress(FloatingPointError, np.linalg.LinAlgError):
            return Bracket(unclipped)
    return unclipped
