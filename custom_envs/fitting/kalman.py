"""A model with noisy sensors and a dead time, and the Kalman filter that follows it through a log.

Everything here is in the form's standardised states x, of which the first are the ones that are
read. A nonlinear model moves the estimate, and its linear part moves the covariance.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from custom_envs.checks import Array
from custom_envs.fitting.form import Form
from custom_envs.fitting.log import Flags
from custom_envs.fitting.windows import Windows

FIRST_VARIANCE = 4.0  # of each coordinate, before a window's first reading
LEAST_NOISE = 1e-5  # of a reading, so that a log without noise has a likelihood
PIECES = 4  # of a step within which the action changes
FASTEST = 5  # time constants in a step: a log cannot show a faster mode
WARY = 5  # rows after a refusal, in which a gate may close again
SHORT = 1 / 16  # time constants, over which a series of four terms is exact


@dataclass(frozen=True, eq=False)
class Models:
    """Variants of dx = terms @ weights dt + sigma dw, along the first axis of each array.

    Attributes:
        actions: How many of the form's actions are late by `delay`. The rest are disturbances.
        log_noise: (variants, d): the logarithm of each sensor's standard deviation.
        shocks: (variants, n, n): sigma is lower triangular. This has the logarithms of its
            diagonal, and its other entries over that of their row.
    """

    form: Form
    actions: int
    weights: Array
    delay: Array
    log_noise: Array
    shocks: Array

    @classmethod
    def single(
        cls, form: Form, actions: int, weights: Array, delay: float, log_noise: Array, W: Array
    ) -> Self:
        """`W` is the covariance of the plant's noise in a unit of time."""
        model = cls(form, actions, weights[None], np.array([delay]), log_noise[None], W[None])
        return model.with_covariance(W)

    @property
    def hidden(self) -> int:
        return len(self.form.centre) - len(self.log_noise[0])

    @property
    def noise(self) -> Array:
        return np.asarray(np.hypot(np.exp(self.log_noise), LEAST_NOISE))

    @property
    def sigma(self) -> Array:
        sizes = np.exp(self.shocks.diagonal(axis1=1, axis2=2))[..., None]
        return np.asarray(sizes * (np.tril(self.shocks, -1) + np.eye(sizes.shape[1])))

    @property
    def slopes(self) -> Array:
        """The matrix A of the linear part. An angle's slope changes its sign, and counts as 0."""
        own = self.weights[:, 1 : 1 + len(self.form.centre)].mT
        return np.asarray(own * np.isinf(self.form.periods))

    def delays(self, delay: float) -> Array:
        return np.where(np.arange(len(self.form.action_centre)) < self.actions, delay, 0.0)

    def with_noise_of(self, other: "Models") -> Self:
        return replace(self, log_noise=other.log_noise, shocks=other.shocks)

    def with_covariance(self, covariance: Array) -> Self:
        """For a single variant: the plant's noise per unit of time."""
        floor = 1e-6 * covariance.diagonal() + 1e-12 * covariance.trace() + 1e-100
        sigma = np.linalg.cholesky(covariance + np.diag(floor))
        sizes = sigma.diagonal()
        shocks = np.tril(sigma / sizes[:, None], -1) + np.diag(np.log(sizes))
        return replace(self, shocks=shocks[None])


class Filtered(NamedTuple):
    """Each is (rows, variants, windows, size)."""

    errors: Array  # a reading less its prediction, or NaN where there is none
    variances: Array  # of those errors
    is_used: Flags
    predicted: Array  # the states before each row's readings, if they were asked for
    corrected: Array  # and after them

    @property
    def surprises(self) -> Array:
        return np.asarray(self.errors / np.sqrt(self.variances))


class Gate(NamedTuple):
    """It closes on a reading that is too far off, and opens again for one that is not."""

    deviations: Array  # (d,)
    may_close: Flags  # for each reading


