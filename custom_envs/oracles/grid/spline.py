"""Cubic splines on a product of graded or periodic axes.

Linear interpolation spreads a step that is shorter than a cell over the whole cell: a false
diffusion that grows as dt falls. A cubic spline has the right curvature, and so adds none.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy
from scipy import sparse
from scipy.sparse.linalg import splu

from custom_envs.checks import Array


class Axis:
    """Nodes from `low` to `high`, even in the sum of asinh((s - centre) / scale) over `foci`.

    So cells are even within `scale` of a centre, and a wide margin costs only its logarithm.
    """

    # The third derivative does not jump at the second node, nor at the last but one.
    _END_CONDITIONS: Sequence[dict[int, int]] = (
        dict(zip(range(5), (1, -4, 6, -4, 1), strict=True)),
        dict(zip(range(-5, 0), (1, -4, 6, -4, 1), strict=True)),
    )

    def __init__(
        self, low: float, high: float, foci: Sequence[tuple[float, float]], spacing: float
    ) -> None:
        self.low, self.high, self._foci = low, high, foci
        self._first, last = self._graded(np.array([low, high]))
        cells = max(8, math.ceil((last - self._first) / spacing))
        self._spacing = (last - self._first) / cells
        inner = np.arange(1.0, cells)
        from scipy.optimize.elementwise import find_root  # slow to import, and seldom needed

        roots = find_root(lambda s, cell: self.locate(s) - cell, (low, high), args=(inner,))
        self.nodes = np.concat([[low], roots.x, [high]])

    def locate(self, s: Array) -> Array:
        """The position in cells from the first node. The ends are walls, also for a NaN."""
        graded = self._graded(np.fmin(np.fmax(s, self.low), self.high))
        return np.asarray((graded - self._first) / self._spacing)

    def _graded(self, s: Array) -> Array:
        first, *others = (np.arcsinh((s - centre) / scale) for centre, scale in self._foci)
        return np.asarray(sum(others, first))

    def collocation(self) -> sparse.csc_array:
        """Maps n + 2 B-spline coefficients to the n nodes' values, between two end conditions."""
        size = len(self.nodes) + 2
        matrix = sparse.diags_array([1 / 6, 4 / 6, 1 / 6], offsets=[-1, 0, 1], shape=(size, size))
        matrix = matrix.tolil()
        for row, condition in zip((0, -1), self._END_CONDITIONS, strict=True):
            matrix[row] = 0
            matrix[row, list(condition)] = list(condition.values())
        return matrix.tocsc()


class PeriodicAxis(Axis):
    """Even cells around a circle. The last node is the first again."""

    _END_CONDITIONS = ({0: 1, -3: -1}, {-1: 1, 2: -1})

    def __init__(self, period: float, cells: int) -> None:
        self.low, self.high, self._period, self._cells = -np.inf, np.inf, period, cells
        self.nodes = np.linspace(-period / 2, period / 2, cells + 1)

    def locate(self, s: Array) -> Array:
        turns = s / self._period + 0.5
        return np.asarray(np.fmax(turns - np.floor(turns), 0) * self._cells)


class Grid:
    """Attributes: `nodes` (N, d), and the walls `low` and `high` (d,), infinite if periodic."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._axes = axes
        self._solvers = [splu(axis.collocation()) for axis in axes]
        mesh = np.meshgrid(*(axis.nodes for axis in axes), indexing="ij")
        self.shape = mesh[0].shape
        self.nodes = np.column_stack([coordinate.ravel() for coordinate in mesh])
        self.low = np.array([axis.low for axis in axes])
        self.high = np.array([axis.high for axis in axes])

    def __reduce__(self) -> tuple[type, tuple[Sequence[Axis]]]:
        return Grid, (self._axes,)  # SciPy's factors cannot be pickled

    def subdivided(self, parts: int) -> Array:
        """The (..., d) mesh of the nodes, with each cell cut into `parts` along each axis."""
        axes = [
            np.interp(np.arange((size - 1) * parts + 1) / parts, np.arange(size), axis.nodes)
            for axis, size in zip(self._axes, self.shape, strict=True)
        ]
        return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)

    def fit(self, values: Array) -> Array:
        """The coefficients of the spline through the (N,) `values` at the nodes."""
        coefficients = np.zeros([size + 2 for size in self.shape])
        coefficients[(slice(1, -1),) * len(self.shape)] = values.reshape(self.shape)
        for solver in self._solvers:  # with two axes, two transposes cancel
            coefficients = solver.solve(coefficients).T
        return np.ascontiguousarray(coefficients)

    def locate(self, coordinates: Sequence[Array] | Array) -> Array:
        """Points, given as one array for each axis, in the form that `evaluate` takes."""
        located = [axis.locate(s) for axis, s in zip(self._axes, coordinates, strict=True)]
        return np.array(located) + 1  # the first coefficient lies before the first node

    @staticmethod
    def evaluate(coefficients: Array, located: Array) -> Array:
        # No point is outside, so the mode is free to choose; this one is twice as quick.
        values = scipy.ndimage.map_coordinates(
            coefficients, located, mode="mirror", prefilter=False
        )
        return np.asarray(values)

    def averaging_matrix(self, weights: Array, located: Array) -> sparse.csr_array:
        """Maps flat coefficients to `weights @ evaluate(...)` for (d, q, N) points, but quicker."""
        sizes = [size + 2 for size in self.shape]
        knots = tuple(np.arange(-2.0, size + 2) for size in sizes)
        count, points = located.shape[-1], located.reshape(len(located), -1).T.copy()
        each = scipy.interpolate.NdBSpline.design_matrix(points, knots, 3)
        each.resize(len(points), math.prod(sizes))
        total = sparse.csr_array(sparse.kron(weights[None], sparse.eye_array(count), "csr") @ each)
        total.indices, total.indptr = sparse.safely_cast_index_arrays(total)  # less to read
        return total
