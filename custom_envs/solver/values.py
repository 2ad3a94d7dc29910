"""The third move: a backward sweep of values, for what a path's derivative does not see.

That is an exit, a jump in the reward, or what a kick of the noise may bring about. From the last
step to the first, the sweep takes states of paths that stray further than the plant's, and

    Q(s, a) = r(s, a) + the mean of v_next(s') over two opposite noises

It fits the policy to a Newton step on Q, and then v to Q under that policy. Each fit is of the
change since the next step, so that a ridge slows a change and does not flatten the function.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from custom_envs.checks import Array
from custom_envs.solver.derivatives import points_of
from custom_envs.solver.guesses import action_sizes
from custom_envs.solver.policy import TIME, Basis, Controller, random_bumps
from custom_envs.solver.testbed import Testbed, Traces

PATHS = 256
LOUDNESS = 1.5
SHAKE = 3.0  # of the wildest path's actions, over their usual spread
SHAKES = 4  # in an episode
LOST = 0.02  # the share of the paths that is left out, as runaways would stretch the features
WINDOW = 0.15  # of the episode: how far from a step its states are taken
FEWEST_POINTS, MOST_POINTS = 500, 1500  # for each step
OWN_BUMPS, MOST_OWN_BUMPS, JOINT_BUMPS = 12, 160, 130  # for each coordinate; in all; across them
SLOPES = 0.4, 3.0  # of those across them, over the spread of the states
TAIL = 0.002  # the share of the states that lies beyond a coordinate's first or last bump
OVERLAP = 0.6  # a bump's slope times the distance to the next
RIDGE, LAST_RIDGE = 1e-3, 1e-8  # the last step has no later fit to begin from
LAST_ITERATIONS = 4  # of Newton's, likewise
SPAN = 0.3  # of the differences in an action, over the actions' spread
LONGEST_STEP = 6  # spans
MARGIN = 2  # spans: the policy aims so far past a bound, to stay on it
WORK_PER_VALUE, WORK_PER_FIT = 3e-7, 5e-6  # for each point

Fit = Callable[[Array], Array]
"""From targets at some points to the weights of the features."""


class _Value(NamedTuple):
    """Linear in the policy's features, and in the squares of their coordinates."""

    testbed: Testbed
    basis: Basis
    weights: Array

    def design(self, states: Array) -> Array:
        phi = self.basis(self.testbed.observe(states), 0.0)
        return np.hstack([phi, np.square(phi[:, : self.basis.coordinates])])

    def __call__(self, states: Array) -> Array:
        """`design` times the weights, in a third of the time."""
        self.testbed.budget.spend(len(states) * WORK_PER_VALUE)
        x = self.basis.inputs(self.testbed.observe(states), 0.0)
        linear, of_bumps, of_squares = np.split(self.weights, [x.shape[1], self.basis.count])
        bumps = self.basis.bumps(x) @ of_bumps.astype(np.float32)
        return np.asarray(x @ linear + bumps + np.square(x[:, :TIME]) @ of_squares)


class _Worth(NamedTuple):
    """Q at one step, in N states. `noise` has their draws, and then the opposite ones."""

    testbed: Testbed
    value: _Value
    step: int
    states: Array
    noise: Array

    def reached(self, actions: Array, sides: int = 2) -> Array:
        z = np.tile(np.hstack([self.states, actions]), (sides, 1))
        return self.testbed.step(z, self.noise[: len(z)], self.step)

    def __call__(self, actions: Array, after: Array) -> Array:
        """Where it is not finite, it is the worst of the others."""
        testbed = self.testbed
        ahead, has_ended = testbed.ending(after, self.step)
        ahead += np.where(has_ended, 0, math.exp(-testbed.beta * testbed.dt) * self.value(after))
        worth = testbed.reward(np.hstack([self.states, actions]), self.step)
        worth = worth + ahead.reshape(2, -1).mean(axis=0)
        is_sound = np.isfinite(worth)
        return np.asarray(np.where(is_sound, worth, worth.min(where=is_sound, initial=0)))

    def around(self, actions: Array, after: Array, move: Array) -> list[Array]:
        """For the actions plus and minus `move`. Unless it changes the noise, one step serves."""
        if self.testbed.simulator.system.has_controlled_diffusion:
            return [self(own, self.reached(own)) for own in (actions + move, actions - move)]
        shift = self.testbed.difference(self.reached(actions + move, 1), after[: len(actions)])
        shift = np.vstack([shift, shift])
        return [self(actions + x * move, self.testbed.wrapped(after + x * shift)) for x in (1, -1)]


