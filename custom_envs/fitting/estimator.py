"""The prediction-error method: the model under which a filter is least surprised by a log.

The loss is the negative log-likelihood of the filter's errors, with heavy tails. It holds for any
intervals, for missing readings and under feedback, and it tells the sensors' noise from the
plant's. Each step of the search also gives what the log would say without each of its folds.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.fitting.kalman import Filtered, Models, follow
from custom_envs.fitting.windows import FOLDS, Windows

FREEDOM = 10.0  # of Student's law for the errors
TAIL_WEIGHT = 12.6  # in place of FREEDOM + 1, so that normal errors get their own variance
ITERATIONS = 25
SETTLED = 0.02, 3e-5  # a step that gains less, in all and for each reading, is the last
DAMPINGS = np.array([0.01, 1, 1, 100])  # of the steps that are tried together, over the last one's
NOISE_STRIDES = np.array([1, 1, 3, 1])  # likewise: a noise that is far too large falls slowly
FOLD_DAMPINGS = np.array([1e-7, 1e-5, 1e-3, 0.1])
LONGEST_DELAY_MOVE = 3  # steps
NUDGE = 1e-6
MOST_CORRELATED = 4  # states: with more, the correlations of their noises keep their first guess
MOST_SLOPES = 2**23  # weights x readings
MOST_WEIGHTS = 160, 64  # of a linear model and of another, beyond which they are only regressed
REGRESSIONS = 4
SHARES = np.array([0, 0.3, 1])  # of a regression's change, which are tried together
RIDGE = 1e-4  # on a nonlinear term, as a share of its mean square


class Estimate(NamedTuple):
    model: Models  # a single variant
    without_folds: Models  # a variant for each fold that is left out
    loss: float


def losses(filtered: Filtered) -> Array:
    """(variants, rows, windows)."""
    of_errors = TAIL_WEIGHT * np.log1p(np.square(filtered.surprises) / FREEDOM)
    each = np.where(np.isnan(filtered.errors), 0, of_errors + np.log(filtered.variances))
    return np.asarray(np.nan_to_num(each.sum(axis=3) / 2, nan=1e100).swapaxes(0, 1))


def estimated(
    model: Models, windows: Windows, moves_delay: bool, iterations: int = ITERATIONS
) -> Estimate:
    """A small model by Fisher's scoring. A large one gets only its noise that way."""
    if is_small(model):
        return scored(model, windows, _Free(True, moves_delay, True), iterations)
    for _ in range(REGRESSIONS):
        changes = regressed(model, windows)[0]
        tried = replace(model, weights=model.weights + np.multiply.outer(SHARES, changes[-1]))
        share = SHARES[losses(follow(tried, windows)).sum(axis=(1, 2)).argmin()]
        model = replace(model, weights=model.weights + share * changes[-1])
        if not share:
            break
    found = noise_of(model, windows)
    others = replace(found.without_folds, weights=model.weights + changes[:-1] - changes[-1])
    return found._replace(without_folds=others)


