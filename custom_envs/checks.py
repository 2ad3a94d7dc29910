"""Turn what a user passed into numbers and matrices, or raise a ValueError that names it."""

import contextlib
import math
import unicodedata
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Bound = float | Array  # one end of the clip: for all the actions, or for each

MAX_DIMENSION = 1024
MAX_SUBSTEPS = 10_000


def number(name: str, value: object, *, positive: bool = False, finite: bool = True) -> float:
    """A real number >= 0, or > 0 if `positive`."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):  # an integer beyond any float
            result = float(value)
            if (result > 0 if positive else result >= 0) and not (finite and math.isinf(result)):
                return result
    kind = "a finite number" if finite else "a number"
    raise ValueError(f"{name} must be {kind} {'> 0' if positive else '>= 0'}, got {brief(value)}")


def integer(name: str, value: object, low: int, high: float = math.inf) -> int:
    """An integer in [low, high]."""
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    allowed = f">= {low}" if math.isinf(high) else f"from {low} to {high:,}"
    raise ValueError(f"{name} must be an integer {allowed}, got {brief(value)}")


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {brief(value)}")
    return bool(value)


def choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {brief(value)}")
    return value


def scalar(name: str, value: ArrayLike) -> float:
    """A finite real number of either sign."""
    array = real_array(name, value)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {array.shape}")
    return float(array)


def real_array(name: str, value: ArrayLike) -> Array:
    """A finite float64 copy of `value`."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} is ragged: its rows differ in length") from None
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must hold real numbers, got {brief(value)}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds NaN or inf")
    return array.astype(np.float64, order="C")


def vector(name: str, value: ArrayLike, size: int) -> Array:
    """A (size,) vector. A scalar applies to every coordinate."""
    array = real_array(name, value)
    if array.shape not in ((), (size,)):
        raise ValueError(f"{name} must be a scalar or have shape ({size},), got {array.shape}")
    return np.full(size, array)


def each(
    name: str, value: object, size: int, none: float | None = None, least: float = -math.inf
) -> Array:
    """(size,) numbers, from one or from a list. None may stand for `none`, such as no limit."""
    entries = np.array(value, dtype=object)
    is_none = np.array([none is not None and entry in (None, none) for entry in entries.flat], bool)
    entries.flat[is_none] = 0
    numbers = vector(name, entries.tolist(), size)
    if numbers.min() < least:
        raise ValueError(f"{name} must be >= {least:g}, got {brief(value)}")
    return np.where(is_none, none or 0, numbers)


def bounds(u_min: object, u_max: object, size: int) -> tuple[Bound, Bound]:
    """The clip on `size` actions. Each end stays a float, or is a (size,) array; it may be inf."""
    if u_min is None and np.ndim(np.array(u_max, dtype=object)) == 0:
        u_max = number("u_max", u_max, positive=True, finite=False)
    high = _bound("u_max", u_max, size)
    low = -high if u_min is None else _bound("u_min", u_min, size)
    if not np.all(low < high):
        rule = "u_max must be > 0" if u_min is None else "u_min must be below u_max"
        raise ValueError(f"{rule} for every action, got {brief(u_max if u_min is None else u_min)}")
    return low, high


def _bound(name: str, value: object, size: int) -> Bound:
    entries = np.array(value, dtype=object)
    if entries.shape not in ((), (size,)):
        raise ValueError(f"{name} must be a number or have shape ({size},), got {entries.shape}")
    if not all(isinstance(x, Real) and not isinstance(x, bool) and x == x for x in entries.flat):
        raise ValueError(f"{name} must hold numbers, got {brief(value)}")
    return entries.astype(np.float64) if entries.ndim else float(entries.item())


def nominal_action(value: ArrayLike, low: Bound, high: Bound, size: int) -> Array:
    action = vector("u_nominal", value, size)
    for index in np.flatnonzero((action < low) | (action > high)):
        lowest, highest = (np.broadcast_to(end, size)[index] for end in (low, high))
        raise ValueError(
            f"u_nominal must lie between u_min and u_max, but action {index} has "
            f"{action[index]:g}, outside [{lowest:g}, {highest:g}]"
        )
    return action


def noise_strength(value: Any, size: int) -> float | Array:
    """`exp_noise`, which stays a number or is a (size,) array."""
    if np.ndim(np.array(value, dtype=object)) == 0:
        return number("exp_noise", value)
    return each("exp_noise", value, size, least=0)