def follow(
    models: Models,
    windows: Windows,
    withheld: Flags | None = None,
    gate: Gate | None = None,
    record: bool = False,
) -> Filtered:
    """Readings that are `withheld`, or that the `gate` shuts out, do not correct the filter.

    If the noise has one variant and the weights many, all use the first one's gains.
    """
    form = models.form
    n = len(form.centre)
    d = n - models.hidden
    readings = (windows.readings - form.centre[:d]) / form.size[:d]
    is_offered = ~np.isnan(readings) if withheld is None else ~np.isnan(readings) & ~withheld
    known = np.nan_to_num(readings)
    turns = form.periods / form.size
    advance = _Step(models, windows)
    sensors = np.square(models.noise)[..., None]

    rows, count = windows.rows.shape
    x = np.zeros((len(models.weights), count, n))
    P = np.tile(FIRST_VARIANCE * np.eye(n), (len(sensors), count, 1, 1))
    errors = np.empty((rows, *x.shape[:2], d))
    variances = np.empty((rows, *P.shape[:2], d))
    is_used = np.tile(is_offered[:, None], (1, len(sensors), 1, 1))
    last_refusals = np.full(is_used.shape[1:], -np.inf)
    predicted, corrected = np.empty((2, rows * record, *x.shape))
    for row in range(rows):
        x, P = advance(x, P, row - 1) if row else (x, P)
        predicted[row : row + 1] = x
        for i in range(d):  # the sensors' noises are independent, so each can be taken alone
            error = known[row, :, i] - x[..., i]
            if turns[i] < math.inf:
                error -= turns[i] * np.round(error / turns[i])
            variance = np.abs(P[..., i, i]) + sensors[:, i]
            if gate is not None:
                may_refuse = gate.may_close[row, :, i] | (row <= last_refusals[..., i] + WARY)
                is_far = np.square(error) > gate.deviations[i] ** 2 * variance
                is_refused = is_used[row, ..., i] & may_refuse & is_far
                is_used[row, ..., i] &= ~is_refused
                last_refusals[is_refused, i] = row
            gain = P[..., i] * (is_used[row, ..., i] / variance)[..., None]
            x = x + gain * error[..., None]
            P = P - gain[..., None] * P[..., None, i, :]
            errors[row, ..., i] = error
            variances[row, ..., i] = variance
        corrected[row : row + 1] = x
    errors = np.nan_to_num(errors, copy=False, nan=1e9).clip(-1e9, 1e9)  # of a model that runs away
    errors += 0 * readings[:, None]
    return Filtered(errors, variances, is_used, predicted, corrected)


class _Step:
    """From the estimates and the covariances at one row to those at the next."""

    def __init__(self, models: Models, windows: Windows) -> None:
        form = models.form
        self._models = models
        fastest = np.abs(form.rates(models.weights[0])).max()
        self._fastest = min(fastest, FASTEST / windows.usual_interval)
        self._pieces = PIECES if models.delay.any() or windows.skips_rows else 1
        if not form.is_linear:  # each piece then costs as much as a step
            needed = 1 + int(PIECES * self._fastest * windows.usual_interval)
            self._pieces = min(self._pieces, needed)
        self._lengths = windows.intervals / self._pieces
        delays, self._delay_of = np.unique(models.delay, return_inverse=True)
        each = [windows.actions(models.delays(delay), self._pieces) for delay in delays]
        self._actions = np.stack(each, axis=1)

        intervals, self._interval_of = windows.distinct_intervals
        gains = len(models.shocks)
        slopes = models.slopes if form.is_linear else models.slopes[:gains]
        F, integral, W = exact_steps(slopes, models.sigma, intervals / self._pieces)
        whole, self._W, pushes = F, W, [integral]
        for _ in range(self._pieces - 1):
            whole = F @ whole
            self._W = W + F[:gains] @ self._W @ F[:gains].mT
            pushes.insert(0, F @ pushes[0])
        self._F = whole[:gains]
        if form.is_linear:
            offset = sum(pushes) @ models.weights[:, None, :1].mT
            B = models.weights[:, None, 1 + form.width :].mT
            self._matrices = np.concat([whole, offset, *(own @ B for own in pushes)], axis=-1)
            u = (self._actions - form.action_centre) / form.action_size
            side_by_side = u.reshape(*u.shape[:3], math.prod(u.shape[3:]))
            self._inputs = np.insert(side_by_side, 0, 1, axis=-1)

    def __call__(self, x: Array, P: Array, step: int) -> tuple[Array, Array]:
        form = self._models.form
        own = self._interval_of[step] if self._F.shape[1] > 1 else slice(None)
        F = self._F[:, own]
        P = F @ P @ F.mT + self._W[:, own]
        if form.is_linear:
            inputs = self._inputs[step, self._delay_of]
            return np.matvec(self._matrices[:, own], np.concat([x, inputs], axis=-1)), P
        state = form.centre + form.size * x
        lengths = self._lengths[step]
        for action in np.moveaxis(self._actions[step, self._delay_of], 2, 0):
            state = form.step(self._models.weights, state, action, lengths, self._fastest)
        return (state - form.centre) / form.size, P


def exact_steps(A: Array, sigma: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """exp(A t), its integral, and the noise's covariance, each (variants, lengths, n, n).

    They come from a series over a short time, which is then doubled.
    """
    reach = np.nan_to_num(np.abs(A).sum(axis=2).max() * lengths.max() / SHORT)
    doublings = min(max(math.frexp(reach)[1], 0), 30)
    short = lengths[:, None, None] / 2**doublings
    X = A[:, None] * short
    one = np.eye(A.shape[1])
    series = one + X / 2 @ (one + X / 3 @ (one + X / 4))
    F = one + X @ series
    integral = short * series
    jolts = series[: len(sigma)] @ sigma[:, None]
    W = short * jolts @ jolts.mT
    for _ in range(doublings):
        W = W + F[: len(sigma)] @ W @ F[: len(sigma)].mT
        integral = integral + F @ integral
        F = F @ F
    return F, integral, W
