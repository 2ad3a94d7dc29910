"""`LQRd-v1`: linear dynamics and a quadratic cost, in any dimension."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import (
    SETTINGS,
    CoefficientError,
    Exploration,
    Integrator,
    LinearDynamics,
    Time,
    constant,
    matvec,
    read_only,
)
from custom_envs.sde.real_plant import KEYWORDS
from custom_envs.sde.real_plant.parameters import named_by, parameters_of
from custom_envs.sde.system import Parameter
from custom_envs.sde.times import argument_names

MatrixOrFunction = ArrayLike | Callable[..., ArrayLike]

MAX_KEPT_ENTRIES = 2**24  # of the matrices at the times that were asked for

_PASSED_ON = {*SETTINGS, *KEYWORDS, "beta", "observe_time", "seed", "render_mode"}
_PASSED_ON -= {"state_dim", "action_dim", "x0_mean"}

# The keywords that each function reads.
_READS = {
    "drift": ("A",),
    "control_matrix": ("B",),
    "diffusion": ("Sigma",),
    "reward_rate": ("Q", "R", "N", "setpoint"),
    "reward_action_gradient": ("R", "N", "setpoint"),
    "terminal_reward": ("setpoint",),
}


class Matrices(NamedTuple):
    """All that may depend on the time, at one time."""

    A: Array
    B: Array
    Sigma: Array
    Q: Array
    R: Array
    N: Array
    setpoint: Array


class _Default(float):
    """A default that can be told from the same number, given on purpose."""


_Q, _R = _Default(500), _Default(0)


class LQRdEnv(ControlAffineEnv):
    """ds = (A s + B a) dt + Sigma dw, with reward rate -(e'Qe + a'Ra + 2 e'Na), e = s - setpoint.

    The defaults are the paper's problem.

    ## Spaces
    The observation is the state, (d,) in float32; the action is (m,), clipped to [u_min, u_max].

    ## Reward
    That rate times dt, for the state before the step. The last step adds -e'Qf e for the state
    after it. With `Cz` or `Dz` in place of `Q`, `R` and `N`, the rate is -|Cz e + Dz a|^2.

    ## Start and end
    s0 ~ N(x0_mean, x0_std^2), coordinate by coordinate. An episode terminates after T / dt steps.

    ## Arguments
    A scalar stands for that multiple of the identity, and a vector for a diagonal (for `B` and `N`,
    one column; for `Cz`, one row). The sizes come from the arrays, else from `state_dim` (1) and
    `action_dim` (`state_dim`). `Sigma` is a d x k diffusion matrix, not a covariance. `Q`, `R` and
    `Qf` must be symmetric; an indefinite one gets a warning. None for `Sigma` or `x0_mean` means
    the default. Each of `A`, `B`, `Sigma`, `Q`, `R`, `N` and `setpoint` may be a function of one
    time, or of one value of each `uncertain` parameter and setpoint that it names, and then of any
    `t`. The other keywords are those of `ControlAffineEnv`.
    """

    # Each is an array, or the function that was given.
    A: Any
    B: Any
    Sigma: Any
    Q: Any
    R: Any
    N: Any
    setpoint: Any
    Qf: Array
    is_linear = True
    has_known_form = True
    replaced_keywords: tuple[str, ...] = ()  # whose defaults do not hold in this env

    def __init__(
        self,
        A: MatrixOrFunction = -0.5,
        B: MatrixOrFunction = 1.0,
        Q: MatrixOrFunction = _Q,
        R: MatrixOrFunction = _R,
        Qf: ArrayLike = 0.0,
        *,
        Sigma: MatrixOrFunction | None = 0.1,
        state_dim: int | None = None,
        action_dim: int | None = None,
        dt: float = 0.02,
        T: float = 1.0,
        x0_mean: ArrayLike | None = 1.0,
        x0_std: ArrayLike = 0.0,
        u_max: ArrayLike = 20.0,
        exp_noise: ArrayLike = 0.05,
        exploration: Exploration = "white",
        integrator: Integrator = "auto",
        substeps: int | None = None,
        observe_time: bool = False,
        seed: int | None = None,
        render_mode: str | None = None,
        N: MatrixOrFunction | None = None,
        Cz: ArrayLike | None = None,
        Dz: ArrayLike | None = None,
        setpoint: MatrixOrFunction | None = None,
        u_min: ArrayLike | None = None,
        continuing: bool = False,
        noise_dt: float | None = None,
        beta: float | None = None,
        u_nominal: ArrayLike | None = None,
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        measured: Sequence[int | str] | None = None,
        measurement: ArrayLike | Callable[[Array], ArrayLike] | None = None,
        sensor_noise: ArrayLike | None = None,
        delay: ArrayLike | None = None,
        rate_limit: ArrayLike | None = None,
        uncertain: Mapping[str, tuple[float, float]] | None = None,
        setpoints: Mapping[str, tuple[float, float]] | None = None,
        state_min: Sequence[float | None] | float | None = None,
        state_max: Sequence[float | None] | float | None = None,
        risk: float | None = None,
        memory: int | None = None,
    ) -> None:
        settings = {name: value for name, value in locals().items() if name in _PASSED_ON}
        self._parameters = parameters_of(uncertain, setpoints)
        Sigma, x0_mean = 0.1 if Sigma is None else Sigma, 1.0 if x0_mean is None else x0_mean
        given: dict[str, Any] = dict(
            A=A, B=B, Q=Q, R=R, Qf=Qf, Sigma=Sigma, x0_mean=x0_mean, x0_std=x0_std
        )
        optional = dict(N=N, Cz=Cz, Dz=Dz, setpoint=setpoint)
        given |= {name: value for name, value in optional.items() if value is not None}
        functions = {name: given[name] for name in Matrices._fields if callable(given.get(name))}
        arrays = {name: _array(name, x) for name, x in given.items() if name not in functions}
        arrays |= {
            name: self._value_at(name, function, 0.0, {}) for name, function in functions.items()
        }
        state_sizes = {
            name: x.shape[-1] if name == "Cz" else len(x)
            for name, x in arrays.items()
            if x.ndim and name not in ("R", "Dz")
        }
        action_sizes = {
            name: x.shape[-1]
            for name, x in arrays.items()
            if name in ("B", "R", "N", "Dz") and x.ndim > (name == "Dz")
        }
        d = checks.common_size("state_dim", state_dim, state_sizes)
        m = checks.common_size("action_dim", action_dim, action_sizes, default=d)

        self.state_dim, self.action_dim = d, m  # which shape the coefficients
        for name in _SHAPED:
            setattr(self, name, given.get(name, 0.0))
        if arrays.keys() & {"Cz", "Dz"}:
            if not (isinstance(Q, _Default) and isinstance(R, _Default) and N is None):
                raise ValueError("Cz and Dz give the whole cost rate: leave out Q, R and N")
            Cz, Dz = _output_matrices(arrays.get("Cz"), arrays.get("Dz"), d, m)
            self.Q, self.R, self.N = Cz.T @ Cz, Dz.T @ Dz, Cz.T @ Dz
            self.replaced_keywords = ("Q", "R")
        super().__init__(**settings, state_dim=d, action_dim=m, x0_mean=x0_mean)

    def _shaped(self, name: str, value: Any) -> Any:
        if name not in _SHAPED:
            return value
        for derived in ("_indefinite", "rewards_are_costs"):
            vars(self).pop(derived, None)
        self._at_times: dict[tuple[Any, ...], Matrices] = {}
        if callable(value) and name != "Qf":
            return value
        return read_only(_SHAPED[name](name, _array(name, value), self.state_dim, self.action_dim))

    def _checked_names(self) -> Collection[str]:
        return {*super()._checked_names(), *_SHAPED}

    @cached_property
    def rewards_are_costs(self) -> bool:  # type: ignore[override]
        return not self._indefinite

    @property
    def timeless(self) -> Collection[str]:  # type: ignore[override]
        return [name for name in _READS if not self._reads_the_time(name)]

    @cached_property
    def _indefinite(self) -> dict[str, float]:
        """The lowest eigenvalue of each cost that is indefinite at some time."""
        lowest: dict[str, float] = {}
        for step in range(self.steps if any(map(callable, (self.Q, self.R, self.N))) else 1):
            now = self.matrices(step * self.dt)
            costs = {"Q": now.Q, "R": now.R, "Qf": self.Qf}
            if now.N.any():
                costs["[[Q, N], [N', R]]"] = np.block([[now.Q, now.N], [now.N.T, now.R]])
            for name in (name for name in costs if checks.is_indefinite(costs[name])):
                lowest[name] = min(float(np.linalg.eigvalsh(costs[name])[0]), lowest.get(name, 0))
        return lowest

    def _reads_the_time(self, name: str) -> bool:
        functions = filter(callable, map(vars(self).get, _READS[name]))
        return any(_takes_t(own) or not named_by(own, self._parameters, 0) for own in functions)

    def _named_by(self, name: str) -> tuple[Parameter, ...]:
        functions = map(vars(self).get, _READS.get(name, ()))
        named = {own for function in functions for own in named_by(function, self._parameters, 0)}
        return super()._named_by(name) or tuple(sorted(named))

    def matrices(self, time: float, **parameters: float) -> Matrices:
        """The coefficients at one time. A parameter is by default the middle of its range."""
        given = {name: getattr(self, name) for name in Matrices._fields}
        if not (varying := [name for name, value in given.items() if callable(value)]):
            return Matrices(**given)
        if (key := (time, *parameters.items())) not in self._at_times:
            d, m = self.state_dim, self.action_dim
            if len(self._at_times) * len(varying) * (d + m + 8) ** 2 > MAX_KEPT_ENTRIES:
                self._at_times.clear()
            for name in varying:
                array = self._value_at(name, given[name], time, parameters)
                try:
                    given[name] = _SHAPED[name](f"{name} at t = {time:g}", array, d, m)
                except ValueError as error:
                    raise CoefficientError(str(error)) from None
            self._at_times[key] = Matrices(**given)
        return self._at_times[key]

    def _value_at(
        self, name: str, function: Callable[..., ArrayLike], time: float, given: dict[str, float]
    ) -> Array:
        label = f"{name} at t = {time:g}"
        named = named_by(function, self._parameters, 0)
        keywords = {own.name: given.get(own.name, own.middle) for own in named}
        keywords |= {"t": time} if named and _takes_t(function) else {}
        try:
            value = function(**keywords) if named else function(time)
        except Exception as error:
            raise CoefficientError(f"{label} failed: {type(error).__name__}: {error}") from error
        try:
            return _array(name, value, label)
        except ValueError as error:
            raise CoefficientError(str(error)) from None

    def caveats(self) -> list[str]:
        return super().caveats() + [
            f"{name} is indefinite (it has eigenvalue {lowest:.3g}), so some rewards are positive: "
            "there is no cost ratio, and there may be no optimum"
            for name, lowest in self._indefinite.items()
        ]

    def linear_dynamics(self) -> LinearDynamics | None:
        dynamics = LinearDynamics(self.A, self.B, self.Sigma)
        return None if any(map(callable, dynamics)) else dynamics

    def drift(self, state: Array, t: Time = None, **named: Array) -> Array:
        return self._by_time("drift", t, named, lambda now, s: matvec(now.A, s), state)

    def control_matrix(self, state: Array, t: Time = None, **named: Array) -> Array:
        return self._by_time("control_matrix", t, named, lambda now, s: _rows(now.B, s), state)

    def diffusion(self, state: Array, t: Time = None, **named: Array) -> Array:
        return self._by_time("diffusion", t, named, lambda now, s: _rows(now.Sigma, s), state)

    def reward_rate(self, state: Array, action: Array, t: Time = None, **named: Array) -> Array:
        return self._by_time("reward_rate", t, named, _reward_rate, state, action)

    def terminal_reward(self, state: Array, t: Time = None, **named: Array) -> Array:
        def reward(now: Matrices, state: Array) -> Array:
            return -_quadratic(self.Qf, state - now.setpoint)

        return self._by_time("terminal_reward", t, named, reward, state)

    def reward_action_gradient(
        self, state: Array, action: Array, t: Time = None, **named: Array
    ) -> Array:
        return self._by_time("reward_action_gradient", t, named, _slope, state, action)

    def _for_each_row(self, name: str, time: Time, named: dict[str, Array]) -> Matrices:
        """With a leading axis on those that the function `name` reads and that vary."""
        rows = np.column_stack(np.broadcast_arrays(0 if time is None else time, *named.values()))
        distinct, places = np.unique(rows, axis=0, return_inverse=True)
        each = [self.matrices(t, **dict(zip(named, x, strict=True))) for t, *x in distinct.tolist()]
        varying = (own for own in _READS[name] if callable(getattr(self, own)))
        stacks = {own: np.array([getattr(now, own) for now in each])[places] for own in varying}
        return each[0]._replace(**stacks)

    def _by_time(
        self,
        name: str,
        time: Time,
        named: dict[str, Array],
        function: Callable[..., Array],
        *arrays: Array,
    ) -> Array:
        """`function` of the matrices and of the rows of `arrays`, for each time in turn."""
        if named:
            return function(self._for_each_row(name, time, named), *arrays)
        if time is None:
            if self._reads_the_time(name):
                raise TypeError(f"this env's {name} depends on the time, so give it t")
            return function(self.matrices(0.0) if self._parameters else self, *arrays)
        times = np.ravel(time)
        if (times == times[:1]).all():
            return function(self.matrices(float(times[:1].sum())), *arrays)
        order = np.argsort(times, kind="stable")
        parts = [
            function(self.matrices(float(times[rows[0]])), *(array[rows] for array in arrays))
            for rows in np.split(order, np.flatnonzero(np.diff(times[order])) + 1)
        ]
        return np.concat(parts)[np.argsort(order)]


def _reward_rate(now: Matrices, state: Array, action: Array) -> Array:
    error = state - now.setpoint
    cost = _quadratic(now.Q, error) + _quadratic(now.R, action)
    return -(cost + 2 * np.vecdot(error, matvec(now.N, action)) if now.N.any() else cost)


def _slope(now: Matrices, state: Array, action: Array) -> Array:
    slope = matvec(now.R, action)
    return -2 * (slope + matvec(now.N.mT, state - now.setpoint) if now.N.any() else slope)


# From a label, an array, d and m to that keyword's matrix.
_SHAPED: dict[str, Callable[[str, Array, int, int], Array]] = {
    "A": lambda label, array, d, _: checks.matrix(label, array, d, d),
    "B": checks.matrix,
    "Sigma": lambda label, array, d, _: checks.noise_matrix(label, array, d),
    "Q": lambda label, array, d, _: checks.cost_matrix(label, array, d),
    "R": lambda label, array, _, m: checks.cost_matrix(label, array, m),
    "N": checks.matrix,
    "Qf": lambda label, array, d, _: checks.cost_matrix(label, array, d),
    "setpoint": lambda label, array, d, _: checks.vector(label, array, d),
}


def _array(name: str, value: ArrayLike, label: str | None = None) -> Array:
    array = checks.real_array(label or name, value)
    return array[:, None] if name in ("B", "N") and array.ndim == 1 else array


def _takes_t(function: Callable[..., object]) -> bool:
    return "t" in argument_names(function)


def _rows(matrix: Array, state: Array) -> Array:
    return constant(matrix, state) if matrix.ndim == 2 else matrix


def _output_matrices(Cz: Array | None, Dz: Array | None, d: int, m: int) -> tuple[Array, Array]:
    """Cz as (p, d) and Dz as (p, m). A vector Dz is a column if m = 1, and otherwise a row."""
    Cz = Cz[None] if Cz is not None and Cz.ndim == 1 else Cz
    Dz = (Dz[:, None] if m == 1 else Dz[None]) if Dz is not None and Dz.ndim == 1 else Dz
    rows = {name: len(x) for name, x in (("Cz", Cz), ("Dz", Dz)) if x is not None and x.ndim}
    p = checks.common_size("the outputs", None, rows, default=m if Cz is None else d)
    return (
        checks.matrix("Cz", np.zeros(()) if Cz is None else Cz, p, d),
        checks.matrix("Dz", np.zeros(()) if Dz is None else Dz, p, m),
    )


def _quadratic(matrix: Array, rows: Array) -> Array:
    """x'Mx for each row x."""
    image = matvec(matrix, rows)
    return (rows * image)[..., 0] if matrix.shape[-1] == 1 else np.asarray(np.vecdot(rows, image))


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, LQRdEnv)
