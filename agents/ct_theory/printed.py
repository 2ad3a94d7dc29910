"""Theorem 6.1 as the paper prints it, to compare with. It is wrong: predict with `OneStepLaw`.

Where the print is ambiguous, we read:

- eta as eta alpha, with each network's own alpha.
- a and a' in the drift of Y as those of the clipped action; the paper has no clip.
- s_l in the variances, where no integral binds l, as s_t, which appendices I and K print.
- G, "the martingale component" of the next episode, as the sum of its kicks. With the same noise it
  cancels M, and the prediction is the mean of each Gaussian.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ct_theory.networks import tanh_derivative
from ct_theory.one_step import Moments, OneStepLaw, Variables, central_slope
from ct_theory.quadrature import gaussian_rule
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


class PrintedOneStepLaw(OneStepLaw):
    """`OneStepLaw` with all the `MISPRINTS`, or with only those named in `misprints`."""

    def __init__(self, *args: Any, misprints: Iterable[str] = MISPRINTS, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._misprints = set(misprints)
        if unknown := self._misprints - MISPRINTS.keys():
            raise ValueError(f"misprints: {unknown.pop()!r} is not one of {', '.join(MISPRINTS)}")

    def fresh_noise(self) -> Moments:
        """The theorem has only the linearized form."""
        return self.fresh_noise_linearized()

    def _state_kernel(self) -> Array:
        if "kernel" not in self._misprints:
            return super()._state_kernel()
        return self._slope_kernel(1)

    def _multipliers(self) -> Array:
        if "drift" not in self._misprints:
            return super()._multipliers()
        drift = self._applied_actions + self._unclipped * self.variables.action_slope
        return 1 + drift * self._system.dt

    def _state_weights(self) -> Array:
        if "integral" not in self._misprints:
            return super()._state_weights()
        earlier = np.tri(self._system.steps, k=-1)
        return self._eta * self._alpha_actor * earlier * self._td_errors * self._system.dt

    def _kick_slopes(self) -> Array:
        if "noise" not in self._misprints:
            return super()._kick_slopes()
        slope = central_slope(lambda s: self._system.diffusion_matrix(s)[:, 0, 0], self._s)
        return np.asarray(slope * self._episode.normals * self._system.dt**0.5)

    def _four_kernels(self) -> list[Array]:
        kernels = super()._four_kernels()
        if "product_rule" in self._misprints:
            kernels[1] = self._s * self._s.T * self._slope_kernel(2)
        if "value_rate" in self._misprints:
            kernels[3] = 0 * kernels[3]  # U_2 tanh''(U.x) tanh''(U.y) is odd in U
        return kernels

    def _changes(self, state_change: Array) -> Variables:
        if "slope_term" not in self._misprints:
            return super()._changes(state_change)
        return Variables(state_change, *self._direct_changes())

    def _variances(self, state_mean: Array, state_variance: Array) -> Variables:
        square = state_variance + ("slope_term" in self._misprints) * state_mean**2
        printed = "variances" in self._misprints
        factors = printed_slope_variances(self._x) if printed else self._slopes**2
        return Variables(state_variance, *factors * square)

    def _state_moments(self) -> tuple[Array, Array]:
        if "feedback" not in self._misprints:
            return super()._state_moments()
        kicks = self._kicks(self._s)
        mean = self.same_noise().state - (kicks.cumsum() - kicks)
        added = self._added_variances(mean, np.ones_like(mean))
        return mean, added.cumsum() - added

    def _slope_kernel(self, order: int) -> Array:
        """E[C^2 d^(order - 1)/ds_u^(order - 1) tanh'(W s_u) tanh'(W s_l)]."""
        W, weights = gaussian_rule(1)
        if self._kernel == "own":
            W, weights = self._actor.first_layer, 3 * self._actor.head**2
        left = tanh_derivative(self._s @ W, order) * W ** (order - 1)
        return np.asarray((left * weights / 3) @ tanh_derivative(self._s @ W, 1).T)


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
