"""The best action in each of many states at once, from values of the objective alone.

A scan over each component finds the right hill, and parabolas climb it. SciPy's elementwise
minimiser has one variable and needs an interior bracket, while optima here often lie on the clip.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array

Rows = NDArray[np.intp]
Objective = Callable[[Rows, Array], Array]
"""objective(rows, actions): (n,) rows and (k, n, m) actions -> (k, n) values, never NaN."""

MAX_PARABOLAS = 3
NEGLIGIBLE_GAIN = 1e-3  # as a share of what the action changes across the first parabola


def first_trials(candidates: Sequence[Array], count: int) -> Array:
    """The (k, count, m) actions that `maximise` starts from: a scan over the first component."""
    trials = np.zeros((len(candidates[0]), count, len(candidates)))
    trials[..., 0] = candidates[0][:, None]
    return trials


def maximise(
    objective: Objective, candidates: Sequence[Array], first_values: Array
) -> tuple[Array, Array]:
    """The best (n, m) actions and their values, given the (k, n) values of `first_trials`.

    `candidates` has the values to scan for each component, from `scan_values`.
    """
    count = first_values.shape[1]
    search = _Search(objective, count, np.array([values[-1] for values in candidates]))
    rows, widths = np.arange(count), []
    for component, values in enumerate(candidates):
        scanned = first_values
        if component:
            trials = np.repeat(search.action[None], len(values), axis=0)
            trials[..., component] = values[:, None]
            scanned = objective(rows, trials)
        widths.append(search.climb_from_scan(component, values, scanned))

    for _ in range(2 * (len(candidates) - 1)):
        action, value = search.action[rows], search.value[rows]
        spread = sum(search.climb(rows, width[rows] / 4) for width in widths)
        # Powell's step: a sweep's net move runs along the valley that couples the components.
        search.climb(rows, search.action[rows] - action)
        rows = rows[search.value[rows] - value > NEGLIGIBLE_GAIN * spread]
        if not len(rows):
            break
    return search.action, search.value


def scan_values(bound: float, usual: float, density: float) -> Array:
    """0, then pairs of opposite sign: close together up to the `usual` size, and up to `bound`."""
    reach = math.asinh(math.asinh(bound / usual))
    sizes = usual * np.sinh(np.sinh(np.linspace(0, reach, math.ceil(density * reach) + 1)))
    # Where the bound beats an action just inside it, there is nothing left to climb.
    return np.array([0, *np.outer([*sizes[1:-1], 0.99 * bound, bound], [-1, 1]).ravel()])


class _Search:
    """The best `action` so far in each row, and its `value`."""

    def __init__(self, objective: Objective, count: int, bound: Array) -> None:
        self._objective, self._bound = objective, bound
        self.action, self.value = np.zeros((count, len(bound))), np.empty(count)

    def climb_from_scan(self, component: int, values: Array, scanned: Array) -> Array:
        """Climb from the best of `values` in each row. Returns the scan's (n, m) spacing there."""
        best = scanned.argmax(axis=0)  # of equals the first, which is the smallest action
        self.action[:, component], self.value = values[best], scanned.max(axis=0)
        gaps = np.diff(values[::2])
        spacing = np.maximum(np.r_[gaps, 0], np.r_[0, gaps]).repeat(2)[1:]
        spacing[-2:] = spacing[-3]
        width = np.zeros_like(self.action)
        width[:, component] = spacing[best]
        if len(inside := np.flatnonzero(best < len(values) - 2)):
            self.climb(inside, width[inside])
        return width

    def climb(self, rows: Rows, step: Array) -> Array:
        """Maximise along the (n, m) `step`s. Returns how much the objective varied over one."""
        spread = None
        for attempt in range(MAX_PARABOLAS):
            start, height = self.action[rows], self.value[rows]
            # How many steps fit before the bound, backwards and forwards.
            room = (self._bound + np.sign(step) * np.array([start, -start])) / np.abs(step)
            back, forth = np.where(step == 0, np.inf, room).min(axis=2)
            # On the bound, a probe just inside takes the place of the one outside.
            left = np.where(back > 1e-3, -np.minimum(back, 1), np.minimum(forth, 1) / 64)
            right = np.where(forth > 1e-3, np.minimum(forth, 1), -np.minimum(back, 1) / 64)
            probes = np.array([left, right])
            rises = self._try(rows, start + probes[..., None] * step) - height
            slopes = rises / probes
            curvature = (slopes[1] - slopes[0]) / (right - left)
            vertex = np.clip((left - slopes[0] / curvature) / 2, -back, forth)
            peaked = (curvature < 0) & np.isfinite(vertex) & (np.abs(vertex) > 1e-9)
            self._try(rows[peaked], (start + vertex[:, None] * step)[None, peaked])

            if spread is None:
                spread = np.nan_to_num(np.abs(rises), posinf=0).max(axis=0)
                negligible = NEGLIGIBLE_GAIN * spread
            # One wide parabola may peak at its start by chance, so a second one checks it.
            unchecked = (attempt == 0) & (np.minimum(back, forth) > 1e-3) & (negligible > 0)
            going = unchecked | (self.value[rows] - height > negligible)
            if not going.any():
                break
            moved = np.abs(self.action[rows] - start).max(axis=1) / np.abs(step).max(axis=1)
            step = step * np.clip(moved / 2, 1 / 16, 1 / 2)[:, None]
            rows, step, negligible = rows[going], step[going], negligible[going]
        assert spread is not None
        return np.asarray(spread)

    def _try(self, rows: Rows, trials: Array) -> Array:
        """Keep the best of the (k, n, m) `trials` where it is a gain. Returns their values."""
        if not len(rows):
            return np.empty(trials.shape[:2])
        trials = np.minimum(np.maximum(trials, -self._bound), self._bound)
        values = self._objective(rows, trials)
        best, columns = values.argmax(axis=0), np.arange(len(rows))
        gained = np.flatnonzero(values[best, columns] > self.value[rows])
        self.action[rows[gained]] = trials[best[gained], gained]
        self.value[rows[gained]] = values[best[gained], gained]
        return values