def names(name: str, value: Any, size: int) -> tuple[str, ...]:
    """A different label for each of `size` coordinates. A single one needs no list."""
    labels = [value] if isinstance(value, str) else value
    if not isinstance(labels, list | tuple | np.ndarray) or np.ndim(np.array(labels, object)) != 1:
        raise ValueError(f"{name} must be a list of names, got {brief(value)}")
    if len(labels) != size:
        raise ValueError(f"{name} must have {size} name{'s' * (size > 1)}, got {len(labels)}")
    for label in labels:
        is_text = isinstance(label, str) and label.strip()
        if not is_text or "Cc" in map(unicodedata.category, label):  # a control character
            raise ValueError(f"{name} must hold text of one line, got {brief(label)}")
    if len(set(labels)) < size:
        raise ValueError(f"{name} has the same name twice")
    return tuple(map(str, labels))


def periods(value: object, size: int) -> Array:
    """One period for each coordinate: inf for one that has none, which None also stands for."""
    entries = np.array(value, dtype=object)
    if entries.shape not in ((), (size,)):
        raise ValueError(f"periods must be a scalar or have shape ({size},), got {entries.shape}")
    given = [math.inf if entry is None else entry for entry in np.broadcast_to(entries, size)]
    return np.array([number("periods", entry, positive=True, finite=False) for entry in given])


def matrix(name: str, array: Array, rows: int, columns: int) -> Array:
    """A (rows, columns) matrix. A scalar is that multiple of the identity, a vector a diagonal."""
    if array.ndim == 0:
        return array * np.eye(rows, columns)
    result = np.diag(array) if array.ndim == 1 else array
    if result.shape != (rows, columns):
        raise ValueError(f"{name} must have shape ({rows}, {columns}), got {array.shape}")
    return result


def noise_matrix(name: str, array: Array, rows: int) -> Array:
    """`matrix`, with a column for each of any number of Brownian motions."""
    columns = array.shape[1] if array.ndim == 2 else rows
    return matrix(name, array, rows, integer(f"the columns of {name}", columns, 1, MAX_DIMENSION))


def cost_matrix(name: str, array: Array, size: int) -> Array:
    """A symmetric matrix with no negative diagonal entry, up to the rounding of its computation."""
    result = matrix(name, array, size, size)
    if np.abs(result - result.T).max() > _rounding(result):
        raise ValueError(f"{name} must be symmetric")
    if (lowest := np.diag(result).min()) < -1e-15 * np.abs(result).max():
        raise ValueError(
            f"{name} must be positive semidefinite, as it is a cost, but has {lowest:.3g} on its "
            f"diagonal; the env subtracts the cost, so give {name} without a minus sign"
        )
    return np.asarray(result / 2 + result.T / 2)


def is_indefinite(cost: Array) -> bool:
    """Whether a symmetric matrix is further from semidefinite than three-digit entries explain."""
    slack = 5e-3 * math.sqrt(len(cost)) * np.diag(cost) + _rounding(cost)
    if not slack.all():  # the zero matrix
        return False
    scale = np.sqrt(np.abs(slack))
    return bool(np.linalg.eigvalsh(cost / scale / scale[:, None])[0] < -1)


def _rounding(array: Array) -> float:
    single_precision = np.abs(array).max() < 1e38 and (array == array.astype(np.float32)).all()
    return float((1e-6 if single_precision else 1e-10) * np.abs(array).max())


def common_size(name: str, given: int | None, sizes: dict[str, int], default: int = 1) -> int:
    """The dimension `name`, on which `given` and all the arrays' `sizes` must agree."""
    if given is not None:
        sizes = {name: integer(name, given, 1, MAX_DIMENSION), **sizes}
    first, size = next(iter(sizes.items()), (name, default))
    for other, other_size in sizes.items():
        if other_size != size:
            raise ValueError(f"sizes differ: {other} has size {other_size}, but {first} has {size}")
    return integer(f"the size of {first}", size, 1, MAX_DIMENSION)


def states_and_times(s: ArrayLike, t: ArrayLike, state_dim: int) -> tuple[Array, Array]:
    """The arguments of a policy or a value function, as (N, d) states and (N,) times."""
    states = real_array("s", s)
    if states.ndim != 2 or states.shape[1] != state_dim:
        raise ValueError(f"s must have shape (N, {state_dim}), got {states.shape}")
    return states, vector("t", t, len(states))


def brief(value: object, length: int = 60) -> str:
    """`value` in a few words, for a message of one line."""
    text = " ".join(repr(value).split())
    return text if len(text) <= length else text[: length - 3] + "..."
