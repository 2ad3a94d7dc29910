"""The oracle of a linear problem: each independent part of it, by the method that suits it."""

import contextlib
from collections.abc import Callable

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.bracket import MAX_ACTIONS, Bracket
from custom_envs.oracles.episodes import PATHS
from custom_envs.oracles.linear_problem import Costs, Indices, LinearProblem
from custom_envs.oracles.oracle import NoOracleError, Oracle
from custom_envs.oracles.riccati import RiccatiSolution
from custom_envs.oracles.scalar_grid import GridSolution, solve_on_grid
from custom_envs.sde import ControlAffineSystem, clipped

Solution = RiccatiSolution | GridSolution | Bracket


class LinearOracle(Oracle):
    """Riccati where the clip does not bind, and a grid where it binds on a plain scalar part.

    Where it binds on any other part, the answer is an upper bound: a `Bracket`, or without
    `bracket`, Riccati's own, which is quick and loose.
    """

    def __init__(
        self,
        env: ControlAffineSystem,
        beta: float,
        costs: Costs,
        step: Callable[[], tuple[Array, Array, Array]],
        bracket: bool = True,
    ) -> None:
        super().__init__(env, beta)
        self._setpoint, self._idle = costs.setpoint.copy(), clipped(env, np.zeros(env.action_dim))
        self._parts: list[tuple[Indices, Indices, Solution]] = []
        solved: dict[tuple[bytes, ...], Solution] = {}
        try:
            with np.errstate(over="raise", invalid="raise"):
                for states, actions, part in LinearProblem.of(
                    env, beta, costs, step()
                ).independent_parts():
                    if (key := part.fingerprint()) not in solved:
                        solved[key] = _solve(part, bracket)
                    self._parts.append((states, actions, solved[key]))
        except FloatingPointError:
            raise NoOracleError("the optimal cost overflows") from None
        solutions = [solution for _, _, solution in self._parts]
        self.expected_return = -sum(solution.expected_cost for solution in solutions)
        self.exact = all(solution.exact for solution in solutions)
        self.grid_error = sum(solution.grid_error for solution in solutions)
        self.doubt = next((solution.doubt for solution in solutions if solution.doubt), None)
        if None not in (shortfalls := [solution.shortfall for solution in solutions]):
            self._earned = self.expected_return - sum(filter(None, shortfalls))
        self._confirm_by_playing(
            env, 16 if any(isinstance(x, Bracket) for x in solutions) else PATHS
        )

    def _action_at(self, state: Array, step: int) -> Array:
        action, error = np.tile(self._idle, (len(state), 1)), state - self._setpoint
        for states, actions, solution in self._parts:
            action[:, actions] = solution.action(error[:, states], step)
        return action

    def _value_at(self, state: Array, step: int) -> Array:
        value, error = np.zeros(len(state)), state - self._setpoint
        for states, _, solution in self._parts:
            value -= solution.cost_to_go(error[:, states], step)
        return value

    def _linear_law(self, step: int) -> tuple[Array, Array]:
        d, m = self._state_dim, self._action_dim
        gain, cost = np.zeros((m, d)), np.zeros((d, d))
        for states, actions, part in self._parts:
            if not (isinstance(part, RiccatiSolution) and part.exact):
                return super()._linear_law(step)
            size, row = len(states), part.row(step)
            gain[np.ix_(actions, states)] = part.gains[min(row, len(part.gains) - 1), :, :size]
            cost[np.ix_(states, states)] = part.curvatures[row, :size, :size]
        return gain, cost


def _solve(problem: LinearProblem, bracket: bool) -> Solution:
    if (unclipped := RiccatiSolution(problem)).exact:
        return unclipped
    if problem.G.shape == (1, 1) and problem.is_even:
        return solve_on_grid(problem)
    if bracket and len(problem.low) <= MAX_ACTIONS:
        with contextlib.suppress(
            FloatingPointError, np.linalg.LinAlgError
        ):  # the clip cannot hold it
            return Bracket(unclipped)
    return unclipped
