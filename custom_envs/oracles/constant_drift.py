"""The oracle of `ConstantDrift-v0`, which is a linear problem in the state (s, 1)."""

import math

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.linear_problem import LinearProblem
from custom_envs.oracles.oracle import NoOracleError, Oracle
from custom_envs.oracles.riccati import RiccatiSolution
from custom_envs.sde import ControlAffineSystem


class ConstantDriftOracle(Oracle):
    """The Riccati recursion. Where the clip binds it is an upper bound, and `exact` is False."""

    def __init__(self, env: ControlAffineSystem, beta: float) -> None:
        super().__init__(env, beta)
        zero, one = np.zeros((1, 1)), np.ones((1, 1))
        g, h, Sigma = (f(zero).item() for f in (env.drift, env.control_matrix, env.diffusion))
        Q, R = -env.reward_rate(one, zero).item(), -env.reward_rate(zero, one).item()
        try:
            with np.errstate(over="raise", invalid="raise"):
                noise = np.square([env.exp_noise * h, Sigma]).sum()
                problem = LinearProblem(
                    F=np.array([[1, g * env.dt], [0, 1]]),
                    G=np.array([[h * env.dt], [0]]),
                    W=np.diag([noise * env.dt, 0]),
                    Q=np.diag([Q * env.dt, 0]),
                    R=np.array([[R * env.dt]]),
                    Qf=np.zeros((2, 2)),
                    x0_mean=np.append(env.x0_mean, 1),
                    x0_std=np.append(env.x0_std, 0),
                    u_max=env.u_max,
                    steps=env.steps,
                    gamma=math.exp(-beta * env.dt),
                )
                self._solution = RiccatiSolution(problem)
        except FloatingPointError:
            raise NoOracleError("the optimal cost overflows") from None
        self.expected_return = -self._solution.expected_cost
        self.exact, self.grid_error = self._solution.exact, 0.0
        self._confirm_by_playing(env)

    def _action_at(self, state: Array, step: int) -> Array:
        return self._solution.action(np.insert(state, 1, 1, axis=1), step)

    def _value_at(self, state: Array, step: int) -> Array:
        return -self._solution.cost_to_go(np.insert(state, 1, 1, axis=1), step)
