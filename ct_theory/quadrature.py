"""Nodes and weights for E f(W) over the first layer's weights, W ~ N(0, I), where f is even."""

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import ndtri, roots_genlaguerre

from custom_envs import checks
from custom_envs.checks import Array

AXIAL_NODES = 10


class Rule(NamedTuple):
    nodes: Array  # (inputs, count)
    weights: Array  # (count,), which add up to 1


def default_node_count(inputs: int) -> int:
    return {1: 64, 2: 1024}.get(inputs, 4096)


def gaussian_rule(inputs: int, count: int | None = None) -> Rule:
    """A rule of `count` nodes, a power of 2, with E f(W) ~ sum_j weights_j f(nodes_j).

    Up to two inputs it is a grid on a half space, which is enough for an even f. Above, it is a
    scrambled Sobol sequence, the same one at every call.
    """
    checks.integer("inputs", inputs, 1, scipy.stats.qmc.Sobol.MAXDIM)
    count = default_node_count(inputs) if count is None else checked_node_count("count", count)
    if inputs == 1:
        nodes, weights = _half_line(count, finest=0.03, reach=7.0)
        return Rule(nodes[None], weights)
    if inputs == 2:
        return _half_plane(count)
    return Rule(sobol_normals(inputs, count), np.full(count, 1 / count))


def axial_rule(points: Array, count: int) -> Rule:
    """A rule for f(W.x) g(W.y), where x and y are like these (N, 3 or more) points: near a line.

    Along that line it is the one-dimensional rule. Across it, each node has a few whole sets of
    orthogonal directions with both signs, which integrate any cubic exactly. Nodes that are left
    over have the weight 0. If `count` is too small for that, Sobol nodes are turned to the line.
    """
    nodes, weights = _along_the_first_axis(points.shape[1], count)
    return Rule(np.linalg.eigh(points.T @ points)[1][:, ::-1] @ nodes, weights.copy())


def checked_node_count(name: str, count: int) -> int:
    if checks.integer(name, count, 16, 2**20).bit_count() != 1:
        raise ValueError(f"{name} must be a power of 2, got {count}")
    return count


def sobol_normals(inputs: int, count: int) -> Array:
    """(inputs, count), the same at every call."""
    corners = scipy.stats.qmc.Sobol(inputs, rng=0).random(count)
    return np.asarray(ndtri(corners + 2.0**-31).T)  # the middle of each cell: never 0


def _half_line(count: int, finest: float, reach: float) -> tuple[Array, Array]:
    """The midpoint rule after W = finest sinh(u): dense near 0, where tanh'(W x) is a spike."""
    u = (np.arange(count) + 0.5) * math.asinh(reach / finest) / count
    nodes = finest * np.sinh(u)
    weights = np.cosh(u) * np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


def _half_plane(count: int) -> Rule:
    """The `count` heaviest nodes of a square grid: its corners carry next to nothing."""
    half, weights = _half_line(math.ceil(math.sqrt(0.53 * count)), finest=0.3, reach=5.0)
    nodes = np.reshape(np.meshgrid([*half, *-half], half, indexing="ij"), (2, -1))
    weights = np.outer([*weights, *weights], weights).ravel()
    kept = np.argsort(-weights, kind="stable")[:count]
    return Rule(nodes[:, kept], weights[kept] / weights[kept].sum())


@functools.lru_cache(4)
def _along_the_first_axis(inputs: int, count: int) -> Rule:
    rest, rng = inputs - 1, np.random.default_rng(0)
    if (spare := count // (4 * rest) - AXIAL_NODES) < 0:
        return gaussian_rule(inputs, count)
    halves, shares = roots_genlaguerre(2, rest / 2 - 1)  # of half a chi-square
    along, masses = _half_line(AXIAL_NODES, finest=0.6, reach=4.6)
    nodes, weights, free = np.zeros((inputs, count)), np.zeros(count), 0
    counts = 1 + (spare * masses).astype(int)  # a heavy node on the line gets more sets
    for place, mass, sets in zip(along, masses, counts, strict=True):
        for half, share in [*zip(halves, shares / shares.sum(), strict=True)] * sets:
            own, free = slice(free, free + 2 * rest), free + 2 * rest
            frame = math.sqrt(2 * half) * _frame(rest, rng)
            nodes[0, own], nodes[1:, own] = place, np.hstack([frame, -frame])
            weights[own] = mass * share / (2 * rest * sets)
    return Rule(nodes, weights)


def _frame(size: int, rng: np.random.Generator) -> Array:
    """A random orthogonal matrix whose first row has nearly the mean fourth moment."""
    rows = rng.normal(size=(64, size))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    first = rows[np.abs((rows**4).sum(axis=1) - 3 / (size + 2)).argmin()]
    return np.linalg.qr(np.column_stack([first, rng.normal(size=(size, size - 1))]))[0].T