def sweep(testbed: Testbed, controller: Controller, work: float) -> Controller | None:
    """A new controller for the states around those of this one, if it takes about this work."""
    paths, spread, work_per_step = _wide_paths(testbed, controller)
    steps, rows = np.nonzero(paths.is_live[:-1])
    states = paths.states[steps, rows]
    work_per_point = WORK_PER_FIT + (testbed.action_dim + 4) * (work_per_step + 4 * WORK_PER_VALUE)
    points = min(round(work / testbed.steps / work_per_point), MOST_POINTS)
    if points < FEWEST_POINTS:
        return None

    basis = _basis(testbed, testbed.observe(states))
    spans = np.minimum(SPAN * spread, (testbed.high - testbed.low) / 4)
    is_timed = basis.horizon < math.inf
    value = _Value(testbed, basis, np.zeros(basis.count + basis.coordinates))
    weights = np.zeros((testbed.steps + 1, basis.count, testbed.action_dim))
    for k in reversed(range(testbed.steps)):
        is_last = k == testbed.steps - 1
        nearness = np.exp(-np.abs(steps - k) / (WINDOW * testbed.steps) * is_timed)
        s = states[testbed.rng.choice(len(states), points, p=nearness / nearness.sum())]
        design = value.design(s)
        phi = design[:, : basis.count]
        fit = _regression(design, LAST_RIDGE if is_last else RIDGE)
        testbed.budget.spend(points * WORK_PER_FIT)
        # Signs have a normal draw's variance, and no scatter in their squares.
        signs = testbed.rng.choice([-1.0, 1.0], (points, testbed.simulator.normals_per_step))
        worth = _Worth(testbed, value, k, s, np.vstack([signs, -signs]))

        fit_policy = partial(fit, columns=basis.count)
        weights[k] = weights[k + 1]
        if is_last:
            weights[k] = fit_policy(testbed.clipped(controller(testbed.observe(s), k * testbed.dt)))
        for _ in range(LAST_ITERATIONS if is_last else 1):
            weights[k] += fit_policy(_changes(worth, phi @ weights[k], spans, phi, fit_policy))
        actions = testbed.clipped(phi @ weights[k])
        misses = worth(actions, worth.reached(actions)) - design @ value.weights
        value.weights[:] += fit(misses - misses.mean())
        value.weights[basis.one] += misses.mean()
    if is_timed:
        return Controller(basis, weights[:-1])
    return Controller(basis, weights[: testbed.steps // 8 + 1].mean(axis=0, keepdims=True))


def _changes(worth: _Worth, actions: Array, spans: Array, phi: Array, fit: Fit) -> Array:
    """Newton's step for each of the (N, m) actions, from differences of Q that are smoothed."""
    testbed = worth.testbed
    centre = actions.clip(testbed.low + spans, testbed.high - spans)
    after = worth.reached(centre)
    above, below = np.stack([worth.around(centre, after, move) for move in np.diag(spans)], -1)
    slopes = phi @ fit((above - below) / 2)
    bends = phi @ fit(2 * worth(centre, after)[:, None] - above - below)
    least = np.maximum(np.abs(slopes) / LONGEST_STEP, np.median(np.abs(bends), axis=0) / 10)
    wanted = centre + spans * slopes / np.maximum(bends, least + np.finfo(float).tiny)
    wanted = wanted.clip(testbed.low - MARGIN * spans, testbed.high + MARGIN * spans)
    is_further_out = testbed.clipped(wanted) == testbed.clipped(actions)
    is_further_out &= np.abs(actions - centre) > np.abs(wanted - centre)
    return np.where(is_further_out, 0, wanted - actions)


def _regression(design: Array, ridge: float) -> Callable[..., Array]:
    """A `Fit` on all the columns of `design`, or on so many of the first."""
    gram = design.T @ design
    gram += np.diag(ridge * (gram.diagonal() + gram.diagonal().mean()))
    factor = scipy.linalg.cholesky(gram, check_finite=False)

    def fit(targets: Array, columns: int | None = None) -> Array:
        own = factor[:columns, :columns], False
        moments = design[:, :columns].T @ targets
        return np.asarray(scipy.linalg.cho_solve(own, moments, check_finite=False))

    return fit


def _wide_paths(testbed: Testbed, controller: Controller) -> tuple[Traces, Array, float]:
    """Paths with more noise and shaken actions, the actions' spread, and a step's work on one.

    A fitted value is too hopeful beyond its states, and the policy would head there.
    """
    usual = testbed.compare([controller], PATHS // 8).chosen(0)
    actions = testbed.clipped(usual.actions[usual.is_live[:-1]])
    spread = np.maximum(actions.std(axis=0), action_sizes(testbed) / 2)
    sizes = np.linspace(0, SHAKE, PATHS)[:, None] * spread
    shakes = sizes * testbed.rng.standard_normal((SHAKES, *sizes.shape))

    def act(states: Array, step: int) -> Array:
        actions = controller(testbed.observe(states[0]), step * testbed.dt)
        return np.asarray(actions + shakes[SHAKES * step // testbed.steps])

    paths = testbed.play(act, PATHS, loudness=LOUDNESS).chosen(0)
    paths = paths.chosen(paths.returns >= np.quantile(paths.returns, LOST, method="lower"))
    began = testbed.budget.spent
    some = tuple(testbed.rng.choice(np.argwhere(paths.is_live[:-1]), 2 * FEWEST_POINTS).T)
    testbed.step(points_of(testbed, paths)[some], paths.normals[some], some[0])
    return paths, spread, (testbed.budget.spent - began) / (2 * FEWEST_POINTS)


def _basis(testbed: Testbed, seen: Array) -> Basis:
    """Evenly spaced bumps in each coordinate alone, and random ones in several.

    Among many coordinates a random bump is seldom where it is needed, so there are fewer.
    """
    basis = testbed.basis.centred(seen)
    x = basis.inputs(seen, 0.0)
    count = basis.coordinates
    each = max(min(OWN_BUMPS, MOST_OWN_BUMPS // count), 2)
    low, high = np.quantile(x, [TAIL, 1 - TAIL], axis=0)
    places = np.linspace(low, high, each)
    slopes = np.diag(OVERLAP / np.maximum(places[1] - places[0], 0.1))[:count]
    own = slopes.repeat(each, axis=0), np.tile(places, (len(slopes), 1))
    joint = random_bumps(x, JOINT_BUMPS // (1 + count // 5) * (count > 1), SLOPES, testbed.rng)
    return basis.with_bumps(*map(np.vstack, zip(own, joint, strict=True)))
