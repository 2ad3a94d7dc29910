"""What a dense look at the reward shows and a grid would miss: small goals, and jumps."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from custom_envs.checks import Array
from custom_envs.oracles.grid.spline import Grid
from custom_envs.sde import ControlAffineSystem
from custom_envs.sde.simulation import Episodes, at_the_end, resting_rate

SURVEY_POINTS = {1: 100_001, 2: 801}  # along each axis
PEAKS = 2  # so many of the highest are tried, and as many of the nearest
SUBDIVISIONS, BLUR = 4, 0.8  # of a cell; a spline through a jump blurred so far hardly rings


class Goal(NamedTuple):
    """A patch of states with a better reward than the paths have found."""

    centre: Array
    radius: Array  # along each axis


def goals(system: ControlAffineSystem, found: Episodes, scale: Array, reach: Array) -> list[Goal]:
    """Peaks of the reward within the (2, d) corners `reach` that beat what `found` episodes get.

    The survey's points are even within `scale` of the start, and then spread out.
    """
    start, axes = system.x0_mean, []
    for axis, period in enumerate(system.periods):
        even = np.linspace(0, 1, SURVEY_POINTS[system.state_dim])
        first, last = np.arcsinh((reach[:, axis] - start[axis]) / scale[axis])
        graded = scale[axis] * np.sinh(first + (last - first) * even)
        axes.append(start[axis] + (graded if np.isinf(period) else period * (even - 0.5)))
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    distance = np.linalg.norm((points - start) / scale, axis=-1)

    result = []
    for reward, visited, duration in (
        (partial(resting_rate, system), found.states[:-1].reshape(-1, len(start)), system.T),
        (at_the_end(system).terminal_reward, found.states[-1], 1.0),
    ):
        if not len(visited := visited[np.isfinite(visited).all(axis=1)]):  # every path has exited
            continue
        gain = duration * (_on_mesh(system, reward, points) - np.median(reward(visited)))
        gain[~np.isfinite(gain)] = -np.inf
        result += _peaks(gain, points, distance, 0.01 * found.swing + 1e-10 * found.size)
    return result


def _peaks(gain: Array, points: Array, distance: Array, least: float) -> list[Goal]:
    tops = np.flatnonzero((gain > least) & (gain == scipy.ndimage.maximum_filter(gain, 3)))
    near, high, result = distance.flat[tops], gain.flat[tops], []
    unseen = np.ones(len(tops), dtype=bool)
    for order in [np.lexsort((near, -high)), np.argsort(near)] * PEAKS:
        if not unseen.any():
            break
        top = tops[order[unseen[order]][0]]
        labels, _ = scipy.ndimage.label(gain >= gain.flat[top] / 2, np.ones((3,) * gain.ndim))
        hill = labels == labels.flat[top]
        unseen &= ~hill.flat[tops]
        # Of a plateau or a ridge that runs on and on, the near end is what a path would reach.
        patch = scipy.ndimage.maximum_filter(hill & (distance <= 2 * distance[hill].min() + 2), 3)
        corners = np.array([points[patch].min(axis=0), points[patch].max(axis=0)])
        result.append(Goal(corners.mean(axis=0), np.ptp(corners, axis=0) / 2))
    return result


def softening(
    system: ControlAffineSystem, reward: Callable[[Array], Array], grid: Grid
) -> Array | float:
    """What to add to `reward` at the nodes, to turn each of its jumps into a ramp of a few cells.

    A spline through a jump overshoots, and the best action would collect the excess at every step.
    """
    values = _on_mesh(system, reward, grid.subdivided(SUBDIVISIONS))
    jumps = np.zeros(values.shape, dtype=bool)
    for axis in range(values.ndim):
        change = np.abs(np.diff(values, axis=axis, append=values.take([-1], axis)))
        beside = scipy.ndimage.convolve1d(change, [1, 0, 0, 0, 1], axis, mode="nearest")
        jumps |= change > 4 * beside + 1e-9 * np.abs(values)
    if not (jumps.any() and np.isfinite(values).all()):
        return 0.0
    near = scipy.ndimage.maximum_filter(jumps, 8 * SUBDIVISIONS + 1, mode=_edges(system))
    return _at_nodes((_blurred(system, values) - values) * near)


def exit_shares(system: ControlAffineSystem, grid: Grid) -> tuple[Array, Array]:
    """How much of the space around each node is an exit, and that share times the exit's reward."""

    def reward(state: Array) -> Array:
        return np.where(system.exits(state), system.exit_reward(state), 0)

    mesh = grid.subdivided(SUBDIVISIONS)
    share = _on_mesh(system, lambda state: system.exits(state).astype(np.float64), mesh)
    return _at_nodes(_blurred(system, share)), _at_nodes(
        _blurred(system, _on_mesh(system, reward, mesh))
    )


def _edges(system: ControlAffineSystem) -> list[str]:
    return ["nearest" if np.isinf(period) else "wrap" for period in system.periods]


def _blurred(system: ControlAffineSystem, values: Array) -> Array:
    return np.asarray(
        scipy.ndimage.gaussian_filter(values, BLUR * SUBDIVISIONS, mode=_edges(system))
    )


def _at_nodes(values: Array) -> Array:
    return values[(slice(None, None, SUBDIVISIONS),) * values.ndim].ravel()


def _on_mesh(system: ControlAffineSystem, reward: Callable[[Array], Array], mesh: Array) -> Array:
    states = system.wrap(mesh.reshape(-1, system.state_dim).copy())
    chunks = np.array_split(states, len(states) // 2**16 + 1)  # bounds a user's own temporaries
    return np.concat([reward(chunk) for chunk in chunks]).reshape(mesh.shape[:-1])
