"""What a user writes: a class with a system's functions and settings. It freezes into a system."""

import copy
import warnings
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from custom_envs.checks import Array
from custom_envs.sde import real_plant, settings
from custom_envs.sde.coefficients import check_shapes, check_times, with_its_diffusion_read
from custom_envs.sde.errors import ProblemWarning
from custom_envs.sde.exact_step import LinearDynamics
from custom_envs.sde.real_plant import Transformer
from custom_envs.sde.real_plant.parameters import AtTheMiddle, named_by, parameters_of
from custom_envs.sde.simulator import Simulator
from custom_envs.sde.step_choice import choose_step
from custom_envs.sde.stepping import EULER, Exploration, Integrator, Step
from custom_envs.sde.system import ControlAffineSystem, Parameter
from custom_envs.sde.times import MAY_TAKE_TIME, OF_THE_ACTION, takes_time

DYNAMICS = ("drift", "control_matrix", "diffusion", "controlled_diffusion", "wrap")
FUNCTIONS = (*DYNAMICS, "reward_rate", "terminal_reward", "exits", "exit_reward", "first_states")
DERIVED = ("system", "simulator")


class _Completed(ABCMeta):
    """A subclass's constructor may go on setting things after that of its parent has returned."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        made = super().__call__(*arguments, **keywords)
        made._complete()
        return made


class SystemDefinition(metaclass=_Completed):
    """The coefficients of ds = (g(s) + h(s) a) dt + sigma(s) dw, its rewards and its settings.

    Every function takes a batch: `state` is (N, d) and `action` (N, m). One that depends on the
    time has a last parameter `t`, and gets (N,) times. An assignment makes a new `system`.

    A class may state what it knows of its functions: `reward_action_gradient`, and the attributes
    from `is_linear` on. Like Python's `__hash__` beside `__eq__`, a statement holds for the
    functions that stand beside it, and lapses where a subclass or an assignment replaces one.
    """

    rewards_are_costs = False  # True where no reward is positive, so a ratio of returns has meaning
    picture: str | None = None  # a key of rendering.pictures.PICTURES; None goes by the dimension
    transforms: Sequence[Transformer] = ()  # each makes another kind of problem of it, in turn

    is_linear = False  # ds = (A s + B a) dt + Sigma dw
    has_constant_dynamics = False  # so that Euler's step is exact
    has_known_form = False  # for the oracles that are made for this class
    timeless: Collection[str] = ()  # functions that have a parameter `t`, and do not need it

    # `settings.derived` sets these.
    state_dim: int
    action_dim: int
    dt: float
    T: float
    steps: int
    x0_mean: Array
    x0_std: Array
    u_min: Any
    u_max: Any
    u_nominal: Any = None
    state_names: Sequence[str] | None = None
    action_names: Sequence[str] | None = None
    periods: Array
    continuing: bool
    exp_noise: Any
    exploration: Exploration
    noise_dt: float | None
    problem_beta: float  # the discount rate, also as `beta` unless a subclass has one of its own
    nominal_is_guessed: bool

    _as_written: ClassVar[dict[str, Any]]
    _given: dict[str, Any]  # the settings, before their defaults
    _real_plant: dict[str, Any]  # those of its keywords that were given
    _parameters: tuple[Parameter, ...]
    _angles: list[tuple[int, float]]  # each one's axis and period
    _is_made = False
    _has_own_beta = False
    _pinned_step: Step | None = None
    _played_steps: int | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._as_written = dict(vars(cls))  # a class may be patched later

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
        keywords = locals() | {"problem_beta": beta}
        for name in settings.OPERATING_POINT:
            keywords[name] = getattr(self, name) if keywords[name] is None else keywords[name]
        # They are no attributes, as a subclass may well have a `delay` or a `risk` of its own.
        self._real_plant = {
            name: value if callable(value) else copy.deepcopy(value)
            for name in real_plant.KEYWORDS
            if (value := keywords[name]) is not None
        }
        self._parameters = parameters_of(uncertain, setpoints)
        self._has_own_beta = hasattr(self, "beta")
        self._take({name: keywords[name] for name in settings.SETTINGS})

    @abstractmethod
    def drift(self, state: Array) -> Array:
        """g(s), of shape (N, d)."""

    @abstractmethod
    def control_matrix(self, state: Array) -> Array:
        """h(s), of shape (N, d, m)."""

    diffusion: Any = None
    """sigma(s), of shape (N, d, k) for k Brownian motions, or its diagonal, of shape (N, d)."""

    controlled_diffusion: Any = None
    """sigma(s, a), of shape (N, d, k). Define it, in place of `diffusion`, if a matters.

    The action is clipped, and is without the exploration noise.
    """

    @abstractmethod
    def reward_rate(self, state: Array, action: Array) -> Array:
        """r(s, a), of shape (N,)."""

    def reward_action_gradient(self, state: Array, action: Array) -> Array:
        """dr/da, of shape (N, m). By default it comes from central differences."""
        return replace(self.system, reward_slope=None).reward_action_gradient(state, action)

    def terminal_reward(self, state: Array) -> Array:
        """The reward for ending in s, of shape (N,)."""
        return np.zeros(len(state))

    exits: Any = None
    """Which states end an episode as soon as a step reaches them: (N,) booleans."""

    def exit_reward(self, state: Array) -> Array:
        """The reward for ending in such a state, of shape (N,). It replaces the terminal reward."""
        return np.zeros(len(state))

    def first_states(self, normals: Array) -> Array:
        """(N, d) draws of the start, from as many standard normals."""
        return self.wrap(self.x0_mean + self.x0_std * normals)

    def wrap(self, state: Array) -> Array:
        """Bring each periodic coordinate of (N, d) states into (-period/2, period/2], in place."""
        for axis, period in self._angles:
            state[:, axis] -= period * np.ceil(state[:, axis] / period - 0.5)
        return state

    def linear_dynamics(self) -> LinearDynamics | None:
        """For a class that `is_linear`: its matrices, unless they depend on the time."""
        return None

    def caveats(self) -> list[str]:
        """Why this may not be the problem that was meant. Making the env warns of each."""
        return []

    @cached_property
    def system(self) -> ControlAffineSystem:
        """The problem as it is now, frozen."""
        return copy.copy(self)._frozen()

    @cached_property
    def simulator(self) -> Simulator:
        """`system` with its transforms."""
        return real_plant.simulator_of(self.system, self.transforms, self._real_plant)

    @property
    def integrator(self) -> Integrator:
        return self.system.integrator

    @property
    def substeps(self) -> int:
        return self.system.substeps

    @property
    def has_own_beta(self) -> bool:
        """Whether `beta` is a coefficient of a subclass, and so not the discount rate."""
        return self._has_own_beta

    @property
    def wraps(self) -> bool:
        return bool(self._angles)

    def still_states(self, statement: str, functions: Collection[str]) -> bool:
        """Whether the attribute `statement` still holds, as none of `functions` is newer."""
        for namespace in (vars(self), *map(vars, type(self).mro())):
            if statement in namespace:
                written = namespace.get("_as_written", namespace)
                is_intact = all(namespace.get(name) is written.get(name) for name in functions)
                return is_intact and bool(getattr(self, statement))
            if not namespace.keys().isdisjoint(functions):
                break
        return False

    def pin_step(self, step: Step) -> None:
        """Let integrator="auto" mean `step`, as it did when a stored run was trained."""
        self._pinned_step = step

    def play_on(self, steps: int | None) -> None:
        """Cut a continuing problem's episodes off after so many steps, or again at T if None."""
        self._played_steps = steps

    def __setattr__(self, name: str, value: Any) -> None:
        if name in DERIVED:
            raise AttributeError(f"{name} is made from the env's functions: choose another name")
        if name == "beta" and "_given" in vars(self):
            self._has_own_beta |= not self._is_made
            name = name if self._has_own_beta else "problem_beta"
        if not self._is_made or name.startswith("_"):
            return self._assign(name, value)
        if name in settings.FIXED or (name in real_plant.KEYWORDS and not hasattr(self, name)):
            present: Any = getattr(self, name, self._real_plant.get(name))
            if not np.array_equal(value, present):
                raise AttributeError(
                    f"{name} cannot change once the env is made, as its steps and spaces depend "
                    "on it: make a new env"
                )
            return
        before = dict(vars(self))
        try:
            self._assign(name, value)
            if name in FUNCTIONS or name in self._checked_names():
                self._check()
        except Exception:
            vars(self).clear()
            vars(self).update(before)
            raise

    def _assign(self, name: str, value: Any) -> None:
        if name not in settings.SETTINGS or "_given" not in vars(self):
            if name not in ("integrator", "substeps"):
                super().__setattr__(name, self._shaped(name, value))
        elif self._is_made:
            self._take(self._given | {name: value})
        else:  # it may not fit the others until the constructor has set them too
            self._given[name] = vars(self)[name] = value
        for derived in DERIVED:
            vars(self).pop(derived, None)

    def _shaped(self, name: str, value: Any) -> Any:
        """What is kept for an assigned coefficient. A subclass may check it."""
        return value

    def _checked_names(self) -> Collection[str]:
        """The attributes whose assignment is tried at once."""
        return settings.SETTINGS

    def _take(self, given: dict[str, Any]) -> None:
        derived = settings.derived(given)
        angles = [(axis, x) for axis, x in enumerate(derived["periods"].tolist()) if x < np.inf]
        vars(self).update(derived, _given=given, _angles=angles)
        if not self._has_own_beta:
            vars(self)["beta"] = self.problem_beta

    def _complete(self) -> None:
        self._take(self._given)
        self._is_made = True
        self._check()
        for caveat in self.caveats():
            warnings.warn(caveat, ProblemWarning, stacklevel=3)

    def _check(self) -> None:
        system = self.simulator.system
        check_shapes(system)
        check_times(system)
        if system.integrator == "exact":
            _ = system.exact_step  # which may overflow

    def _frozen(self) -> ControlAffineSystem:
        """Its functions are those of `self`, which nobody else holds."""
        if self.diffusion is None and self.controlled_diffusion is None:
            raise ValueError("a system must define diffusion or controlled_diffusion")
        has_slope = self.still_states("reward_action_gradient", ["reward_rate"])
        taken = self._parameters_taken()
        is_linear = self.still_states("is_linear", DYNAMICS) and not self.wraps
        is_linear &= taken.keys().isdisjoint(DYNAMICS)
        own: dict[str, Any] = {
            "diffusion": self.diffusion if self.controlled_diffusion is None else None,
            "noise_dim": self.state_dim,
            "has_constant_diffusion": False,
            "is_linear": is_linear,
            "linear_dynamics": self.linear_dynamics() if is_linear else None,
            "reward_slope": self.reward_action_gradient if has_slope else None,
            "has_exits": self.exits is not None,
            "exits": self.exits or _never,
            "beta": self.problem_beta,
            "span": self.steps,
            "functions_of_time": self._functions_of_time(has_slope),
            "parameters": self._parameters,
            "parameters_taken": taken,
            "definition": self,
            **EULER._asdict(),
        }
        names = [item.name for item in fields(ControlAffineSystem) if item.name not in own]
        own |= {name: getattr(self, name) for name in names}
        own |= {name: AtTheMiddle(own[name], taken[name]) for name in taken if own[name]}
        system = with_its_diffusion_read(ControlAffineSystem(**own))
        system = replace(system, **self._step_of(system)._asdict())
        return system.lengthened(self._played_steps) if self._played_steps else system

    def _named_by(self, name: str) -> tuple[Parameter, ...]:
        """The parameters that the function `name` takes."""
        return named_by(getattr(self, name), self._parameters, 1 + (name in OF_THE_ACTION))

    def _parameters_taken(self) -> dict[str, tuple[Parameter, ...]]:
        taken = {name: named for name in MAY_TAKE_TIME if (named := self._named_by(name))}
        for own in set(self._parameters).difference(*taken.values()):
            raise ValueError(f"{own.keyword} has {own.name!r}, but no function takes that name")
        if "reward_action_gradient" in taken:
            taken["reward_slope"] = taken.pop("reward_action_gradient")
        return taken

    def _functions_of_time(self, has_slope: bool) -> frozenset[str]:
        timed = {
            name
            for name in MAY_TAKE_TIME
            if getattr(self, name) is not None
            and takes_time(name, getattr(self, name))
            and not (self.still_states("timeless", [name]) and name in self.timeless)
        }
        if timed and self.continuing:
            raise ValueError(
                f"a continuing problem must be the same at all times, but its {min(timed)} "
                "depends on t"
            )
        if has_slope and "reward_action_gradient" in timed:
            timed.add("reward_slope")
        unused = {"reward_action_gradient"} | (
            {"diffusion"} if self.controlled_diffusion else set()
        )
        return frozenset(timed - unused)

    def _step_of(self, system: ControlAffineSystem) -> Step:
        step = settings.step_of(self._given) or self._pinned_step
        if step is None:
            is_constant = self.still_states("has_constant_dynamics", DYNAMICS)
            return EULER if is_constant else choose_step(system)
        if step.integrator == "exact" and system.linear_dynamics is None:
            raise ValueError(
                "integrator='exact' is for the constant linear dynamics of LQRd-v1, and this "
                f"{type(self).__name__} has other ones: leave the integrator out"
            )
        return step


def _never(state: Array) -> Any:
    return np.zeros(len(state), bool)
