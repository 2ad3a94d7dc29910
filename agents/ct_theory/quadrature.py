"""Nodes and weights for E f(W) over the first layer's weights, W ~ N(0, I), where f is even."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from custom_envs import checks
from custom_envs.checks import Array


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
    checks.integer("inputs", inputs, 1, qmc.Sobol.MAXDIM)
    count = default_node_count(inputs) if count is None else checked_node_count("count", count)
    if inputs == 1:
        nodes, weights = _half_line(count, finest=0.03, reach=7.0)
        return Rule(nodes[None], weights)
    if inputs == 2:
        return _half_plane(count)
    uniform = qmc.Sobol(inputs, rng=0).random(count) + 2.0**-31  # the middle of its cell: never 0
    return Rule(ndtri(uniform).T, np.full(count, 1 / count))


def checked_node_count(name: str, count: int) -> int:
    if checks.integer(name, count, 16, 2**20).bit_count() != 1:
        raise ValueError(f"{name} must be a power of 2, got {count}")
    return count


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
