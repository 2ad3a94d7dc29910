"""A control-affine SDE: its coefficients, and the settings with which it is simulated."""

import contextlib
import copy
import functools
import inspect
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import MethodType
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde.exact_step import LinearDynamics, LinearStep, exact_step
from custom_envs.sde.times import MAY_TAKE_TIME, OF_THE_DYNAMICS, Time, call_at, takes_time

Exploration = Literal["white", "merged", "wiener"]
Integrator = Literal["auto", "euler", "exact", "runge-kutta"]

DYNAMICS = ("drift", "control_matrix", "diffusion", "controlled_diffusion", "wrap")
FUNCTIONS = (*DYNAMICS, "reward_rate", "terminal_reward", "exits", "exit_reward", "first_states")
OPERATING_POINT = ("u_nominal", "state_names", "action_names")
# The spaces, the buffers and the wrappers around an env are all built on these.
FIXED_SETTINGS = frozenset(
    ("state_dim", "action_dim", "dt", "T", "steps", "u_max", "periods", "observe_time")
) | {"integrator", "substeps", "u_min", "continuing", "noise_dt", *OPERATING_POINT}

MAX_STEPS = 1_000_000
MAX_NOISE_STEPS = 10_000_000
MAX_TIME_CONSTANT = 100_000  # steps
LARGEST_START = 1e30  # observations are float32
USUAL_DISCOUNT_RATE = 0.1  # the paper's


class Step(NamedTuple):
    """How a time step is integrated."""

    integrator: Integrator
    substeps: int


EULER = Step("euler", 1)
_known_step = ContextVar[Step | None]("known_step", default=None)


@contextlib.contextmanager
def resolving_to(step: Step | None) -> Iterator[None]:
    """In this block integrator="auto" means `step`, as it did when a stored run was trained.

    A keyword would not do, as a user's subclass need not take one.
    """
    token = _known_step.set(step)
    try:
        yield
    finally:
        _known_step.reset(token)


