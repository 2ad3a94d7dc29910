"""A problem's derivatives along some paths, by differences of batched calls.

Each is taken with z = (s, a) in units of `sizes`. Arrays have the step first, then the path.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from custom_envs.checks import Array
from custom_envs.solver.testbed import MOST_NUMBERS, Indices, Testbed, Traces

NUDGE = 1e-5


class Expansion(NamedTuple):
    """Rewards carry their discount. A step that was not played has only zeros."""

    after: Array  # (steps, N, D): the next states
    jacobians: Array  # (steps, N, D, n): their derivatives in z
    slopes: Array  # (steps, N, n): the reward's
    last_slopes: Array  # (N, D): the terminal reward's


def points_of(testbed: Testbed, paths: Traces) -> Array:
    return np.concat([paths.states[:-1], testbed.clipped(paths.actions)], axis=-1)


def expand(testbed: Testbed, paths: Traces, sizes: Array) -> Expansion:
    d, n = testbed.state_size, testbed.size
    shape = paths.actions.shape[:2]
    steps, rows = np.nonzero(paths.is_live[:-1])
    z = points_of(testbed, paths)
    after = paths.states[1:].copy()
    jacobians = np.zeros((*shape, n, d))
    slopes = np.zeros((*shape, n))
    moves = np.eye(n + 1, n)  # the last one is 0
    chunk = max(MOST_NUMBERS // moves.size, 1)
    for first in range(0, len(steps), chunk):
        at = steps[first : first + chunk], rows[first : first + chunk]
        # Away from the upper bound, beyond which a function need not exist.
        nudges = np.full((len(at[0]), n), NUDGE)
        nudges[:, d:][z[at][:, d:] + NUDGE * sizes[d:] > testbed.high] = -NUDGE
        points = (z[at][:, None] + moves * (nudges * sizes)[:, None]).reshape(-1, n)
        times = at[0].repeat(n + 1)
        ends = testbed.step(points, paths.normals[at].repeat(n + 1, axis=0), times)
        ends = ends.reshape(-1, n + 1, d)
        rewards = testbed.reward(points, times).reshape(-1, n + 1)
        after[at] = ends[:, -1]
        jacobians[at] = testbed.difference(ends[:, :-1], ends[:, -1:]) / nudges[..., None]
        slopes[at] = (rewards[:, :-1] - rewards[:, -1:]) / nudges

    # Central differences, as a terminal cost may be steep enough to show a forward one's bias.
    nudged = paths.states[-1][:, None] + NUDGE * sizes[:d] * np.concat([np.eye(d), -np.eye(d)])
    finals = _terminal_reward(testbed, nudged.reshape(-1, d)).reshape(-1, 2, d)
    last_slopes = (finals[:, 0] - finals[:, 1]) / (2 * NUDGE) * paths.is_live[-1, :, None]
    jacobians /= sizes[:d]
    slopes *= testbed.discounts[:, None, None]
    return Expansion(after, *map(finite, (jacobians.mT, slopes, last_slopes)))


def curvatures(testbed: Testbed, z: Array, steps: Indices, sizes: Array, spans: Array) -> Array:
    """The undiscounted cost's (N, n, n) Hessians at (N, n) points of these steps.

    The differences span the (N,) `spans`, so that a kink or a jump within them counts as a bend.
    """
    d = testbed.state_size
    reach = spans[:, None] * sizes
    reach[:, d:] = np.minimum(reach[:, d:], (testbed.high - testbed.low) / 2)
    inside = z.copy()
    inside[:, d:] = z[:, d:].clip(testbed.low + reach[:, d:], testbed.high - reach[:, d:])
    return _hessians(lambda z, rows: testbed.reward(z, steps[rows]), testbed, inside, reach, sizes)


def last_curvatures(testbed: Testbed, states: Array, sizes: Array, spans: Array) -> Array:
    """Likewise for the terminal cost, with its discount."""
    own = sizes[: testbed.state_size]
    reach = spans[:, None] * own
    return _hessians(lambda s, _: _terminal_reward(testbed, s), testbed, states, reach, own)


def _terminal_reward(testbed: Testbed, states: Array) -> Array:
    return np.asarray(testbed.discounts[-1] * testbed.last_rewards(states))


def _hessians(
    reward: Callable[[Array, Indices], Array],
    testbed: Testbed,
    z: Array,
    reach: Array,
    sizes: Array,
) -> Array:
    """Of -reward(points, their rows in z), without any negative curvature."""
    count, n = z.shape
    first, second = np.triu_indices(n)
    is_own = first == second
    pairs = np.minimum(np.eye(n)[first] + np.eye(n)[second], 1)
    moves = np.concat([np.zeros((1, n)), pairs, -pairs])
    values = []
    for rows in np.array_split(range(count), min(1 + count * moves.size // MOST_NUMBERS, count)):
        points = (z[rows, None] + reach[rows, None] * moves).reshape(-1, n)
        values.append(reward(testbed.wrapped(points), rows.repeat(len(moves))))
    centre, above, below = np.split(np.concat(values).reshape(count, -1), [1, 1 + len(pairs)], 1)
    bends = finite(2 * centre - above - below)
    own = bends[:, is_own]
    hessians = np.zeros((count, n, n))
    mixed = (bends - own[:, first] - own[:, second]) / 2
    hessians[:, second, first] = np.where(is_own, bends, mixed)
    strengths, axes = np.linalg.eigh(hessians)
    axes *= (sizes / reach)[..., None]
    return np.asarray(axes * strengths.clip(0)[:, None] @ axes.mT)


def finite(values: Array) -> Array:
    return values if np.isfinite(values).all() else np.nan_to_num(values, posinf=0, neginf=0)