def noise_of(model: Models, windows: Windows) -> Estimate:
    return scored(model, windows, _Free(False, False, True), ITERATIONS // 3)


def for_free_runs(model: Models, windows: Windows, moves_delay: bool) -> Estimate:
    """As if all the noise were the sensors'. A plant of another form is then followed longer."""
    calm = replace(model, shocks=model.shocks - 30 * np.eye(model.shocks.shape[1]))
    misses = np.nanmedian(np.abs(follow(calm, windows).errors), axis=(0, 2))
    calm = replace(calm, log_noise=np.log(2 * misses + 1e-9))
    return scored(calm, windows, _Free(True, moves_delay, False), ITERATIONS // 2)


def is_small(model: Models) -> bool:
    return bool(model.weights[0].size <= MOST_WEIGHTS[not model.form.is_linear])


def regressed(model: Models, windows: Windows) -> tuple[Array, float]:
    """A change of the weights, from a regression of the filter's corrections on the terms.

    Those are taken where the filter expected the state, so that they hold none of the step's noise.
    Gives the change without each fold and with all, and the log-likelihood that it should gain.
    """
    form = model.form
    filtered = follow(model, windows, record=True)
    is_step = windows.is_real[1:] & filtered.is_used[:-1, 0].any(axis=-1)
    is_step[: model.hidden] = False  # the filter is still finding the hidden states
    before, predicted, corrected = (
        own[:, 0][is_step]
        for own in (filtered.corrected[:-1], filtered.predicted[1:], filtered.corrected[1:])
    )
    actions = windows.actions(model.delays(model.delay[0]))[is_step][:, 0]
    terms = form.terms(form.centre + form.size * (before + predicted) / 2, actions)
    surprises = np.nan_to_num(filtered.surprises[1:, 0][is_step])
    squares = np.square(surprises).mean(axis=1)
    trust = 1 / np.sqrt(1 + squares / (FREEDOM * np.median(squares) + 1e-300))
    table = np.hstack([terms * windows.intervals[is_step, None], corrected - predicted, surprises])
    table = np.nan_to_num(table * trust[:, None]).clip(-1e50, 1e50)
    parts = (table[windows.folds[1:][is_step] == fold] for fold in range(FOLDS))
    moments = np.array([own.T @ own for own in parts])
    total = moments.sum(axis=0)
    count = form.count
    is_nonlinear = np.arange(count) >= form.linear_count
    ridge = np.diag(np.where(is_nonlinear, RIDGE, 1e-12) * total.diagonal()[:count] + 1e-300)
    others = np.concat([total - moments, [total]])[:, :count]
    n = len(form.centre)
    present = np.pad(model.weights[0], ((0, 0), (0, surprises.shape[1])))
    pulls = others[..., count:] - ridge @ present
    changes, effects = np.dsplit(np.linalg.solve(others[..., :count] + ridge, pulls), [n])
    explained = np.vecdot(effects[-1].T, pulls[-1, :, n:].T)
    shares = explained / (total.diagonal()[-len(explained) :] + 1e-300)
    return changes, float(-len(table) / 2 * np.log1p(-shares.clip(0, 0.999)).sum())


class _Free(NamedTuple):
    """Which parts of a model the search may change. It may always change the sensors' noise."""

    weights: bool
    delay: bool
    shocks: bool


class _Parameters:
    """The free numbers of a model in a row: those of its dynamics, and then those of its noise."""

    def __init__(self, model: Models, free: _Free, interval: float) -> None:
        n = len(model.form.centre)
        shocks = np.tri(n, dtype=bool) if n <= MOST_CORRELATED else np.eye(n, dtype=bool)
        self._masks = {
            "weights": np.full(model.weights.shape[1:], free.weights),
            "delay": np.array(free.delay),
            "log_noise": np.ones(model.log_noise.shape[1], bool),
            "shocks": shocks & free.shocks,
        }
        self._units = {"weights": 1 / interval, "delay": interval}
        self._ends = np.cumsum([mask.sum() for mask in self._masks.values()])
        self.of_dynamics, self.count = self._ends[[1, -1]]

    def moved(self, model: Models, moves: Array) -> Models:
        """A variant of a single model for each row of `moves`."""
        parts = {}
        each = np.hsplit(moves, self._ends[:-1])
        for (name, mask), own in zip(self._masks.items(), each, strict=True):
            parts[name] = getattr(model, name).repeat(len(moves), axis=0)
            parts[name][:, mask] += own * self._units.get(name, 1)
        reach = LONGEST_DELAY_MOVE * self._units["delay"]
        shortest = np.maximum(model.delay - reach, 0)
        parts["delay"] = parts["delay"].clip(shortest, model.delay + reach)
        return replace(model, **parts)


def scored(model: Models, windows: Windows, free: _Free, iterations: int) -> Estimate:
    """Fisher's scoring, with Marquardt's damping."""
    parameters = _Parameters(model, free, windows.usual_interval)
    windows = windows.at_most(MOST_SLOPES // (parameters.count * windows.readings.shape[2]))
    tolerance = SETTLED[0] + SETTLED[1] * np.isfinite(windows.readings).sum()
    is_noise = np.arange(parameters.count) >= parameters.of_dynamics
    damping = 1e-4
    for _ in range(iterations):
        loss, slopes, curvatures = _derivatives(model, windows, parameters)
        slope, curvature = slopes.sum(axis=0), curvatures.sum(axis=0)
        floor = np.where(is_noise, 1, 1e-9 * curvature.diagonal().mean() + 1e-100)
        scale = np.diag(curvature.diagonal() + floor)
        gain = 0.0
        while gain <= 0 and damping < 1e3:
            damped = curvature + np.multiply.outer(damping * DAMPINGS, scale)
            moves = np.linalg.solve(damped, -slope)
            moves[:, is_noise] = (moves[:, is_noise] * NOISE_STRIDES[:, None]).clip(-2, 2)
            tried = losses(follow(parameters.moved(model, moves), windows)).sum(axis=(1, 2))
            best = int(tried.argmin())
            gain = loss - tried[best]
            damping = max(damping * (DAMPINGS[best] if gain > 0 else 1e4), 1e-8)
        if gain > 0:
            model = parameters.moved(model, moves[best, None])
            loss -= gain
        if not gain > tolerance:
            break

    # For the log without each fold: the best of some steps from here.
    others = curvature - curvatures + FOLD_DAMPINGS[:, None, None, None] * scale
    moves = np.linalg.solve(others, (slopes - slope / FOLDS)[..., None])[..., 0] * ~is_noise
    tried = losses(follow(parameters.moved(model, np.vstack(moves)), windows))
    is_kept = windows.folds != np.arange(FOLDS)[:, None, None]
    chosen = (tried.reshape(-1, *is_kept.shape) * is_kept).sum(axis=(2, 3)).argmin(axis=0)
    return Estimate(model, parameters.moved(model, moves[chosen, np.arange(FOLDS)]), loss)


def _derivatives(
    model: Models, windows: Windows, parameters: _Parameters
) -> tuple[float, Array, Array]:
    """The loss, and each fold's share of its gradient and of its expected curvature.

    The filter's gains are optimal, so a change of the dynamics may leave them as they are.
    """
    nudges = NUDGE * np.eye(parameters.count + 1, parameters.count, -1)
    is_read = ~np.isnan(windows.readings)
    first = 1 + parameters.of_dynamics
    of_noise = follow(parameters.moved(model, np.vstack([nudges[:1], nudges[first:]])), windows)
    errors, variances = (np.moveaxis(own, 1, 0)[:, is_read] for own in of_noise[:2])
    if parameters.of_dynamics:
        others = parameters.moved(model, nudges[:first]).with_noise_of(model)
        of_dynamics = np.moveaxis(follow(others, windows).errors, 1, 0)[:, is_read]
        errors = np.vstack([errors[:1], of_dynamics[1:] - of_dynamics[0] + errors[0], errors[1:]])
    deviations = np.sqrt(variances[0])
    surprises = errors[0] / deviations
    trust = TAIL_WEIGHT / (FREEDOM + surprises**2)
    of_errors = np.nan_to_num((errors[1:] - errors[0]) / (NUDGE * deviations) * np.sqrt(trust))
    of_variances = np.nan_to_num(np.log(variances[1:] / variances[0]) / NUDGE)

    folds = np.broadcast_to(windows.folds[..., None], is_read.shape)[is_read]
    slopes = np.empty((FOLDS, parameters.count))
    curvatures = np.empty((FOLDS, parameters.count, parameters.count))
    noise = slice(parameters.of_dynamics, None)
    for fold in range(FOLDS):
        own = folds == fold
        J, K = of_errors[:, own], of_variances[:, own]
        slopes[fold] = J @ (surprises * np.sqrt(trust))[own]
        slopes[fold, noise] += K @ (1 - trust * surprises**2)[own] / 2
        curvatures[fold] = J @ J.T
        curvatures[fold, noise, noise] += K @ K.T / 2
    return float(losses(of_noise)[0].sum()), np.nan_to_num(slopes), curvatures