class DivergenceError(FloatingPointError):
    """A state or a reward is no longer finite. `copies` lists those rows of the batch."""

    def __init__(self, message: str, copies: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.copies = [int(copy) for copy in copies]


class ProblemWarning(UserWarning):
    """The env works, but is probably not the problem that was meant."""


def episode_steps(T: float, dt: float) -> int:
    """T / dt: the nearest integer if it is within rounding error (float32's), else the floor."""
    ratio = checks.number("T", T, positive=True) / checks.number("dt", dt, positive=True)
    if ratio >= MAX_STEPS + 0.5:
        raise ValueError(f"T / dt = {ratio:.3g} steps, above the limit of {MAX_STEPS:,}")
    steps = round(ratio) if math.isclose(ratio, round(ratio), rel_tol=2e-7) else math.floor(ratio)
    if steps == 0:
        raise ValueError(f"T = {T} is shorter than one step of dt = {dt}")
    return steps


def default_discount_rate(T: float) -> float:
    """The paper's beta, or less, so that the end of an episode always counts 1 / e or more."""
    return min(USUAL_DISCOUNT_RATE, 1 / T)


@np.errstate(invalid="ignore")
def default_nominal_action(low: Array, high: Array) -> Array:
    """0 if it lies strictly within an action's bounds, and else their middle or the finite one."""
    finite_end = np.where(np.isfinite(low), low, high)
    middle = np.where(np.isfinite(high - low), low / 2 + high / 2, finite_end)
    return np.where((low < 0) & (high > 0), 0.0, middle)


def time_constant(system: "ControlAffineSystem", beta: float) -> int:
    """The steps in which the discount of a continuing system falls by the factor e."""
    if not beta * system.dt * MAX_TIME_CONSTANT >= 1:
        raise ValueError(
            f"continuing=True needs beta > 0, and at this dt at least "
            f"{1 / (system.dt * MAX_TIME_CONSTANT):.2g}; got {beta:g}"
        )
    return math.ceil(1 / (beta * system.dt))


class _Beta:
    """The attribute `beta`. Unlike a property, it gives way to a subclass's own of that name."""

    def __get__(self, env: Any, owner: type) -> float:
        return self if env is None else env.problem_beta  # type: ignore[return-value]


class ControlAffineSystem(ABC):
    """The coefficients of ds = (g(s) + h(s) a) dt + sigma(s) dw, and how it is simulated.

    Every coefficient takes a batch: `state` is (N, d) and `action` (N, m). One that depends on the
    time has a last parameter `t`, and gets (N,) times. Once the system is made, an assignment to a
    setting is checked and takes effect, or is refused by name.
    """

    rewards_are_costs = False  # True where no reward is positive, so a ratio of returns has meaning
    noise_dim: int | None = None  # the columns k of the diffusion; None until it has been called
    checks_its_functions = False  # True where each call of a user's function is checked anyway
    beta = _Beta()
    picture: str | None = None  # a key of rendering.pictures.PICTURES; None goes by the dimension
    u_nominal: Any = None  # the (m,) action at the operating point, once the system is made
    state_names: Sequence[str] | None = None
    action_names: Sequence[str] | None = None
    functions_of_time: frozenset[str] = frozenset()

    # The class's `FUNCTIONS`, before any patch.
    _as_defined: ClassVar[dict[str, Callable[..., Any]]]
    _given_u_min: object = None
    _given_beta: float | None = None
    _has_default_nominal = False
    _step_is_automatic = False  # whether integrator="auto" chose the step
    _open_constructors, _is_made = 0, False
    _exact: tuple[list[bytes], LinearStep] | None = None

    def __init__(
        self,
        *,
        state_dim: int,
        action_dim: int,
        dt: float,
        T: float,
        x0_mean: ArrayLike,
        x0_std: ArrayLike,
        u_max: ArrayLike,
        exp_noise: ArrayLike,
        exploration: Exploration = "white",
        periods: Sequence[float | None] | Array | float | None = None,
        integrator: Integrator = "auto",
        substeps: int | None = None,
        u_min: ArrayLike | None = None,
        continuing: bool = False,
        noise_dt: float | None = None,
        beta: float | None = None,
        u_nominal: ArrayLike | None = None,
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
    ) -> None:
        for name, value in zip(
            OPERATING_POINT, (u_nominal, state_names, action_names), strict=True
        ):
            if value is not None:  # or a subclass's own attribute holds
                setattr(self, name, value)
        self.noise_dt = noise_dt
        self._given_beta = None if beta is None else checks.number("beta", beta)
        self.state_dim, self.action_dim, self.dt, self.T = state_dim, action_dim, dt, T
        self.continuing = continuing
        self.integrator = "euler" if integrator == "auto" and substeps is not None else integrator
        self.substeps = 1 if substeps is None else substeps
        self.u_min: Any = (
            u_min  # `_derive` makes each a float, or an array with one for each action
        )
        self.u_max: Any = u_max
        self.periods: Array = periods  # type: ignore[assignment]  # `_derive` makes it an array
        self._derive()
        self.x0_mean: Array = x0_mean  # type: ignore[assignment]  # as `__setattr__` does these
        self.x0_std: Array = x0_std  # type: ignore[assignment]
        self.exp_noise: Any = exp_noise  # a float, or an array with one for each action
        self.exploration = exploration

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._as_defined = {name: getattr(cls, name) for name in FUNCTIONS}
        # A parent's closed-form dr/da is wrong for a subclass with a reward of its own.
        pair = {"reward_rate", "reward_action_gradient"}
        if "reward_action_gradient" not in next(vars(c) for c in cls.mro() if pair & set(vars(c))):
            cls.reward_action_gradient = ControlAffineSystem.reward_action_gradient  # type: ignore[method-assign]
        if not hasattr(cls.__init__, "completes_the_system"):
            cls.__init__ = _completing(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED_SETTINGS:
            if self._is_made and not np.array_equal(value, getattr(self, name, value)):
                raise AttributeError(
                    f"{name} cannot change once the env is made, as its steps and spaces depend "
                    "on it: make a new env"
                )
            value = getattr(self, name, value) if self._is_made else value
            if name == "u_min" and not self._is_made:
                self._given_u_min = value
            if name == "u_nominal" and not self._is_made:
                self._has_default_nominal = False
            if name != "steps":
                self._is_derived = self._is_made
        elif name in ("x0_mean", "x0_std") and "steps" in vars(self):  # the size is known
            value = _start(name, value, self.state_dim)
        elif name == "exp_noise" and "steps" in vars(self):
            value = checks.noise_strength(value, self.action_dim)
        elif name == "exploration":
            value = checks.choice(name, value, get_args(Exploration))
        elif name == "reward_rate" and "reward_action_gradient" not in vars(self):
            numerical = functools.partial(_numerical_gradient, self)
            super().__setattr__("reward_action_gradient", numerical)
        elif name == "beta" and self._is_made and not self.has_own_beta:
            name, value = "_given_beta", checks.number(name, value)
        super().__setattr__(name, value)
        if self._is_made and name in MAY_TAKE_TIME | _coefficients_of(type(self)):
            self._note_functions_of_time()
        if self._step_is_automatic and name in _coefficients_of(type(self)):
            self._reconsider_step()

    def _derive(self) -> None:
        """Check the `FIXED_SETTINGS`, and build what follows from them."""
        self.state_dim = checks.integer("state_dim", self.state_dim, 1, checks.MAX_DIMENSION)
        self.action_dim = checks.integer("action_dim", self.action_dim, 1, checks.MAX_DIMENSION)
        self.steps = episode_steps(self.T, self.dt)
        self.dt, self.T = float(self.dt), float(self.T)
        low, self.u_max = checks.bounds(self._given_u_min, self.u_max, self.action_dim)
        vars(self)["u_min"] = low  # not as given: it follows a u_max that a subclass sets later
        self._derive_operating_point()
        self.continuing = checks.boolean("continuing", self.continuing)
        self.periods = checks.periods(self.periods, self.state_dim)
        self._periodic = np.flatnonzero(np.isfinite(self.periods)).tolist()
        checks.choice("integrator", self.integrator, get_args(Integrator))
        self.substeps = checks.integer("substeps", self.substeps, 1, checks.MAX_SUBSTEPS)
        if self.integrator == "exact" and self.substeps > 1:
            raise ValueError("substeps counts Euler steps: leave it out with integrator='exact'")
        self._draws_per_step = _draws_per_step(self)
        self._is_derived = True

    def _derive_operating_point(self) -> None:
        d, m = self.state_dim, self.action_dim
        if self.u_nominal is None or self._has_default_nominal:
            self.u_nominal = default_nominal_action(np.full(m, self.u_min), np.full(m, self.u_max))
            self._has_default_nominal = True
        else:
            self.u_nominal = checks.nominal_action(self.u_nominal, self.u_min, self.u_max, m)
        if self.state_names is not None:
            self.state_names = checks.names("state_names", self.state_names, d)
        if self.action_names is not None:
            self.action_names = checks.names("action_names", self.action_names, m)

    def _note_functions_of_time(self) -> None:
        timed = frozenset(name for name in MAY_TAKE_TIME if self._depends_on_time(name))
        if timed and self.continuing:
            raise ValueError(
                f"a continuing problem must be the same at all times, but its {min(timed)} "
                "depends on t"
            )
        self.functions_of_time = timed

    def _depends_on_time(self, name: str) -> bool:
        function = getattr(self, name)
        if getattr(function, "func", None) is _numerical_gradient:
            name = "reward_rate"
        return takes_time(name, getattr(self, name))

    def _complete(self) -> None:
        """Runs once the last constructor has returned, and so has set all that it will."""
        if not self._is_derived:
            self._derive()
        self._note_functions_of_time()
        normals_before = self.normals_per_step
        self.noise_dim = self.noise_dim or _columns_of_diffusion(self)
        if self.integrator == "auto" and self.substeps > 1:  # as a subclass may have set them
            self.integrator = "euler"
        if is_ours := self.integrator == "auto":
            self.integrator, self.substeps = _known_step.get() or self._best_step()
        if self.normals_per_step != normals_before:
            self._draws_per_step = _draws_per_step(self)
            self._make_buffers()
        self._is_made = True
        self._step_is_automatic = is_ours
        if self.integrator == "exact":
            self.exact_step()
        for caveat in self.caveats():
            warnings.warn(caveat, ProblemWarning, stacklevel=3)

    @abstractmethod
    def _make_buffers(self) -> None:
        """Build what depends on the number of random draws in a step."""

    @abstractmethod
    def _best_step(self) -> Step:
        """What integrator="auto" means for the present coefficients."""

    def _reconsider_step(self) -> None:
        """Take a better step if a new coefficient needs one. It must use the same random draws."""
        is_linear = self.linear_dynamics() is not None
        if self.integrator == "runge-kutta" or (self.integrator == "exact" and is_linear):
            return
        if self.integrator == "exact" and self.noise_dim != self.state_dim:
            return  # the next step says that the dynamics are no longer linear
        if self.integrator == "exact" or self._best_step() != EULER:
            fits = is_linear and self.noise_dim == self.state_dim
            vars(self)["integrator"] = "exact" if fits else "runge-kutta"

    def caveats(self) -> list[str]:
        """Why this may not be the problem that was meant. Making the env warns of each."""
        return []

    @property
    def takes_one_euler_step(self) -> bool:
        return self.integrator == "euler" and self.substeps == 1

    @property
    def has_own_beta(self) -> bool:
        """Whether `beta` is a coefficient of a subclass, and so not the discount rate."""
        return not isinstance(inspect.getattr_static(self, "beta"), _Beta)

    @property
    def problem_beta(self) -> float:
        """The discount rate, also in a subclass that `has_own_beta`."""
        return default_discount_rate(self.T) if self._given_beta is None else self._given_beta

    @problem_beta.setter
    def problem_beta(self, beta: float) -> None:
        self._given_beta = checks.number("beta", beta)

    @property
    def nominal_is_guessed(self) -> bool:
        """Whether `u_nominal` was not given, and 0 does not lie strictly within the bounds."""
        return self._has_default_nominal and not np.all((self.u_min < 0) & (self.u_max > 0))

    @property
    def dynamics_depend_on_time(self) -> bool:
        return not self.functions_of_time.isdisjoint(OF_THE_DYNAMICS)

    def time_of(self, step: Any) -> Time:
        """The time of a step's start, or of (N,) steps. None if no function depends on it."""
        return step * self.dt if self.functions_of_time else None

    def at(self, time: Time) -> Self:
        """The system as it is at `time`, whose functions take no `t`."""
        if time is None or not self.functions_of_time:
            return self
        bound = {
            name: functools.partial(call_at, getattr(self, name), time)
            for name in self.functions_of_time
        }
        return self.altered(**bound, functions_of_time=frozenset())

    @property
    def wraps(self) -> bool:
        """Whether `wrap` may change a state."""
        is_usual = getattr(self.wrap, "__func__", None) is ControlAffineSystem.wrap
        return bool(self._periodic) or not is_usual

    @property
    def noise_width(self) -> int:
        """The diffusion's normals in one substep. Over a whole step, k noises can spread to d."""
        return self.state_dim if self.integrator == "exact" else self.noise_dim or self.state_dim

    @property
    def normals_per_step(self) -> int:
        return self.action_dim + self.substeps * self.noise_width

    def substeps_on_noise_grid(self, least: int) -> int:
        """`least` substeps, or the next number that a `noise_dt` can be summed into."""
        if (draws := self._draws_per_step) is None:
            return least
        fitting = (count for count in range(least, draws) if draws % count == 0)
        return next(fitting, draws)

    def draw_normals(self, generator: np.random.Generator, out: Array) -> None:
        """Fill the (steps, normals_per_step) `out`: for each step exploration's m, then sigma's.

        With a `noise_dt`, each is the scaled sum of the draws on that finer grid.
        """
        if (count := self._draws_per_step) is None:
            generator.standard_normal(out=out)
            return
        m, parts = self.action_dim, self.substeps
        channels = m + self.noise_width
        for rows in np.array_split(out, min(len(out), 1 + len(out) * count * channels // 2**20)):
            fine = generator.standard_normal((len(rows), parts, count // parts, channels))
            sums = fine.sum(axis=2) / math.sqrt(count // parts)
            rows[:, :m] = sums[..., :m].sum(axis=1) / math.sqrt(parts)
            rows[:, m:] = sums[..., m:].reshape(len(rows), -1)

    @property
    def has_exits(self) -> bool:
        """Whether an episode can end before T."""
        return getattr(self.exits, "__func__", None) is not ControlAffineSystem.exits

    @property
    def has_controlled_diffusion(self) -> bool:
        """Whether the diffusion depends on the action."""
        default = ControlAffineSystem.controlled_diffusion
        return getattr(self.controlled_diffusion, "__func__", None) is not default

    def lengthened(self, steps: int) -> Self:
        """A copy of a continuing system whose episodes are cut off after `steps` instead."""
        return self.altered(steps=steps, T=steps * self.dt, _given_beta=self.problem_beta)

    def coarsened(self, most_steps: int) -> Self:
        """A copy whose episodes take as long, in at most so many steps."""
        if self.steps <= most_steps:
            return self
        coarse = self.altered(steps=most_steps, dt=self.steps * self.dt / most_steps, _exact=None)
        if self.integrator == "exact":
            return coarse
        return coarse.altered(integrator="runge-kutta", substeps=1)  # Euler's might not be stable

    def altered(self, **attributes: object) -> Self:
        """A copy for simulation alone: nothing is checked, and no space or buffer follows."""
        result = copy.copy(self)
        vars(result).update(attributes)
        return result

    def keeps(self, parent: type["ControlAffineSystem"], names: Iterable[str]) -> bool:
        """Whether no subclass, patch or period has changed these functions of `parent`."""
        return all(self.inherits(parent, name) for name in names) and not self._periodic

    def inherits(self, parent: type["ControlAffineSystem"], name: str) -> bool:
        """Whether its function `name` is the one that `parent` defines."""
        return bool(getattr(self, name) == MethodType(parent._as_defined[name], self))

    def linear_dynamics(self) -> LinearDynamics | None:
        """Constant A, B and Sigma, if the system is known to be ds = (A s + B a) dt + Sigma dw."""
        return None

    @property
    def is_linear(self) -> bool:
        """Whether it is known to have that form, with matrices that may depend on the time."""
        return self.linear_dynamics() is not None

    def exact_step(self) -> LinearStep:
        """The step of integrator="exact", for the present matrices."""
        if (dynamics := self.linear_dynamics()) is None:
            raise ValueError(
                "integrator='exact' is for the constant linear dynamics of LQRd-v1, and this "
                f"{type(self).__name__} has other ones: leave the integrator out"
            )
        content = [matrix.tobytes() for matrix in dynamics]
        if self._exact is None or self._exact[0] != content:
            self._exact = content, exact_step(dynamics, self.dt)
        return self._exact[1]

    @abstractmethod
    def drift(self, state: Array) -> Array:
        """g(s), of shape (N, d)."""

    @abstractmethod
    def control_matrix(self, state: Array) -> Array:
        """h(s), of shape (N, d, m)."""

    def diffusion(self, state: Array) -> Array:
        """sigma(s), of shape (N, d, k) for k Brownian motions, or its diagonal, of shape (N, d)."""
        raise NotImplementedError("a system must define diffusion or controlled_diffusion")

    def controlled_diffusion(self, state: Array, action: Array) -> Array:
        """sigma(s, a), of shape (N, d, k). Define it, in place of `diffusion`, if a matters.

        `action` is clipped, and is without the exploration noise.
        """
        return self.diffusion_matrix(state)

    def diffusion_matrix(self, state: Array) -> Array:
        """sigma(s) as (N, d, k), for what needs a whole matrix. A constant one is a view."""
        diffusion = self.diffusion(state)
        if diffusion.ndim == 3:
            return diffusion
        if diffusion.strides[0] == 0:
            return constant(np.diag(diffusion[0]), state)
        return diffusion[..., None] * np.eye(self.state_dim)

    @abstractmethod
    def reward_rate(self, state: Array, action: Array) -> Array:
        """r(s, a), of shape (N,)."""

    def terminal_reward(self, state: Array) -> Array:
        """The reward for ending in s, of shape (N,)."""
        return np.zeros(len(state))

    def exits(self, state: Array) -> NDArray[np.bool_]:
        """Which states end an episode as soon as a step reaches them, of shape (N,)."""
        return np.zeros(len(state), bool)

    def exit_reward(self, state: Array) -> Array:
        """The reward for ending in such a state, of shape (N,). It replaces the terminal reward."""
        return np.zeros(len(state))

    def first_states(self, normals: Array) -> Array:
        """(N, d) draws of the start, from as many standard normals."""
        return self.wrap(self.x0_mean + self.x0_std * normals)

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        """dr/da, of shape (N, m), by central differences. Beyond the clip, r need not exist."""
        gradient = np.empty_like(action)
        for component, unit in enumerate(np.eye(self.action_dim)):
            offset = 1e-6 * (np.minimum(1, (self.u_max - self.u_min) / 2) + np.abs(action)) * unit
            above = np.minimum(action + offset, self.u_max)
            below = np.maximum(action - offset, self.u_min)
            change = self.reward_rate(state, above) - self.reward_rate(state, below)
            gradient[:, component] = change / (above - below)[:, component]
        return gradient

    def wrap(self, state: Array) -> Array:
        """Bring each periodic coordinate of (N, d) states into (-period/2, period/2], in place."""
        for axis in self._periodic:
            state[:, axis] -= self.periods[axis] * np.ceil(
                state[:, axis] / self.periods[axis] - 0.5
            )
        return state


def _numerical_gradient(
    system: ControlAffineSystem, state: Array, action: Array, **time: Array
) -> Array:
    """dr/da for a reward that was assigned, in place of the class's closed form."""
    return ControlAffineSystem.reward_action_gradient(system.at(time.get("t")), state, action)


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


@np.errstate(all="ignore")
def _columns_of_diffusion(system: ControlAffineSystem) -> int:
    """The number k of Brownian motions. If the function is faulty, `check_shapes` says how."""
    state = np.tile(system.x0_mean, (2, 1))
    system = system.at(0.0)
    try:
        if system.has_controlled_diffusion:
            shape = np.shape(system.controlled_diffusion(state, np.tile(system.u_nominal, (2, 1))))
        else:
            shape = np.shape(system.diffusion(state))
    except Exception:
        return system.state_dim
    columns = shape[2] if len(shape) == 3 else system.state_dim
    return checks.integer("the diffusion's number of columns", columns, 1, checks.MAX_DIMENSION)


@functools.cache
def _coefficients_of(cls: type) -> frozenset[str]:
    """The attributes on which the choice of a step rests: functions, and their parameters."""
    constructors = [vars(c)["__init__"] for c in cls.mro()[:-1] if "__init__" in vars(c)]
    keywords = {name for made in constructors for name in inspect.signature(made).parameters}
    return frozenset(keywords | set(DYNAMICS)) - FIXED_SETTINGS - {"render_mode", "exp_noise"}


def _draws_per_step(system: ControlAffineSystem) -> int | None:
    if system.noise_dt is None:
        return None
    ratio = system.dt / checks.number("noise_dt", system.noise_dt, positive=True)
    if ratio * system.steps > MAX_NOISE_STEPS:
        raise ValueError(f"T / noise_dt is above the limit of {MAX_NOISE_STEPS:,}")
    if not math.isclose(ratio, round(ratio), rel_tol=2e-7) or round(ratio) % system.substeps:
        length = "dt" if system.substeps == 1 else "dt / substeps"
        raise ValueError(
            f"{length} = {system.dt / system.substeps:g} must be a whole multiple of noise_dt = "
            f"{system.noise_dt:g}"
        )
    return round(ratio)


def _start(name: str, value: ArrayLike, size: int) -> Array:
    result = checks.vector(name, value, size)
    if name == "x0_std" and result.min() < 0:
        raise ValueError(f"x0_std must be >= 0, got {result.min()}")
    if np.abs(result).max() > LARGEST_START:
        raise ValueError(f"x0_mean and x0_std must be at most {LARGEST_START:g} in size")
    return result


def _completing(constructor: Callable[..., None]) -> Any:
    """`constructor`, followed by `_complete` unless a subclass's constructor called it."""

    @functools.wraps(constructor)
    def construct(self: ControlAffineSystem, *arguments: Any, **keywords: Any) -> None:
        self._open_constructors += 1
        constructor(self, *arguments, **keywords)
        self._open_constructors -= 1
        if not self._open_constructors:
            self._complete()

    construct.completes_the_system = True  # type: ignore[attr-defined]
    return construct
