"""E[phi(u) phi(v)] and E[phi'(u) phi'(v)] for a centred Gaussian pair (u, v), for each activation.

ReLU and erf have closed forms. Gauss-Hermite quadrature fails for tanh on large inputs, where tanh'
is a spike. But the logistic law is a scale mixture of normals: tanh(u) = E erf(u / (sqrt(2) k)),
with k Kolmogorov-distributed. So tanh's are averages of erf's, over independent scales k and k':

    E[phi(u) phi(v)]   = 2/pi E arcsin(c / sqrt(a b))
    E[phi'(u) phi'(v)] = 2/pi E (a b - c^2)^(-1/2)

with a = Var u + k^2, b = Var v + k'^2 and c = Cov(u, v). erf itself has k^2 = 1/2.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import numpy as np
import scipy

from custom_envs.checks import Array

ActivationName = Literal["tanh", "relu", "erf"]

SCALES = 11  # in the Gauss rule for k, which is then good to about 1e-10


class Covariance(NamedTuple):
    """Of many pairs (u, v). The parts broadcast against each other."""

    of_u: Array
    of_v: Array
    between: Array
    determinant: Array  # kept apart: for large, parallel inputs it would cancel to noise

    @classmethod
    def of(cls, of_u: Array, of_v: Array, between: Array) -> Self:
        return cls(of_u, of_v, between, np.maximum(of_u * of_v - between**2, 0))


class Relu:
    def values(self, pair: Covariance) -> Array:
        return np.sqrt(pair.determinant) / (2 * math.pi) + pair.between * self.slopes(pair)

    def slopes(self, pair: Covariance) -> Array:
        """The chance that both are positive."""
        return np.asarray(np.arctan2(np.sqrt(pair.determinant), -pair.between) / (2 * math.pi))


class ErfMixture(NamedTuple):
    """phi(u) = sum_i weights_i erf(u / sqrt(2 variances_i)), where a variance is k^2."""

    variances: Array
    weights: Array

    def values(self, pair: Covariance) -> Array:
        return self.average(pair, lambda root, *_: np.arctan2(pair.between, root))

    def slopes(self, pair: Covariance) -> Array:
        return self.average(pair, lambda root, *_: 1 / root)

    def average(self, pair: Covariance, term: Callable[[Array, float, float], Array]) -> Array:
        """2/pi E term(sqrt(a b - c^2), k^2, k'^2)."""
        total = np.zeros_like(pair.between)
        for k2, weight in zip(*self, strict=True):
            first = pair.determinant + k2 * pair.of_v
            for other_k2, other_weight in zip(*self, strict=True):
                root = np.sqrt(first + other_k2 * (pair.of_u + k2))
                total += weight * other_weight * term(root, k2, other_k2)
        return 2 / math.pi * total


@functools.cache
def tanh_mixture() -> ErfMixture:
    """The Gauss rule in log k.

    The density on a fine grid, as the border of a diagonal matrix, reduces to the Jacobi matrix of
    its orthogonal polynomials, whose eigenvalues are the nodes.
    """
    logs = np.arange(math.log(0.185), math.log(6), 0.05)
    k2 = np.exp(2 * logs)[:, None]
    j = np.arange(1, 60)
    # Kolmogorov's series, as SciPy's density is good to only 1e-10.
    masses = np.sum((-1) ** (j - 1) * j**2 * k2 * np.exp(-2 * j**2 * k2), axis=1)
    bordered = np.diag([0, *logs])
    bordered[0, 1:] = bordered[1:, 0] = np.sqrt(masses)
    jacobi = scipy.linalg.hessenberg(bordered)[1 : SCALES + 1, 1 : SCALES + 1]
    nodes, vectors = np.linalg.eigh(jacobi)
    return ErfMixture(np.exp(2 * nodes), vectors[0] ** 2)


def activation_named(name: ActivationName) -> Relu | ErfMixture:
    if name == "relu":
        return Relu()
    return tanh_mixture() if name == "tanh" else ErfMixture(np.array([0.5]), np.ones(1))
