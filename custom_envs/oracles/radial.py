"""The offer for `RadialHJB-v0`, from the solution in continuous time and without a discount.

With l the strength and c(s) = log((1 + |s|^2) / 2), the least cost from s, with the time tau left,
is

    u = -log E exp(-l c(s + sqrt(2 tau) Z)) / l,          a = -sqrt(l) grad u

Writing (1 + |x|^2)^-l as the integral of y^(l - 1) exp(-y (1 + |x|^2)) dy / Gamma(l) makes the
expectation Gaussian, and leaves one smooth integral over log y. Sampling would miss its tail.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.special import gammaln, logsumexp, softmax

from custom_envs.checks import Array
from custom_envs.oracles.offer import Offer
from custom_envs.sde import ControlAffineSystem

STARTS = 4096  # that average over a random start


def radial_offer(system: ControlAffineSystem, beta: float, strength: float) -> Offer:
    """At beta = 0, u bounds the env's cost, as holding an action over a step cannot do better.

    With a discount, that feedback claims nothing.
    """
    solution = _Solution(system, beta, strength)
    offer = Offer("the solution in continuous time", solution.action, forecast=solution.forecast)
    if beta:
        return offer
    count = STARTS if system.x0_std.any() else 2
    normals = np.random.default_rng(0).standard_normal((count, system.state_dim))
    values = solution.value(system.first_states(normals), 0)
    return replace(
        offer,
        claim=float(values.mean()),
        error=2 * float(values.std(ddof=1)) / math.sqrt(count),
        is_bound=True,
        is_attained=False,
        value=solution.value,
    )


class _Solution:
    def __init__(self, system: ControlAffineSystem, beta: float, strength: float) -> None:
        self._strength, self._beta = strength, beta
        self._steps, self._dt = system.steps, system.dt
        self._bounds = system.u_min, system.u_max

    def action(self, state: Array, step: int) -> Array:
        gradient = self._solve(state, step)[1]
        return np.asarray(np.clip(-math.sqrt(self._strength) * gradient, *self._bounds))

    def value(self, state: Array, step: int) -> Array:
        return -self._solve(state, step)[0]

    def forecast(self, state: Array, step: int) -> Array:
        discount = math.exp(-self._beta * self._dt * (self._steps - 1 - step))
        return discount * self.value(state, step + 1)

    def _solve(self, state: Array, step: int) -> tuple[Array, Array]:
        """u and its gradient."""
        strength, tau, d = self._strength, (self._steps - step) * self._dt, state.shape[1]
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
