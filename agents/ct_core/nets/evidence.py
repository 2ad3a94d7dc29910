"""Bayesian linear regression, in which the evidence chooses the features, priors and noise."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from ct_core.nets.array_module import size_of
from custom_envs.checks import Array

LEAST_NOISE = 1e-9  # a target's unexplained share of its variance; float32 data tell little more
LEAST_LOG_ODDS = 8  # for a target's optional features
ITERATIONS = 10


class Posterior(NamedTuple):
    """Independent Gaussian weights for each of d targets, on the p features that any one uses."""

    kept: NDArray[np.intp]  # (p,)
    mean: Array  # (p, d)
    roots: Array  # (d, p, p): times its transpose, each is a covariance
    noise: Array  # (d, d): the symmetric root of the covariance of the residuals


def regress(features: Array, targets: Array, required: int) -> Posterior:
    """Fit (N, d) targets. Only the first `required` columns of `features` are sure to be kept."""
    scales, sizes = size_of(features), size_of(targets)
    x, y, optional = features / scales, targets / sizes, features.shape[1] - required
    wants_more = _wants_more(x[:, :required], x[:, required:], y)
    priors = np.ones((y.shape[1], x.shape[1]))
    priors[:, required:] = wants_more[:, None] / max(optional, 1)
    gram = x.T @ x
    fits = [
        _fit(x, gram, target, prior, required) for target, prior in zip(y.T, priors, strict=True)
    ]
    kept = np.unique(np.concatenate([used for used, *_ in fits]))
    means, roots = np.zeros((len(kept), len(fits))), np.zeros((len(fits), len(kept), len(kept)))
    for j, (used, mean, root, _) in enumerate(fits):
        rows, units = np.searchsorted(kept, used), sizes[j] / scales[used]
        means[rows, j], roots[j][np.ix_(rows, rows)] = mean * units, root * units[:, None]
    residuals = (targets - features[:, kept] @ means) / np.sqrt([spare for *_, spare in fits])
    variances, axes = np.linalg.eigh(residuals.T @ residuals)
    return Posterior(kept, means, roots, axes * np.sqrt(variances.clip(0)) @ axes.T)


def _wants_more(required: Array, optional: Array, targets: Array) -> NDArray[np.bool_]:
    """For each target, whether one prior for all the optional features clearly beats none."""
    basis = linalg.orth(required)
    if (spare := len(required) - basis.shape[1]) < 10 or not optional.size:
        return np.zeros(targets.shape[1], bool)
    rest, residuals = (part - basis @ (basis.T @ part) for part in (optional, targets))
    strengths, directions = np.linalg.eigh(rest.T @ rest)
    along, total = np.square(directions.T @ (rest.T @ residuals)), np.square(residuals).sum(axis=0)
    priors, floor = np.logspace(-7, 3, 21)[:, None], LEAST_NOISE * len(targets)
    gains = 1 + priors * strengths.clip(0)
    unexplained = (total - priors / gains @ along).clip(0) + floor
    evidence = spare * np.log((total + floor) / unexplained) - np.log(gains).sum(axis=1)[:, None]
    return np.asarray(evidence.max(axis=0) / 2 > LEAST_LOG_ODDS)


def _fit(
    x: Array, gram: Array, target: Array, prior: Array, required: int
) -> tuple[NDArray[np.intp], Array, Array, float]:
    """MacKay's updates of the noise and of each weight's prior variance, which prune the features.

    Returns those used, their weights' mean and root, and the degrees of freedom that are left.
    """
    used, noise, moments, count = np.flatnonzero(prior), 1e-4, x.T @ target, len(target)
    prior = prior[used]
    for step in range(ITERATIONS + 1):
        spread, own, identity = np.sqrt(prior), gram[np.ix_(used, used)], np.eye(len(used))
        factor = linalg.cholesky(spread[:, None] * own * spread / noise + identity)
        root = spread[:, None] * linalg.solve_triangular(factor, identity)
        mean = root @ (root.T @ moments[used]) / noise
        determined = (1 - np.square(root).sum(axis=1) / prior).clip(1e-12)
        spare = max(count - determined.sum(), 1)
        if step < ITERATIONS:
            squares = target @ target - mean @ (2 * moments[used] - own @ mean)
            noise = max(squares / spare, LEAST_NOISE)
            # A prior of its own would make much of a doubtful weight, so those share one.
            own_priors = np.square(mean) / determined
            is_doubtful = (used < required) & (own_priors < 12 * np.square(root).sum(axis=1))
            shared = np.square(mean) @ is_doubtful / max(determined @ is_doubtful, 1e-12)
            prior = np.where(is_doubtful, shared, own_priors).clip(0.03 * noise / count, 1e3)
            stays = (used < required) | (determined > 0.02) | (step < 3)
            used, prior = used[stays], prior[stays]
    return used, mean, root, spare
