"""Theorem 6.1 as the paper prints it, to compare with. It is wrong: predict with `OneStepLaw`.

Where the print is ambiguous, we read:

- eta as eta alpha, with each network's own alpha.
- a and a' in the drift of Y as those of the clipped action; the paper has no clip.
- s_l in the variances, where no integral binds l, as s_t, which appendices I and K print.
- G, "the martingale component" of the next episode, as the sum of its kicks. With the same noise it
  cancels M, and the prediction is the mean of each Gaussian.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from ct_theory.kernels import tangent_kernel
from ct_theory.networks import tanh_derivative
from ct_theory.one_step import Moments, MultivariateOneStepLaw, Variables, propagate
from ct_theory.quadrature import gaussian_rule
from ct_theory.scalar_step import OneStepLaw
from custom_envs.checks import Array

MISPRINTS = {
    "kernel": "the kernel in Z lacks the factor s_u s_l",
    "drift": "the drift of Y is a + a'",
    "integral": "the integral over l ends at t, undiscounted",
    "noise": "the noise of Y is sigma' dw alone",
    "product_rule": "the mean of Da' lacks the product rule",
    "value_rate": "the mean of Dv' has tanh'' tanh''",
    "slope_term": "slope x Ds is noise of mean zero",
    "variances": "the variances have (tanh'' (1 - W s))^2",
    "feedback": "G - M ignores the feedback",
}


class _Misprinted(MultivariateOneStepLaw):
    """The parts of the law that the print has otherwise, for one state and one action."""

    def __init__(self, *args: Any, misprints: Iterable[str] = MISPRINTS, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._misprints = set(misprints)
        if unknown := self._misprints - MISPRINTS.keys():
            raise ValueError(f"misprints: {unknown.pop()!r} is not one of {', '.join(MISPRINTS)}")

    def _response(self, multipliers: Array) -> Array:
        if "kernel" in self._misprints:
            kernel = self._slope_kernel(1)
        elif self.kernel == "own":
            kernel = self._actor[0].tangent_kernel(self._s, self._s)
        else:
            kernel = tangent_kernel(self._s, self._s, 1.0)
        weights = self.actor_weights
        if "integral" in self._misprints:
            weights = np.tri(len(weights), k=-1) * weights / self._discounts
        pushes = self._gains * kernel[:, None]
        by_source = propagate(multipliers, pushes, np.zeros_like(pushes[0]))[:, 0]  # the paper's Z
        return np.asarray((by_source * weights).sum(axis=1, keepdims=True))

    def _multipliers(self) -> Array:
        if "drift" not in self._misprints:
            return super()._multipliers()
        action = self._applied_actions[..., None]
        is_free = action == self.variables.action[..., None]
        return np.asarray(1 + (action + is_free * self.variables.action_slope) * self._system.dt)

    def _kick_slopes(self) -> Array:
        if "noise" not in self._misprints:
            return super()._kick_slopes()
        return self._jacobians(lambda s: self._system.diffusion_matrix(s)[:, 0] * self._dw)

    @cached_property
    def _direct_changes(self) -> tuple[Array, ...]:
        action, slope, value, rate = super()._direct_changes
        if "product_rule" in self._misprints:
            kernel = self._s * self._s.T * self._slope_kernel(2)
            slope = (kernel @ self.actor_weights)[:, None, None]
        if "value_rate" in self._misprints:
            rate = 0 * rate  # U_2 tanh''(U.x) tanh''(U.y) is odd in U
        return action, slope, value, rate

    def _changes(self, state_change: Array) -> Variables:
        if "slope_term" not in self._misprints:
            return super()._changes(state_change)
        return Variables(state_change, *self._direct_changes)

    def _variances(self, mean: Array, covariance: Array) -> Variables:
        variance = covariance.ravel()
        square = variance + ("slope_term" in self._misprints) * mean.ravel() ** 2
        factors = np.array([slope.ravel() ** 2 for slope in self._slopes])
        if "variances" in self._misprints:
            factors = printed_slope_variances(self._x)
        return Variables(variance, *factors * square)

    def _state_moments(self) -> tuple[Array, Array]:
        if "feedback" not in self._misprints:
            return super()._state_moments()
        kicks = self._kicks()
        mean = self.same_noise().state - (kicks.cumsum(axis=0) - kicks)
        covariances = self._covariances(mean, np.ones((len(mean), 1, 1)))
        return mean, covariances - covariances[0]

    def _slope_kernel(self, order: int) -> Array:
        """E[C^2 d^(order - 1)/ds_u^(order - 1) tanh'(W s_u) tanh'(W s_l)]."""
        W, weights = gaussian_rule(1)
        if self.kernel == "own":
            W = self._actor[0].first_layer
            weights = 3 * self._actor[0].head ** 2
        left = tanh_derivative(self._s @ W, order) * W ** (order - 1)
        return np.asarray((left * weights / 3) @ tanh_derivative(self._s @ W, 1).T)


class PrintedOneStepLaw(OneStepLaw):
    """`OneStepLaw` with all the `MISPRINTS`, or with only those in the keyword `misprints`."""

    _LAW = _Misprinted

    def fresh_noise(self) -> Moments:
        """The theorem has only the linearized form."""
        return self.fresh_noise_linearized()


def slope_variances(x: Array) -> Array:
    """The variances over initialisations of da/ds, da'/ds, dv/ds and dv'/ds: (4, N) at x = (s, t).

    They are 1/3 E[W^2 tanh'(W s)^2] and its analogues.
    """
    return _variances(x, printed=False)


def printed_slope_variances(x: Array) -> Array:
    """What the theorem prints for `slope_variances`, as the factors of Ds^2."""
    return _variances(x, printed=True)


def _variances(x: Array, printed: bool) -> Array:
    rows = []
    for points in (x[:, :1], x):
        W, weights = gaussian_rule(points.shape[1])
        u = points @ W
        for order, chain in ((1, W[0]), (2, W[0] * W[-1])):
            unit = tanh_derivative(u, order + 1) * (1 - u) if printed else tanh_derivative(u, order)
            mirrored = tanh_derivative(-u, order + 1) * (1 + u) if printed else unit
            rows.append((unit**2 + mirrored**2) / 2 @ (chain**2 * weights / 3))  # the even part
    return np.array(rows)
