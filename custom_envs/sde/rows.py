"""Matrices that act on a batch of states, row by row."""

import numpy as np

from custom_envs.checks import Array


def constant(matrix: Array, state: Array) -> Array:
    """`matrix` for each row of `state`, as a read-only view: `np.broadcast_to`, only quicker."""
    matrix = np.ascontiguousarray(matrix, np.float64)
    view: Array = np.ndarray(
        (len(state), *matrix.shape), np.float64, matrix, 0, (0, *matrix.strides)
    )
    view.setflags(write=False)
    return view


def matvec(matrices: Array, rows: Array) -> Array:
    """M x for each row x, from one matrix or one for each row.

    Unlike `rows @ M.T`, it rounds alike for any number of rows. A diagonal M takes a short cut.
    """
    shared = matrices[0] if matrices.ndim == 3 and matrices.strides[0] == 0 else matrices
    if shared.shape == rows.shape[1:] * 2 and (
        shared.size == 1 or (rows.size >= 256 and _is_diagonal(shared))
    ):
        return rows * shared.diagonal()
    return np.asarray(np.matvec(matrices, rows))


def _is_diagonal(matrix: Array) -> bool:
    is_set = matrix != 0  # counting booleans is ten times as quick as counting floats
    return bool(np.count_nonzero(is_set) == np.count_nonzero(is_set.diagonal()))


def jolts(diffusion: Array, dw: Array) -> Array:
    """sigma dw, for (N, d, k) matrices or (N, d) diagonals."""
    return diffusion * dw if diffusion.ndim == 2 else matvec(diffusion, dw)
