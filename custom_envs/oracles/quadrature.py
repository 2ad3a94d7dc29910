"""Expectations over a Gaussian."""

import numpy as np

from custom_envs.checks import Array


def normal_quadrature(nodes_per_unit: int) -> tuple[Array, Array]:
    """The trapezoid rule for N(0, 1). On V, whose curvature jumps, it beats Gauss-Hermite."""
    nodes = np.linspace(-7, 7, 14 * nodes_per_unit + 1)
    density = np.exp(-(nodes**2) / 2)
    return nodes, density / density.sum()
