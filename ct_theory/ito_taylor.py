"""Ito-Taylor expansions of a scalar SDE dX = b dt + sigma dW (appendices C and D):

    f(t, X_t) = sum over alpha in a hierarchical set of f_alpha(0, X_0) I_alpha, plus a remainder

A multi-index alpha is a tuple of 0s (dt) and 1s (dW). Its first entry is the innermost integral and
the outermost operator: I_(1,0) = int W ds, and f_(1,0) = L1 L0 f.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import sympy
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array

MultiIndex = tuple[int, ...]

MAX_LENGTH = 10  # 2,047 multi-indices

# In an expansion, I[1, 0] stands for the iterated integral I_(1,0).
I = sympy.IndexedBase("I")  # noqa: E741


def indices_up_to(length: int) -> list[MultiIndex]:
    """The hierarchical set of all multi-indices of at most `length` entries (equation 13)."""
    lengths = range(checks.integer("length", length, 0, MAX_LENGTH) + 1)
    return [alpha for size in lengths for alpha in itertools.product((0, 1), repeat=size)]


def strong_order_indices(order: float) -> list[MultiIndex]:
    """The hierarchical set whose scheme has strong `order`: 0.5 is Euler's and 1 is Milstein's.

    I_alpha has the size dt^(zeros + ones / 2). The set holds those up to dt^order, and the next
    pure power of dt, whose errors add up without cancelling.
    """
    twice = 2 * checks.number("order", order, positive=True)
    if not twice.is_integer() or twice > MAX_LENGTH:
        raise ValueError(f"order must be a multiple of 0.5, at most {MAX_LENGTH // 2}, got {order}")
    return [
        alpha
        for alpha in indices_up_to(int(twice))
        if len(alpha) + alpha.count(0) <= twice or len(alpha) == alpha.count(0) == order + 0.5
    ]


def is_hierarchical(indices: Iterable[MultiIndex]) -> bool:
    """Whether the set is not empty, and keeps each of its members without its first entry."""
    members = set(map(_checked, indices))
    return bool(members) and all(alpha[1:] in members for alpha in members)


def remainder_set(indices: Iterable[MultiIndex]) -> list[MultiIndex]:
    """The multi-indices of the remainder: those outside the set, but for their first entry."""
    members = _hierarchical(indices)
    extended = [(first, *alpha) for alpha in members for first in (0, 1)]
    return sorted(set(extended) - set(members), key=lambda alpha: (len(alpha), alpha))


def iterated_integral(alpha: MultiIndex, increments: ArrayLike, dt: float) -> Array:
    """The Ito integral I_alpha over a path of Brownian `increments` (..., steps), each over `dt`.

    It is the mean given those increments. That is exact if alpha is all 0s or all 1s; otherwise the
    relative error falls as 1 / steps.
    """
    return _Path(increments, dt).integral(_checked(alpha))


def evaluate(
    expression: sympy.Expr,
    values: Mapping[sympy.Symbol, ArrayLike],
    increments: ArrayLike,
    dt: float,
) -> Array:
    """An expansion, or an expression in it, at these `values` of its symbols, on these paths."""
    path = _Path(increments, dt)
    integrals = {
        symbol: path.integral(tuple(map(int, symbol.indices)))
        for symbol in expression.atoms(sympy.Indexed)
    }
    arguments = {**integrals, **values}
    result = _compiled(expression, list(arguments))(*map(np.asarray, arguments.values()))
    return np.asarray(result + np.zeros(path.shape), np.float64)


class ScalarSDE:
    """dX = drift dt + diffusion dW, with SymPy expressions in `state` and, if given, `time`."""

    def __init__(
        self,
        state: sympy.Symbol,
        drift: sympy.Expr | float,
        diffusion: sympy.Expr | float,
        time: sympy.Symbol | None = None,
    ) -> None:
        self.state, self.time = state, sympy.Dummy("t") if time is None else time
        if not isinstance(self.state, sympy.Symbol) or not isinstance(self.time, sympy.Symbol):
            raise ValueError("state and time must be SymPy symbols")
        self.drift = _expression("drift", drift)
        self.diffusion = _expression("diffusion", diffusion)

    def coefficient(self, alpha: MultiIndex, f: sympy.Expr | None = None) -> sympy.Expr:
        """f_alpha = L^(j1) ... L^(jk) f, where f defaults to the state itself, and

        L0 = d/dt + b d/dx + sigma^2 / 2 d2/dx2,      L1 = sigma d/dx
        """
        x, result = self.state, self.state if f is None else _expression("f", f)
        for entry in reversed(_checked(alpha)):
            slope = result.diff(x)
            if entry:
                result = self.diffusion * slope
            else:
                ito_term = self.diffusion**2 * slope.diff(x) / 2
                result = result.diff(self.time) + self.drift * slope + ito_term
        return result

    def expansion(self, indices: Iterable[MultiIndex], f: sympy.Expr | None = None) -> sympy.Expr:
        """The sum of f_alpha I[alpha] over a hierarchical set. The state stands for X_0."""
        terms = (
            self.coefficient(alpha, f) * (I[alpha] if alpha else 1)
            for alpha in _hierarchical(indices)
        )
        return sympy.Add(*terms)

    def solve(
        self, indices: Iterable[MultiIndex], start: ArrayLike, increments: ArrayLike, dt: float
    ) -> Array:
        """Repeat the truncated expansion from t = 0, and return the states (..., steps + 1).

        `increments` is (..., steps, substeps), each over `dt`: a step of the scheme takes its
        iterated integrals from its substeps.
        """
        members, path = _hierarchical(indices), _Path(increments, dt)
        if not path.shape:
            raise ValueError("increments must have shape (..., steps, substeps)")
        coefficients = sympy.Tuple(*map(self.coefficient, members))
        function = _compiled(coefficients, [self.state, self.time])
        integrals = [path.integral(alpha) for alpha in members]
        states = [checks.real_array("start", start) + np.zeros(path.shape[:-1])]
        for step in range(path.shape[-1]):
            pairs = zip(function(states[-1], step * path.duration), integrals, strict=True)
            states.append(np.asarray(sum(value * integral[..., step] for value, integral in pairs)))
        return np.stack(states, axis=-1)


class _Path:
    """Iterated integrals by Chen's relation, which joins those of consecutive intervals."""

    def __init__(self, increments: ArrayLike, dt: float) -> None:
        self._dW = checks.real_array("increments", increments)
        self._dt = checks.number("dt", dt, positive=True)
        if not self._dW.ndim or not self._dW.shape[-1]:
            raise ValueError(f"increments must have shape (..., steps), got {self._dW.shape}")
        self.shape, self.duration = self._dW.shape[:-1], self._dW.shape[-1] * self._dt

    def integral(self, alpha: MultiIndex) -> Array:
        before: list[Array | float] = [1.0]  # I of each prefix of alpha, at the start of each step
        total = np.ones(self.shape)
        for end in range(1, len(alpha) + 1):
            gains = np.zeros_like(self._dW)
            for split, head in enumerate(before):
                gains += head * self._over_one_step(alpha[split:end])
            running = gains.cumsum(axis=-1)
            before.append(running - gains)
            total = running[..., -1]
        return total

    def _over_one_step(self, alpha: MultiIndex) -> Array | float:
        """The mean of I_alpha over one step, given its increment: a polynomial in dW."""
        powers = _step_polynomial(alpha)
        dt, degree = self._dt, len(alpha) + alpha.count(0)
        scaled = [weight * dt ** ((degree - power) / 2) for power, weight in enumerate(powers)]
        if len(scaled) == 1:
            return float(scaled[0])
        return np.asarray(np.polynomial.polynomial.polyval(self._dW, scaled))


