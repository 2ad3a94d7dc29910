"""The second move: Newton's method for a controller's weights, on paths with the real noise.

With each path's noise held fixed, F = ds'/ds, G = ds'/da and K = da/ds, a backward pass gives

    g_k = r_a + G' lambda_{k+1},        lambda_k = r_s + F' lambda_{k+1} + K' g_k

so the return's gradient in the weights is the sum of phi g'. Near a path, the value has the
curvature P of the mean closed loop, and an action has the curvature Q = -r_aa + G'PG. The step is
the regression of Q^-1 g on the features, and fresh paths choose its length.

Most of the noise in lambda is -P w, where w is what the noise added to a step. That has the mean 0,
so it is taken out, and a few paths then serve as well as thousands.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde.runaways import runs_away, usual_size
from custom_envs.solver.derivatives import curvatures, expand, finite, last_curvatures, points_of
from custom_envs.solver.policy import Basis, Controller, random_bumps
from custom_envs.solver.testbed import Indices, Testbed, Traces
from custom_envs.solver.trials import best_of, lead_of, tempered

FIRST_POINTS, FEWEST_PATHS = 3000, 8  # steps in all the paths of the first batch
MOST_ENTRIES = 2**24  # of a batch's Jacobians, and of its features
BUMPS, TIMED = 96, 1 / 3  # and the share of them that reads the time
SLOPES = 0.2, 1.0  # of the bumps, over the spread of the states
OF_THE_CONSTANT, OF_A_GAIN = 10, 4  # the profiles in time that a step may give them
END_RATES = 4, 20  # of two profiles that rise towards the end, as a terminal reward's gain does
TRIALS = (3e-4, 0.8), (3e-4, 0.25), (0.03, 0.8)  # the bumps' ridge, and the share of the step
LINEAR_RIDGE = 0.003  # of the bumps'
SHORTENING = 0.3  # of all the steps, after none has gained
FAILURES = 3  # in a row, after which it ends
SETTLED = 5e-4  # of the stake: a step that promises less is not tried
SPAN, MOST_CURVATURES = 0.2, 64  # their differences' span, over the spread of the paths
GAIN_NUDGE = 1e-3  # the bumps are in float32
LARGEST_COSTATE = 20  # times the upper quartile: a path that is about to tip has a far larger one
LARGEST_WEIGHT = 10  # of a point in the regression, over the mean one
HELD_WEIGHT = 0.02  # of a point at which the action is clipped
LONGEST_STEP = 10  # of an action that costs nothing, over its spread
WORK_PER_TERM, WORK_PER_PRODUCT = 2e-8, 2e-11  # of the regression
TINY = 1e-300


class Improved(NamedTuple):
    controller: Controller
    unexplained: float  # what the points' own steps promise and no controller gets, over the stake


class _Wishes(NamedTuple):
    """Q is taken as one `shape` times a weight. The actions are in units of `sizes`."""

    gradients: Array  # g, for each point that was played
    weights: Array
    shape: Array
    sizes: Array


def improve(testbed: Testbed, controller: Controller, zero_return: float, work: float) -> Improved:
    """Steps until they promise no more, or the work is done. A doubtful one doubles the paths."""
    deadline = testbed.budget.spent + work
    entries = testbed.steps * max(testbed.size * testbed.state_size, 2 * BUMPS)
    most_paths = 2 * max(MOST_ENTRIES // entries // 2, 1)
    count = min(2 * (max(FIRST_POINTS // testbed.steps, FEWEST_PATHS) // 2), most_paths)
    paths = testbed.compare([controller], count).chosen(0)
    failures = 0
    while True:
        size = usual_size(paths.returns)
        paths = paths.chosen(~runs_away(paths.returns, paths.returns))
        stake = min(size, max(paths.returns.mean() - zero_return, paths.returns.std())) + TINY
        bent = controller
        if not len(controller.basis.factors):
            bent = controller.in_basis(basis_along(testbed, paths, BUMPS, TIMED))
        wishes = _wishes(testbed, controller, paths)
        candidates, promised, possible = _steps(testbed, bent, paths, wishes, failures)
        if not promised > SETTLED * stake:
            break
        rivals = [controller, *candidates]
        tried = testbed.compare(rivals, count)
        best = best_of(tried.returns)
        returns = tempered(tried.returns)
        gain, error = lead_of(returns[best] - returns[0])
        if gain < error:  # or the luckiest of the candidates would always win
            best = 0
        controller, paths = rivals[best], tried.chosen(best)
        is_doubtful = gain < np.maximum(2 * error, promised * SHORTENING**failures / 10)
        failures = 0 if best else failures + 1
        is_stuck = failures == FAILURES or (is_doubtful and count == most_paths)
        if is_stuck or testbed.budget.spent > deadline:
            break
        count = min(count * (2 if is_doubtful else 1), most_paths)
    return Improved(controller, possible / stake)


def basis_along(testbed: Testbed, paths: Traces, bumps: int, timed: float) -> Basis:
    """With bumps among these paths. Half of them bend a gain, and the others the constant."""
    steps, rows = np.nonzero(paths.is_live[:-1])
    seen = testbed.observe(paths.states[steps, rows])
    basis = testbed.basis.centred(seen)
    x = basis.inputs(seen, testbed.times[steps])
    basis = basis.with_bumps(*random_bumps(x, bumps, SLOPES, testbed.rng, timed))
    basis.factors[1::2] = np.arange(bumps // 2) % basis.coordinates
    return basis


def _wishes(testbed: Testbed, controller: Controller, paths: Traces) -> _Wishes:
    is_live = paths.is_live[:-1]
    sizes = np.maximum(points_of(testbed, paths)[is_live].std(axis=0), 1e-3 * testbed.sizes)
    gradients, Q = (part[is_live] for part in _backward_pass(testbed, controller, paths, sizes))
    excess = (paths.actions - testbed.clipped(paths.actions))[is_live]
    is_held = gradients * excess > 0  # a clipped action counts if its slope leads back inside
    gradients[is_held] = 0

    traces = np.einsum("pii->p", Q) + TINY
    mean = np.average(Q, 0, np.minimum(1, LARGEST_WEIGHT * np.median(traces) / traces))
    least = np.sqrt(np.square(gradients).mean(axis=0)) / LONGEST_STEP
    floor = np.diag(np.maximum(least - mean.diagonal(), 1e-9 * mean.diagonal() + TINY))
    weights = np.tensordot(Q + floor, np.linalg.inv(mean + floor)) / len(mean)
    weights *= np.where(is_held.all(axis=1), HELD_WEIGHT, 1)
    gradients /= np.maximum(weights / LARGEST_WEIGHT, 1)[:, None]
    weights = weights.clip(1e-3, LARGEST_WEIGHT)
    return _Wishes(gradients, weights, mean + floor, sizes[testbed.state_size :])


def _backward_pass(
    testbed: Testbed, controller: Controller, paths: Traces, sizes: Array
) -> tuple[Array, Array]:
    """g and Q, for each step and path."""
    d = testbed.state_size
    is_live = paths.is_live[:-1]
    steps = np.nonzero(is_live)[0]
    z = points_of(testbed, paths)[is_live]
    near = expand(testbed, paths, sizes)
    gains = _gains(testbed, controller, paths, sizes)
    mirrored = testbed.step(z, -paths.normals[is_live], steps)
    surprises = np.zeros_like(near.after)
    surprises[is_live] = finite(testbed.difference(near.after[is_live], mirrored) / (2 * sizes[:d]))

    few = testbed.rng.choice(len(z), min(len(z) // (2 * testbed.size) ** 2 + 1, MOST_CURVATURES))
    spans = np.full(len(few), SPAN)
    bend = curvatures(testbed, z[few], steps[few], sizes, spans).mean(axis=0)
    ends = paths.states[-1, : len(few)]
    P = last_curvatures(testbed, ends, sizes, spans[: len(ends)]).mean(axis=0)
    P *= paths.is_live[-1].mean()
    live_counts = np.maximum(is_live.sum(axis=1), 1)[:, None, None]
    mean_jacobians = near.jacobians.sum(axis=1) / live_counts
    mean_gains = gains.sum(axis=1) / live_counts

    costates = near.last_slopes
    gradients = np.empty_like(paths.actions)
    later_P = np.empty((testbed.steps, 1, d, d))
    closed = np.eye(testbed.size, d)
    for k in reversed(range(testbed.steps)):
        later_P[k] = P
        J = mean_jacobians[k]
        q = near.slopes[k] + np.vecmat(costates, near.jacobians[k]) + surprises[k] @ (P @ J)
        gradients[k] = q[:, d:]
        costates = _tamed(q[:, :d] + np.vecmat(q[:, d:], gains[k]))
        closed[d:] = mean_gains[k]
        P = (closed.T @ (testbed.discounts[k] * bend + J.T @ P @ J) @ closed).clip(-1e100, 1e100)
    testbed.budget.spend(testbed.steps * testbed.work_of(4 * len(costates)))
    G = near.jacobians[..., d:]
    Q = testbed.discounts[:, None, None, None] * bend[d:, d:] + G.mT @ (later_P @ G)
    return finite(gradients), finite(Q)


def _tamed(costates: Array) -> Array:
    lengths = np.abs(costates).sum(axis=1, keepdims=True)
    felt = np.sort(lengths[lengths > 0])
    if not len(felt):
        return costates
    longest = LARGEST_COSTATE * felt[3 * len(felt) // 4]
    return np.asarray(costates * (longest / np.maximum(lengths, longest)))


def _gains(testbed: Testbed, controller: Controller, paths: Traces, sizes: Array) -> Array:
    """K, (steps, N, m, D). An action that is clipped does not follow the state."""
    d = testbed.state_size
    moves = np.diag(GAIN_NUDGE * sizes[:d])
    nudged = (testbed.observe(paths.states[:-1] + move) for move in moves)
    changes = np.stack([controller(seen, testbed.times) - paths.actions for seen in nudged], -1)
    is_free = (paths.actions == testbed.clipped(paths.actions)) & paths.is_live[:-1, :, None]
    return np.asarray(changes * (is_free / (GAIN_NUDGE * sizes[d:]))[..., None])


def _steps(
    testbed: Testbed, controller: Controller, paths: Traces, wishes: _Wishes, failures: int
) -> tuple[list[Controller], float, float]:
    """Candidates, the gain that the first promises, and what a step for each point would."""
    basis = controller.basis
    columns, profiles = _terms(testbed, basis)
    phi = basis(testbed.observe(paths.states[:-1]), testbed.times[:, None])
    terms = (phi.take(columns, axis=-1) * profiles[:, None])[paths.is_live[:-1]]
    targets = np.linalg.solve(wishes.shape, wishes.gradients.T).T
    moments = terms.T @ targets
    terms *= np.sqrt(wishes.weights)[:, None]
    gram = terms.T @ terms
    gram += np.diag(1e-9 * gram.diagonal())
    testbed.budget.spend(terms.size * (WORK_PER_TERM + len(gram) * WORK_PER_PRODUCT))

    is_linear = columns < len(basis.gates)
    ridges = np.diag(np.where(is_linear, LINEAR_RIDGE, 1)) * wishes.weights.sum()
    changes = [np.linalg.solve(gram + ridge * ridges, moments) for ridge, _ in TRIALS]
    knots = slice(1 if basis.horizon == math.inf else None)
    known = controller.weights_at(testbed.times[knots])
    candidates = []
    for change, (_, share) in zip(changes, TRIALS, strict=True):
        step = np.zeros((len(profiles[knots]), *controller.weights.shape[1:]))
        np.add.at(step.swapaxes(0, 1), columns, profiles[knots].T[..., None] * change[:, None])
        step *= share * SHORTENING**failures * wishes.sizes
        candidates.append(replace(controller, weights=known + step))
    promised = np.vdot(changes[0] @ wishes.shape, moments)
    possible = np.vecdot(wishes.gradients, targets) @ (1 / wishes.weights)
    return candidates, promised / (2 * len(paths.returns)), possible / (2 * len(paths.returns))


def _terms(testbed: Testbed, basis: Basis) -> tuple[Indices, Array]:
    """A step is a sum of features times profiles in time: each term's feature, and its profile."""
    counts = np.ones(basis.count, int)
    if basis.horizon < math.inf:
        counts[: basis.coordinates] = OF_A_GAIN
        counts[basis.one] = OF_THE_CONSTANT
    counts[basis.coordinates] = 0  # the time itself
    passed = testbed.times / basis.horizon
    cosines = np.cos(np.pi * np.outer(passed, np.arange(OF_THE_CONSTANT - len(END_RATES))))
    profiles = np.insert(cosines, [1, 2], np.exp(np.outer(passed - passed[-1], END_RATES)), axis=1)
    each = np.concat([np.arange(count) for count in counts])
    return np.arange(basis.count).repeat(counts), profiles[:, each]
