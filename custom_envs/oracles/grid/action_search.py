"""The best action in each of many states at once, from values of the objective alone.

A scan finds the right hill. For one action, parabolas climb it: SciPy's elementwise minimiser needs
an interior bracket, while optima here often lie on the clip. For several, Newton's method does.
Where the hill turns out not to be smooth, the slower ellipsoid method takes over: any search along
a few directions stalls on a ridge, such as that of |a1 - a2|.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from custom_envs.checks import Array
from custom_envs.oracles.grid.step_law import Rows

Objective = Callable[[Rows, Array], Array]
"""objective(rows, actions): (n,) rows and (k, n, m) actions -> (k, n) values, never NaN."""

MAX_PARABOLAS = 3
NEGLIGIBLE_GAIN = 1e-3  # as a share of what the action changes across the first parabola
MAX_NEWTON_STEPS, MAX_ELLIPSOIDS = 5, 3
WIDENING = 64  # from one ellipsoid to the next: the cuts that it needs grow only as the logarithm
REMAINING_GAIN = 2e-5  # at which those two stop, as a share of the gain over the zero action
NUDGE = 1e-5  # of an ellipsoid's axes, for a difference quotient


class Scan(NamedTuple):
    """The actions that a search starts from, and how far from each the next one lies."""

    actions: Array  # (k, n, m), or (k, 1, m) for all states alike; the first is 0
    spacings: Array  # likewise
    low: Array  # (m,)
    high: Array

    @classmethod
    def up_to(cls, low: Array, high: Array, usual: Array, density: float) -> Self:
        """Along each axis and diagonal: close together up to the `usual` size, then to the ends."""
        bound = np.maximum(high, -low)
        reach = np.arcsinh(np.arcsinh(bound / usual))
        sizes = usual * np.sinh(np.sinh(np.linspace(0, reach, math.ceil(density * max(reach)) + 1)))
        gaps = np.diff(sizes, axis=0)
        spacings = np.concat([gaps[:1], np.maximum(gaps, np.concat([gaps[1:], gaps[-1:]]))])
        sizes[-1] = bound
        if (m := len(bound)) == 1:
            # Where the bound beats an action just inside it, there is nothing left to climb.
            sizes = np.insert(sizes, -1, 0.99 * bound, axis=0)
            spacings = np.concat([spacings, [[0.0]]])
        signs = (s for s in itertools.product((-1, 0, 1), repeat=m) if np.abs(s).sum() in (1, m))
        directions = np.array(list(signs))
        actions = np.concat([sizes[:1], (sizes[1:, None] * directions).reshape(-1, m)])
        spacings = np.concat([spacings[:1], spacings[1:].repeat(len(directions), axis=0)])
        return cls(actions[:, None], spacings[:, None], low, high)

    def for_states(self, count: int, *others: "Scan") -> "Scan":
        """This scan and `others`, with a column for each of `count` states."""
        actions, spacings = (
            np.concat([np.broadcast_to(x, (len(x), count, len(self.low))) for x in arrays])
            for arrays in zip(*(scan[:2] for scan in (self, *others)), strict=True)
        )
        widest = (self.high - self.low) / 2
        return Scan(
            np.clip(actions, self.low, self.high), np.minimum(spacings, widest), self.low, self.high
        )


class Start(NamedTuple):
    """Where the search begins in each of n states: at the best action of a scan."""

    action: Array  # (n, m)
    value: Array  # (n,)
    spacing: Array  # (n, m), of the scan there
    idle_value: Array  # (n,), beside which a gain is large or small


def maximise(objective: Objective, low: Array, high: Array, start: Start) -> tuple[Array, Array]:
    """The best (n, m) actions between `low` and `high`, and their values."""
    if (middle := (low + high) / 2).any():  # the search is for bounds around 0
        half, centred = high - middle, start._replace(action=start.action - middle)
        action, value = maximise(lambda rows, a: objective(rows, a + middle), -half, half, centred)
        return np.clip(action + middle, low, high), value
    rows, spacing = np.arange(len(start.value)), start.spacing
    search = _Search(objective, high, start.action, start.value)
    if len(high) == 1:
        inside = np.flatnonzero(spacing)
        search.climb_parabolas(inside, spacing[inside, 0])
        return search.action, search.value

    rows = search.take_newton_steps(rows, spacing / 4, start.idle_value)
    radius = math.sqrt(len(high)) * spacing[rows]
    for _ in range(MAX_ELLIPSOIDS):
        if not len(rows):
            break
        centre = search.action[rows]
        search.shrink_ellipsoids(rows, radius, start.idle_value)
        # An optimum on the rim may be no more than the way to one beyond it.
        on_rim = np.linalg.norm((search.action[rows] - centre) / radius, axis=1) > 0.8
        rows, radius = rows[on_rim], WIDENING * radius[on_rim]
    return search.action, search.value


class _Search:
    """The best `action` so far in each row, and its `value`."""

    def __init__(self, objective: Objective, bound: Array, action: Array, value: Array) -> None:
        self._objective, self._bound, self.action, self.value = objective, bound, action, value

    def climb_parabolas(self, rows: Rows, step: Array) -> None:
        """Maximise over one action, from probes that are (n,) `step`s to either side."""
        for attempt in range(MAX_PARABOLAS):
            start, height = self.action[rows, 0], self.value[rows]
            # How many steps fit before the bound, backwards and forwards.
            back, forth = (self._bound + np.array([start, -start])) / step
            # On the bound, a probe just inside takes the place of the one outside.
            left = np.where(back > 1e-3, -np.minimum(back, 1), np.minimum(forth, 1) / 64)
            right = np.where(forth > 1e-3, np.minimum(forth, 1), -np.minimum(back, 1) / 64)
            probes = np.array([left, right])
            rises = self._try(rows, (start + probes * step)[..., None]) - height
            slopes = rises / probes
            curvature = (slopes[1] - slopes[0]) / (right - left)
            vertex = np.clip((left - slopes[0] / curvature) / 2, -back, forth)
            peaked = (curvature < 0) & np.isfinite(vertex) & (np.abs(vertex) > 1e-9)
            self._try(rows[peaked], (start + vertex * step)[None, peaked, None])

            if attempt == 0:
                negligible = NEGLIGIBLE_GAIN * np.nan_to_num(np.abs(rises), posinf=0).max(axis=0)
            # One wide parabola may peak at its start by chance, so a second one checks it.
            unchecked = (attempt == 0) & (np.minimum(back, forth) > 1e-3) & (negligible > 0)
            going = unchecked | (self.value[rows] - height > negligible)
            if not going.any():
                break
            moved = np.abs(self.action[rows, 0] - start) / step
            step = step * np.clip(moved / 2, 1 / 16, 1 / 2)
            rows, step, negligible = rows[going], step[going], negligible[going]

    def take_newton_steps(self, rows: Rows, step: Array, idle: Array) -> Rows:
        """Fit quadratics over (n, m) `step`s that shrink. Returns the rows that did not settle.

        A row settles once its curvature stays as it was, which on a ridge grows as the step falls.
        """
        offsets, to_slope, to_curvature = _stencil(len(self._bound))
        previous = np.full_like(step, np.nan)
        for _ in range(MAX_NEWTON_STEPS):
            before = self.value[rows]
            centre = np.clip(self.action[rows], step - self._bound, self._bound - step)
            values = self._try(rows, centre + offsets[:, None] * step)
            rises = np.where(np.isfinite(values).all(axis=0), values - values[0], 0).T
            slope, curvature = rises @ to_slope, np.tensordot(rises, to_curvature, 1)
            room = (self._bound * [[[-1]], [[1]]] - centre) / step
            move = _peak_within(slope, curvature, np.clip(room, -16, 16))
            reached = self._try(rows, (centre + move * step)[None])[0]

            promised = values[0] + np.vecdot(move, slope + np.matvec(curvature, move) / 2)
            negligible = 10 * self._negligible(rows, idle) + 1e-9 * np.abs(rises).max(axis=1)
            bend = curvature.diagonal(axis1=1, axis2=2)
            steady = (
                np.abs(bend - previous * step**2) <= np.abs(bend) / 2 + 1e-3 * negligible[:, None]
            )
            gain = np.maximum(promised, reached) - before
            going = ~(steady.all(axis=1) & (gain <= negligible))
            shrunk = step * np.clip(np.abs(move).max(axis=1, keepdims=True) / 8, 1 / 4, 1)
            rows, previous, step = rows[going], (bend / step**2)[going], shrunk[going]
            if not len(rows):
                break
        return rows

    def shrink_ellipsoids(self, rows: Rows, radius: Array, idle: Array) -> None:
        """Maximise over centre + axes u, |u| <= 1, by cutting off the downhill side each time.

        The rows are the last axis of `centre` (m, n) and of `axes` (m, m, n), which has one axis
        of the ellipsoid in each entry.
        """
        m, bound = len(self._bound), self._bound[:, None]
        # The best action so far may lie right on a ridge, where a difference is no slope.
        centre = (self.action[rows] + radius * np.cos(np.arange(1, m + 1)) / 50).T
        axes = np.eye(m)[:, :, None] * radius.T
        for cut in range(25 * m**2):
            trials = np.concat([centre[None], centre + NUDGE * axes])
            values = self._try(rows, trials.mT)
            uphill, behind = (values[1:] - values[0]) / NUDGE, self.value[rows] - values[0]
            if len(lost := np.flatnonzero(~np.isfinite(uphill).all(axis=0))):  # r does not exist
                homeward = (self.action[rows[lost]].T - centre[:, lost])[None]
                uphill[:, lost], behind[lost] = (axes[..., lost] * homeward).sum(axis=1), 0
            # Outside the bounds, the wall cuts.
            excess = np.abs(trials).max(axis=0) - bound
            if len(out := np.flatnonzero((excess > 0).any(axis=0))):
                wall = (excess[:, out] / bound).argmax(axis=0)
                uphill[:, out] = -np.sign(centre[wall, out]) * axes[:, wall, out]
                behind[out] = np.abs(centre[wall, out]) - self._bound[wall]

            rise = np.sqrt((uphill**2).sum(axis=0))  # the most that a concave hill can still give
            if cut == 0:
                floor = 1e-9 * np.nan_to_num(np.ptp(values, axis=0), posinf=0) / NUDGE
            going = rise > floor + self._negligible(rows, idle)
            going[out], going[lost] = rise[out] > 0, rise[lost] > 0
            depth, uphill = np.clip(behind / rise, 0, 0.5), uphill / rise
            move = (axes * uphill[:, None]).sum(axis=0)
            centre = centre + (1 + m * depth) / (m + 1) * move
            squeeze = 1 - np.sqrt((m - 1) * (1 - depth) / ((m + 1) * (1 + depth)))
            axes = (
                m * np.sqrt((1 - depth**2) / (m**2 - 1)) * (axes - squeeze * uphill[:, None] * move)
            )
            if not going.all():
                rows, floor = rows[going], floor[going]
                centre, axes = centre[:, going], axes[..., going]
                if not len(rows):
                    break

    def _negligible(self, rows: Rows, idle: Array) -> Array:
        gain = self.value[rows] - idle[rows]
        return np.where(np.isfinite(gain), REMAINING_GAIN * gain, 0)

    def _try(self, rows: Rows, trials: Array) -> Array:
        """Keep the best of the (k, n, m) `trials` where it is a gain. Returns their values."""
        if not len(rows):
            return np.empty(trials.shape[:2])
        trials = np.minimum(np.maximum(trials, -self._bound), self._bound)
        values = self._objective(rows, trials)
        gained = np.flatnonzero(values.max(axis=0) > self.value[rows])
        best = values[:, gained].argmax(axis=0), gained
        self.action[rows[gained]], self.value[rows[gained]] = trials[best], values[best]
        return values


@functools.cache
def _stencil(m: int) -> tuple[Array, Array, Array]:
    """(k, m) offsets, and the maps from the rises there to a quadratic's slope and curvature."""
    units = np.eye(m)
    sums = [units[i] + units[j] for i, j in itertools.combinations(range(m), 2)]
    offsets = np.array([np.zeros(m), *units, *-units, *sums])
    squares = (offsets[:, :, None] * offsets[:, None] / 2).reshape(len(offsets), -1)
    fit = np.linalg.pinv(np.hstack([offsets, squares])).T
    return offsets, fit[:, :m], fit[:, m:].reshape(-1, m, m)


def _peak_within(slope: Array, curvature: Array, box: Array) -> Array:
    """Where slope x + x' curvature x / 2 peaks between the (2, n, m) corners `box`.

    Newton's step, taken again with the components held that it would push out of the box.
    """
    units = np.eye(slope.shape[1])
    size = np.abs(curvature).max(axis=(1, 2)) + np.abs(slope).max(axis=1)
    # Shifted until it is concave, so that the step goes uphill.
    shift = 2 * np.maximum(np.linalg.eigvalsh(curvature)[:, -1], 0) + 1e-9 * size + (size == 0)
    hill = curvature - shift[:, None, None] * units
    move, held = np.zeros_like(slope), np.zeros(slope.shape, dtype=bool)
    for _ in range(2 * len(units) - 1):
        equations, sides = np.where(held[..., None], units, hill), np.where(held, move, -slope)
        move = np.clip(np.linalg.solve(equations, sides[..., None])[..., 0], *box)
        uphill = slope + np.matvec(hill, move)
        pressed = np.where(uphill > 0, move == box[1], move == box[0])
        if (pressed == held).all():
            break
        held = pressed
    return move
