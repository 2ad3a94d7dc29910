"""The oracle of `LQRd-v1`: each independent part of the problem, by the method that suits it."""

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.linear_problem import Costs, Indices, LinearProblem
from custom_envs.oracles.oracle import NoOracleError, Oracle
from custom_envs.oracles.riccati import RiccatiSolution
from custom_envs.oracles.scalar_grid import GridSolution, solve_on_grid
from custom_envs.sde import ControlAffineSystem

Solution = RiccatiSolution | GridSolution


class LinearOracle(Oracle):
    """Riccati where the clip does not bind, the grid where it binds on a scalar part.

    Where it binds on a larger part, Riccati's answer is an upper bound and `exact` is False.
    """

    def __init__(self, env: ControlAffineSystem, beta: float, costs: Costs) -> None:
        super().__init__(env, beta)
        self._parts: list[tuple[Indices, Indices, Solution]] = []
        solved: dict[tuple[bytes, ...], Solution] = {}
        try:
            with np.errstate(over="raise", invalid="raise"):
                for states, actions, part in LinearProblem.of(env, beta, costs).independent_parts():
                    if (key := part.fingerprint()) not in solved:
                        solved[key] = _solve(part)
                    self._parts.append((states, actions, solved[key]))
        except FloatingPointError:
            raise NoOracleError("the optimal cost overflows") from None
        solutions = [solution for _, _, solution in self._parts]
        self.expected_return = -sum(solution.expected_cost for solution in solutions)
        self.exact = all(solution.exact for solution in solutions)
        self.grid_error = sum(solution.grid_error for solution in solutions)
        self.doubt = next((solution.doubt for solution in solutions if solution.doubt), None)
        self._confirm_by_playing(env)

    def _action_at(self, state: Array, step: int) -> Array:
        action = np.zeros((len(state), self._action_dim))
        for states, actions, solution in self._parts:
            action[:, actions] = solution.action(state[:, states], step)
        return action

    def _value_at(self, state: Array, step: int) -> Array:
        value = np.zeros(len(state))
        for states, _, solution in self._parts:
            value -= solution.cost_to_go(state[:, states], step)
        return value


def _solve(problem: LinearProblem) -> Solution:
    unclipped = RiccatiSolution(problem)
    return unclipped if unclipped.exact or problem.G.shape != (1, 1) else solve_on_grid(problem)