@functools.cache
def _step_polynomial(alpha: MultiIndex) -> list[float]:
    """E[I_alpha | W(1) = w] on [0, 1], as coefficients of the powers of w.

    By Girsanov's theorem, a drift mu gives I_alpha the mean mu^ones / length!. The polynomial with
    that mean under N(mu, 1) is the Hermite polynomial He_ones(w) / length!.
    """
    hermite = np.polynomial.hermite_e.herme2poly([0] * alpha.count(1) + [1])
    return [float(weight) / math.factorial(len(alpha)) for weight in hermite]


def _checked(alpha: MultiIndex) -> MultiIndex:
    if not isinstance(alpha, tuple | list) or not all(entry in (0, 1) for entry in alpha):
        raise ValueError(f"a multi-index is a tuple of 0s and 1s, got {checks.brief(alpha)}")
    if len(alpha) > MAX_LENGTH:
        raise ValueError(f"a multi-index has at most {MAX_LENGTH} entries, got {len(alpha)}")
    return tuple(map(int, alpha))


def _hierarchical(indices: Iterable[MultiIndex]) -> list[MultiIndex]:
    members = list(dict.fromkeys(map(_checked, indices)))
    if not is_hierarchical(members):
        raise ValueError("the set is not hierarchical: it needs (), and alpha[1:] for each alpha")
    return members


def _expression(name: str, value: sympy.Expr | float) -> sympy.Expr:
    try:
        return sympy.sympify(value, strict=True)  # strict: text would be run as Python
    except sympy.SympifyError:
        raise ValueError(f"{name} must be a SymPy expression, got {checks.brief(value)}") from None


def _compiled(expression: sympy.Basic, symbols: list[sympy.Expr]) -> Callable[..., Array]:
    dummies = {symbol: sympy.Dummy() for symbol in symbols}
    plain = expression.xreplace(dummies)
    if unknown := plain.free_symbols - set(dummies.values()):
        raise ValueError(f"no value for {', '.join(sorted(map(str, unknown)))}")
    return sympy.lambdify(list(dummies.values()), plain, cse=True)  # type: ignore[no-any-return]
