"""The yardstick of `RadialHJB-v0`, from the solution in continuous time and without a discount.

With l the strength and c(s) = log((1 + |s|^2) / 2), the least cost from s, with the time tau left,
is

    u = -log E exp(-l c(s + sqrt(2 tau) Z)) / l,          a = -sqrt(l) grad u

Writing (1 + |x|^2)^-l as the integral of y^(l - 1) exp(-y (1 + |x|^2)) dy / Gamma(l) makes the
expectation Gaussian, and leaves one smooth integral over log y. Sampling would miss its tail.
"""

import math

import numpy as np
from scipy.special import gammaln, logsumexp, softmax

from custom_envs.checks import Array
from custom_envs.oracles.episodes import simulate
from custom_envs.oracles.oracle import Oracle
from custom_envs.sde import ControlAffineSystem, mean_step

STARTS = 4096  # that average over a random start
MAX_NUMBERS = 2**23  # in the states of the episodes that measure the policy


class RadialOracle(Oracle):
    """At beta = 0, u bounds the env's cost, as holding an action over a step cannot do better.

    With a discount, that feedback is only the best known.
    """

    exact = False

    def __init__(self, system: ControlAffineSystem, beta: float, strength: float) -> None:
        super().__init__(system, beta)
        self._strength, self._is_a_bound = strength, beta == 0
        self._bounds = system.u_min, system.u_max
        self._earned, self.grid_error = self._measure(system)
        self.expected_return = self._earned
        if self._is_a_bound:
            count = STARTS if system.x0_std.any() else 2
            normals = np.random.default_rng(0).standard_normal((count, system.state_dim))
            values = self._value_at(system.first_states(normals), 0)
            self.expected_return = float(values.mean())
            self.grid_error += 2 * float(values.std(ddof=1)) / math.sqrt(count)
            self._earned = min(self._earned, self.expected_return)
        self._confirm_by_playing(system)

    def _action_at(self, state: Array, step: int) -> Array:
        return np.asarray(
            np.clip(-math.sqrt(self._strength) * self._solve(state, step)[1], *self._bounds)
        )

    def _value_at(self, state: Array, step: int) -> Array:
        if not self._is_a_bound:
            return super()._value_at(state, step)
        return -self._solve(state, step)[0]

    def _solve(self, state: Array, step: int) -> tuple[Array, Array]:
        """u and its gradient."""
        strength, tau, d = self._strength, (self._steps - step) * self._dt, self._state_dim
        square, spacing = np.vecdot(state, state)[:, None], min(0.4, 0.5 / math.sqrt(strength))
        reach = np.log1p(np.nan_to_num(square, posinf=0).max() + 2 * tau * d)
        lowest = math.log(strength) - reach - 30 / strength - 8 / math.sqrt(strength)
        log_y = np.arange(lowest, math.log(40 + 3 * strength), spacing)
        y = np.exp(log_y)
        pull = y / (1 + 4 * tau * y)
        logs = strength * log_y - y - d / 2 * np.log1p(4 * tau * y) - pull * square
        integral = logsumexp(logs, axis=1) + math.log(spacing) - gammaln(strength)
        slope = 2 / strength * softmax(logs, axis=1) @ pull
        return -integral / strength - math.log(2), slope[:, None] * state

    def _measure(self, system: ControlAffineSystem) -> tuple[float, float]:
        """What the policy earns, and twice its standard error.

        Each step's noise times grad u has mean 0, and is nearly all of an episode's luck.
        """
        count = int(np.clip(MAX_NUMBERS // (system.steps * system.state_dim), 16, 4096))
        episodes = simulate(system, self.beta, self._action_at, count, seed=1)
        returns, discount = episodes.returns, math.exp(-self.beta * self._dt * (self._steps - 1))
        for step, (state, action) in enumerate(
            zip(episodes.states, episodes.actions, strict=False)
        ):
            mean = mean_step(system, state, action)
            luck = np.vecdot(self._solve(mean, step)[1], episodes.states[step + 1] - mean)
            returns = returns + discount * luck
        return float(returns.mean()), 2 * float(returns.std(ddof=1)) / math.sqrt(count)
