"""The first move: iterative LQR without noise, from many guesses at once.

It finds swing-ups and far goals, and gives an unstable plant a start that does not run away. A plan
is a path, and its feedback makes a controller of it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde.simulator import Mask
from custom_envs.solver import guesses
from custom_envs.solver.derivatives import curvatures, expand, finite, last_curvatures, points_of
from custom_envs.solver.policy import Controller
from custom_envs.solver.testbed import Indices, Testbed, Traces

SHARES = np.array([1, 0.5, 0.2, 0.05])  # of a step, which are tried side by side
SETTLED = 1e-4  # of the best return, or of the plans' spread if that is less
THINNING = 6  # after so many iterations, each time, the worse half is dropped
FINALISTS = 2
FIRST_DAMPING, LEAST_DAMPING, MOST_DAMPING = 1e-4, 1e-12, 1e3
LARGEST = 1e60  # of a value's derivatives, along a path that runs away
# The spans over which the reward's curvature is taken. Under noise, that right on a plan misleads.
NARROW, WIDE = 0.05, 1.0
GOAL_SPANS = np.array([0.3, 1.3, 4.0])  # of a goal's radius


class Change(NamedTuple):
    """a = the plan's action + shift + gain (s - the plan's state), for each step and plan."""

    shifts: Array
    gains: Array
    is_held: Mask  # at its bound. The shift and the gain are then those without the bound.


def plan(
    testbed: Testbed, known: Sequence[Controller], starts: int, work: float
) -> list[Controller]:
    """Controllers for the best plans, from rest, from `known` ones and from random `starts`."""
    deadline = testbed.budget.spent + work
    at_rest = guesses.resting_at(testbed, testbed.start[None])
    plans = [_first_plans(testbed, at_rest, np.array([NARROW]))]
    plans.append(testbed.compare(known, 1, loudness=0).chosen(slice(None), 0))
    if starts:
        plans.append(guesses.random_guesses(testbed, starts))
    best = _optimised(testbed, _joined(plans), deadline)
    controllers = _controllers(testbed, best, NARROW)
    if starts:
        controllers += _controllers(testbed, best, WIDE)
        for goal, radius in guesses.goals(testbed, best.states[:, 0]):
            nearby = testbed.with_state_sizes(radius)
            controllers += _to_goal(nearby, goal, best.returns[0], work / 4)
    return controllers


def _to_goal(testbed: Testbed, goal: Array, to_beat: float, work: float) -> list[Controller]:
    """Feedbacks that hold the goal and, if one of them pays, the plans that they lead to."""
    there = guesses.resting_at(testbed, np.tile(goal, (len(GOAL_SPANS), 1)))
    deadline = testbed.budget.spent + work
    ways = _optimised(testbed, _first_plans(testbed, there, GOAL_SPANS), deadline)
    if ways.returns[0] <= to_beat:
        return []
    best = ways.chosen([0] * len(GOAL_SPANS))
    return _controllers(testbed, there, GOAL_SPANS) + _controllers(testbed, best, GOAL_SPANS)


def _first_plans(testbed: Testbed, wishes: Traces, spans: Array) -> Traces:
    """Where the best feedback around each of these impossible paths leads."""
    step = _backward_pass(testbed, wishes, spans, LEAST_DAMPING)
    return _follow(testbed, wishes, step._replace(is_held=np.zeros_like(step.is_held)), SHARES[:1])


def _optimised(testbed: Testbed, plans: Traces, deadline: float) -> Traces:
    """The best few local optima, with the best first."""
    damping = np.full(len(plans.returns), FIRST_DAMPING)
    stake = 0.0
    iteration = 0
    while (damping < MOST_DAMPING).any() and testbed.budget.spent < deadline:
        active = np.flatnonzero(damping < MOST_DAMPING)
        old = plans.chosen(active)
        step = _backward_pass(testbed, old, np.full(len(active), NARROW), damping[active])
        new = _follow(testbed, old, step, SHARES)
        gains = new.returns - old.returns
        has_gained = gains > 0
        for part, newer in zip(plans[:-1], new[:-1], strict=True):
            part[:, active[has_gained]] = newer[:, has_gained]
        plans.returns[active[has_gained]] = new.returns[has_gained]

        stake = min(max(stake, np.ptp(plans.returns), gains.max()), abs(plans.returns.max()))
        # A small gain under heavy damping only says that the step was short.
        is_small = np.abs(gains) <= SETTLED * stake
        is_settled = is_small & (damping[active] == LEAST_DAMPING)
        less = np.maximum(damping[active] / 10 * ~is_small, LEAST_DAMPING)
        more = np.maximum(10 * damping[active], damping[active] ** 0.5)
        damping[active] = np.where(is_settled, np.inf, np.where(has_gained | is_small, less, more))

        iteration += 1
        order = _distinct(testbed, plans)
        if iteration % THINNING == 0:
            order = order[: max(FINALISTS, len(order) // 2)]
        plans, damping = plans.chosen(order), damping[order]
    return plans.chosen(_distinct(testbed, plans)[:FINALISTS])


def _distinct(testbed: Testbed, plans: Traces) -> Indices:
    """The plans from best to worst, without those that have nearly met a better one."""
    order = np.argsort(-plans.returns)
    states = plans.states[:: 1 + testbed.steps // 16, order]
    gaps = testbed.difference(states[:, None], states[:, :, None])
    is_twin = np.abs(gaps / testbed.sizes[: testbed.state_size]).max(axis=(0, 3)) < NARROW
    return np.asarray(order[~np.tril(is_twin, -1).any(axis=1)])


def _follow(testbed: Testbed, plans: Traces, step: Change, shares: Array) -> Traces:
    """For each plan, the path under the best of these shares of its step."""
    actions = testbed.clipped(plans.actions)
    shifts = np.where(step.is_held, testbed.clipped(actions + step.shifts) - actions, step.shifts)
    gains = np.where(step.is_held[..., None], 0, step.gains)

    def act(states: Array, k: int) -> Array:
        feedback = np.matvec(gains[k], testbed.difference(states, plans.states[k]))
        return np.asarray(actions[k] + shares[:, None, None] * shifts[k] + feedback)

    tried = testbed.play(act, len(plans.returns), len(shares), loudness=0)
    return tried.chosen(tried.returns.argmax(axis=0), np.arange(len(plans.returns)))


def _backward_pass(testbed: Testbed, plans: Traces, spans: Array, damping: Array | float) -> Change:
    """Riccati's recursion for the value's slope and curvature, in units of the testbed's sizes."""
    d, m, sizes = testbed.state_size, testbed.action_dim, testbed.sizes
    count = len(spans)
    z = points_of(testbed, plans)
    near = expand(testbed, plans, sizes)
    gaps = finite(testbed.difference(near.after, plans.states[1:]) / sizes[:d])
    bends = _bends(testbed, z, spans)
    weights = testbed.discounts[:, None, None, None] * plans.is_live[:-1, :, None, None]
    slope = near.last_slopes
    bend = last_curvatures(testbed, plans.states[-1], sizes, spans)
    bend *= plans.is_live[-1, :, None, None]

    # The damping is a share of all that a unit change of z costs, as the action may be free.
    of_steps = np.einsum("kpii->kp", bends).mean(axis=0) + np.abs(near.slopes).sum(2).mean(axis=0)
    of_the_end = np.einsum("pii->p", bend) + np.abs(slope).sum(axis=1)
    ridge = damping * (of_steps + of_the_end / testbed.steps) + 1e-100
    ridges = np.multiply.outer(np.outer(testbed.discounts, ridge), np.eye(m))
    guard = 1 + 1e-9 * np.eye(m)  # against actions that do the same
    low, high = ((end - z[..., d:]) / sizes[d:] for end in (testbed.low, testbed.high))
    laws = np.empty((testbed.steps, count, m, d + 1))
    is_held = np.zeros((testbed.steps, count, m), bool)
    closed = np.tile(np.eye(d + m, d), (count, 1, 1))
    for k in reversed(range(testbed.steps)):
        J = near.jacobians[k]
        q = near.slopes[k] + np.vecmat(slope - np.matvec(bend, gaps[k]), J)
        H = weights[k] * bends[k // testbed.size] + J.mT @ bend @ J
        sides = np.concat([-H[:, d:, :d], q[:, d:, None]], axis=2)
        H_aa = H[:, d:, d:] * guard + ridges[k]
        laws[k], is_held[k] = _within_bounds(H_aa, sides, low[k], high[k])
        shift = np.minimum(np.maximum(laws[k, ..., -1], low[k]), high[k])
        closed[:, d:] = laws[k, ..., :-1] * ~is_held[k, ..., None]
        slope = np.vecmat(q - np.matvec(H[..., d:], shift), closed)
        bend = closed.mT @ H @ closed
        if not np.abs(bend).max() + np.abs(slope).max() < LARGEST:
            slope, bend = (finite(x).clip(-LARGEST, LARGEST) for x in (slope, bend))
    testbed.budget.spend(testbed.steps * testbed.work_of(count * d))
    laws = finite(laws) * sizes[d:, None]
    return Change(laws[..., -1], laws[..., :-1] / sizes[:d], is_held)


def _bends(testbed: Testbed, z: Array, spans: Array) -> Array:
    """One curvature for each d + m steps, so that they cost about as much as the slopes."""
    steps = np.arange(0, testbed.steps, testbed.size)
    steps += (testbed.steps - 1 - steps[-1]) // 2
    points = z[steps].reshape(-1, testbed.size)
    own_spans = np.tile(spans, len(steps))
    bends = curvatures(testbed, points, steps.repeat(len(spans)), testbed.sizes, own_spans)
    return bends.reshape(len(steps), len(spans), testbed.size, -1)


def _within_bounds(curvature: Array, sides: Array, low: Array, high: Array) -> tuple[Array, Mask]:
    """Each action's gain and shift, and whether a bound holds it. The others make up for those."""
    law = np.asarray(np.linalg.solve(curvature, sides), np.float64)
    is_held = (law[..., -1] < low) | (law[..., -1] > high)
    if law.shape[1] > 1 and is_held.any():
        rows = is_held[..., None]
        sides = np.where(rows, 0, sides)
        sides[..., -1] += is_held * law[..., -1].clip(low, high)
        rest = np.linalg.solve(np.where(rows, np.eye(law.shape[1]), curvature), sides)
        law = np.where(rows, law, rest)
    return law, is_held


def _controllers(testbed: Testbed, plans: Traces, spans: Array | float) -> list[Controller]:
    """Each plan's feedback, as a function of the observation.

    A continuing problem's cannot tell the time. It is the feedback at the place where the plan has
    come to rest, and before the end of the steps shows.
    """
    d = testbed.state_size
    step = _backward_pass(testbed, plans, np.broadcast_to(spans, len(plans.returns)), LEAST_DAMPING)
    knots = [testbed.steps // 2] if testbed.simulator.system.continuing else slice(testbed.steps)
    offsets = NARROW * testbed.sizes[:d] * np.concat([np.zeros((1, d)), np.eye(d), -np.eye(d)])
    seen = testbed.observe(plans.states[knots, :, None] + offsets)
    actions = testbed.clipped(plans.actions) + step.shifts
    targets = actions[knots, :, None] + offsets @ step.gains[knots].mT
    weights = np.linalg.pinv(testbed.basis(seen, 0.0), 1e-10) @ targets
    return [Controller(testbed.basis, own) for own in weights.swapaxes(0, 1)]


def _joined(plans: Sequence[Traces]) -> Traces:
    parts = [np.concat(own, axis=min(own[0].ndim - 1, 1)) for own in zip(*plans, strict=True)]
    return Traces(*parts)
