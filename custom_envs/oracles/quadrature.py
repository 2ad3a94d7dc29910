"""Expectations over a Gaussian."""

import numpy as np

from custom_envs.checks import Array


def normal_quadrature(nodes_per_unit: int) -> tuple[Array, Array]:
    return trapezoid_rule(14 * nodes_per_unit + 1, reach=7)


def trapezoid_rule(count: int, reach: float) -> tuple[Array, Array]:
    """Nodes and weights for N(0, 1). On V, whose curvature jumps, they beat Gauss-Hermite."""
    nodes = np.linspace(-reach, reach, count)
    density = np.exp(-(nodes**2) / 2)
    return nodes, density / density.sum()
