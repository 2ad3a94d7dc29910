"""From the env flags to the env that a run trains on."""

import contextlib
import functools
import inspect
import json
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from numpy.typing import ArrayLike, NDArray

import custom_envs
from ct_core.envs.env_id import env_source, find_spec
from ct_core.envs.foreign import Contained, drawing_from
from ct_core.flags import ENV_FLAGS, ArgsT, CommonArgs, Sizes
from ct_core.support import BadInputError, as_bad_input, flag, plain
from custom_envs.checks import Array
from custom_envs.env_file import UnknownKeyError
from custom_envs.interfaces import Copies, Traits, discount_rate_of, is_plain, maker_of
from custom_envs.sde import Step, real_plant, time_constant
from custom_envs.sde.features import OF_REAL_PLANTS

_GYM_KEYWORDS = {"max_episode_steps", "disable_env_checker"}
_OF_THE_WRAPPER = {"dt", "T", "exp_noise"}  # `ContinuousTime` takes those that the env does not
_NOT_OF_THE_DYNAMICS = {"render_mode", "observe_time", "seed", "beta"}
_UNKNOWN = inspect.Parameter.empty  # a default that only the env's attribute of that name shows


@dataclass(frozen=True)
class Problem:
    """An env, and all that the plumbing needs to know of it."""

    env: gym.Env[Any, Any]
    traits: Traits
    spec: EnvSpec
    given_keywords: dict[str, Any]
    resolved_keywords: dict[str, Any]  # with the env's defaults; for config.json
    beta: float
    env_step: dict[str, Any] | None  # as `CommonArgs` has it; None for another's env
    origin: str  # tells apart two files or modules that register one id
    added_noise: float | None  # what training adds to an env that has no noise of its own

    @functools.cached_property
    def sizes(self) -> Sizes:
        return Sizes(self.traits.state_dim, self.traits.action_dim)

    @functools.cached_property
    def steps(self) -> int:
        return self.traits.steps

    @property
    def dt(self) -> float:
        return self.traits.dt

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The lowest and the highest action."""
        space = cast(gym.spaces.Box, self.env.action_space)
        return space.low.astype(float), space.high.astype(float)

    @property
    def values_per_episode(self) -> int:
        return self.steps * self.traits.normals_per_step

    @property
    def identity(self) -> str:
        """Equal for two problems that have one oracle."""
        parts = self.spec.id, self.origin, self.given_keywords, self.env_step, self.beta
        return json.dumps(parts, default=plain, sort_keys=True)

    def make_env(self, **keywords: Any) -> gym.Env[Any, Any]:
        """The env on which a policy is scored. Another library's env has no noise added."""
        with warnings.catch_warnings(action="ignore", category=custom_envs.ProblemWarning):
            return self.changed(keywords).env

    def changed(self, keywords: dict[str, Any], beta: float | None = None) -> Self:
        """The problem with some of its env's keywords changed, or its discount rate."""
        _check_keywords(self.spec, keywords)
        step = self.env_step
        is_automatic = keywords.get("integrator") == "auto" or (step and step["is_automatic"])
        if is_automatic and not keywords.keys() <= _NOT_OF_THE_DYNAMICS:
            step = None
        given = self.given_keywords | keywords
        env, _ = _made(self.spec, given, step)
        if beta is None:
            beta = discount_rate_of(env) if "beta" in keywords else self.beta
        _set_discount_rate(env, beta)
        step = step or _step_of(env)
        return replace(
            self, env=env, traits=Traits.of(env), given_keywords=given, beta=beta, env_step=step
        )

    def settled(self, args: ArgsT) -> ArgsT:
        """`args`, with what the env has decided: its discount rate and its step."""
        return replace(args, beta=self.beta, env_step=self.env_step)

    def __str__(self) -> str:
        """The problem that is solved, in one line."""
        low, high = map(_brief, self.bounds)
        system = self.env.unwrapped
        step = "the env's own step"
        if isinstance(system, custom_envs.ControlAffineEnv):
            step = f"integrator = {system.integrator}, substeps = {system.substeps}"
        return (
            f"{self.spec.id} with dt = {self.dt:g}, T = {self.steps * self.dt:g}"
            f"{' (continuing)' * self.traits.continuing}, beta = {self.beta:g}, actions from "
            f"{low} to {high}, {self._noise_in_words()}, and {step}"
        )

    def _noise_in_words(self) -> str:
        strength = self.added_noise or self.traits.exp_noise
        if strength is None or not np.any(strength):
            return "no exploration noise"
        text = f"exp_noise = {_brief(strength)}"
        if self.traits.exploration != "white":
            return f"{text} ({self.traits.exploration})"
        when = ", in training only" * self.is_foreign
        spread = _brief(strength / np.sqrt(self.dt), ".2g")
        return f"{text} (which adds about {spread} to each action{when})"

    def make_training_env(self, **keywords: Any) -> gym.Env[Any, Any]:
        noise = {"exp_noise": self.added_noise} if self.is_foreign else {}
        return self.make_env(**noise | keywords)

    @contextlib.contextmanager
    def envs_to_score(self, copies: int) -> Iterator[gym.Env[Any, Any] | Copies]:
        """A plain env, which is simulated in batches of any size, or else so many copies."""
        if is_plain(self.env):
            yield self.env
            return
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self.make_env()) for _ in range(copies)]

    @property
    def is_foreign(self) -> bool:
        """Whether it is an ordinary Gymnasium env, which `ContinuousTime` has adapted."""
        return self.added_noise is not None

    @functools.cached_property
    def caveats(self) -> list[str]:
        """What making the env warns of. A run says it in its own report."""
        system = self.env.unwrapped
        return system.caveats() if isinstance(system, custom_envs.ControlAffineEnv) else []


def _brief(values: ArrayLike, form: str = "g") -> str:
    bounds = np.atleast_1d(values)
    shown = bounds[:1] if (bounds == bounds[0]).all() else bounds
    words = [f"{bound:{form}}" for bound in shown[:6]] + ["..."] * (len(shown) > 6)
    return words[0] if len(words) == 1 else f"({', '.join(words)})"


def _set_discount_rate(env: gym.Env[Any, Any], beta: float) -> None:
    """Not as a keyword, since an env may well have a keyword `beta` of its own."""
    if isinstance(env, custom_envs.ContinuousTime):
        env.beta = beta
    elif isinstance(env.unwrapped, custom_envs.ControlAffineEnv):
        env.unwrapped.problem_beta = beta


def _step_of(env: gym.Env[Any, Any]) -> dict[str, Any] | None:
    if not isinstance(system := env.unwrapped, custom_envs.ControlAffineEnv):
        return None
    return {"integrator": system.integrator, "substeps": system.substeps, "is_automatic": True}


def _made(
    spec: EnvSpec, keywords: dict[str, Any], step: dict[str, Any] | None
) -> tuple[gym.Env[Any, Any], bool]:
    """`gym.make`, then `ContinuousTime` unless the env has exploration noise, and whether so."""
    defaults, open_ended = _keywords_of(spec)
    own = {
        name: value
        for name, value in keywords.items()
        if open_ended or name in defaults or name not in _OF_THE_WRAPPER
    }
    rest = {name: value for name, value in keywords.items() if name not in own}
    if "T" in rest and spec.max_episode_steps:
        own.setdefault("max_episode_steps", -1)  # the horizon takes the place of the usual limit
    # An env that draws its parameters from NumPy's global generator is then the same in each copy.
    with drawing_from(np.random.MT19937(0)):
        env = gym.make(spec, **own)
    if step and isinstance(env.unwrapped, custom_envs.ControlAffineEnv):
        env.unwrapped.pin_step(Step(step["integrator"], step["substeps"]))
    if not env.has_wrapper_attr("exp_noise"):
        # An env that takes any keyword may have ignored these, so the wrapper gets them all.
        given = {name: keywords[name] for name in _OF_THE_WRAPPER & keywords.keys()}
        adapted = custom_envs.ContinuousTime(env, **{"exp_noise": 0.0} | given)
        adapted.env = Contained(env)
        return adapted, True
    for name in rest:
        raise ValueError(_no_such_keyword(spec, name, defaults))
    is_ours = isinstance(env.unwrapped, custom_envs.ControlAffineEnv)
    return env if is_ours else Contained(env), False


def with_env_file_read(args: ArgsT) -> ArgsT:
    """`args` with `env_file_keywords` taken from `env_file`."""
    if args.env_file is None:
        return args
    spec, defaults, open_ended = _look_up(args)
    allowed = None if open_ended else [*defaults, *_GYM_KEYWORDS]
    with as_bad_input(f"--env-file {args.env_file}"):
        try:
            keywords = custom_envs.read_env_file(
                args.env_file, args.keys_of_env_file, allowed=allowed
            )
        except UnknownKeyError as error:
            message = _no_such_keyword(spec, error.key, defaults)
            if error.present:
                message += (
                    f". The file has {', '.join(error.present):.200}: choose and rename these with "
                    "--env-keys, as in --env-keys A=A B=B2"
                )
            raise ValueError(message) from None
    return replace(args, env_file_keywords=keywords)


def _no_such_keyword(spec: EnvSpec, keyword: str, known: Iterable[str]) -> str:
    listed = textwrap.shorten(" ".join(known), 180, placeholder=" and more")
    return f"{spec.id} has no keyword {keyword!r}; it has {listed}"


def _check_keywords(spec: EnvSpec, keywords: Iterable[str]) -> None:
    defaults, open_ended = _keywords_of(spec)
    for keyword in keywords:
        if not (open_ended or keyword in {*defaults, *_GYM_KEYWORDS, *_OF_THE_WRAPPER}):
            raise ValueError(_no_such_keyword(spec, keyword, defaults))


def make_problem(args: CommonArgs) -> Problem:
    spec, defaults, _ = _look_up(args)
    if args.env_file_keywords is None:
        args = with_env_file_read(args)
    from_file = args.env_file_keywords or {}
    keywords = from_file | args.env_kwargs
    sources = dict.fromkeys(from_file, f"--env-file {args.env_file}")
    sources |= dict.fromkeys(args.env_kwargs, "--env-kwargs")
    for name, keyword in ENV_FLAGS.items():
        if (value := getattr(args, name)) is not None:
            keywords[keyword] = value
            sources[keyword] = f"{flag(name)} {value}"
    for keyword, source in sources.items():
        with as_bad_input(source):
            _check_keywords(spec, [keyword])

    culprits = " ".join(dict.fromkeys(sources.values())) or f"--env-id {args.env_id}"
    if keywords.get("render_mode") is not None:
        raise BadInputError(
            f"{sources['render_mode']}: an agent trains without a render_mode; see --capture-video"
        )
    try:
        with warnings.catch_warnings(action="ignore", category=custom_envs.ProblemWarning):
            env, is_foreign = _made(spec, keywords, args.env_step)
    except MemoryError:
        raise
    except Exception as error:  # the env's constructor may be anyone's
        raise BadInputError(f"{culprits}: {error}") from error

    added_noise = None
    if isinstance(env, custom_envs.ContinuousTime) and is_foreign:
        if args.needs_exploration_noise and "exp_noise" not in keywords:
            env.exp_noise = custom_envs.ContinuousTime(env.env, env.dt, env.T).exp_noise
        added_noise = env.exp_noise
        env.exp_noise = 0.0
        keywords.pop("exp_noise", None)

    with as_bad_input(f"--env-id {args.env_id}"):
        _check_spaces(env)
        traits = Traits.of(env)
        horizon = traits.steps * traits.dt
    beta = discount_rate_of(env) if args.beta is None else args.beta
    _set_discount_rate(env, beta)
    system = env.unwrapped
    if isinstance(system, custom_envs.ControlAffineEnv) and system.continuing:
        with as_bad_input("--beta"):
            time_constant(system.system, beta)
        if traits.time_limit and not is_plain(env):
            raise BadInputError(
                f"{culprits}: a continuing env under a time limit has no return to report, as "
                "that goes on for ever: leave out max_episode_steps"
            )

    is_ours = isinstance(system, custom_envs.ControlAffineEnv)
    left_out = (*getattr(system, "replaced_keywords", ()), *real_plant.KEYWORDS * is_ours)
    resolved = {
        name: getattr(system, name, default) if default is _UNKNOWN else default
        for name, default in defaults.items()
        if name not in left_out
    }
    if is_foreign:
        resolved |= {"dt": traits.dt, "T": horizon, "exp_noise": added_noise}
    resolved |= spec.kwargs | keywords
    if isinstance(system, custom_envs.ControlAffineEnv):
        resolved |= {"integrator": system.integrator, "substeps": system.substeps}
    if resolved.get("beta") is None or not getattr(system, "has_own_beta", True):
        resolved["beta"] = beta
    sizes = {"state_dim": traits.state_dim, "action_dim": traits.action_dim}
    if isinstance(system, custom_envs.ControlAffineEnv) and traits.features & OF_REAL_PLANTS:
        sizes["state_dim"] = system.state_dim  # which is not that of an observation
    resolved |= {name: size for name, size in sizes.items() if name in resolved}
    return Problem(
        env=env,
        traits=traits,
        spec=spec,
        given_keywords=keywords,
        resolved_keywords={name: x for name, x in resolved.items() if _is_storable(x)},
        beta=beta,
        env_step=args.env_step or _step_of(env),
        origin=(env_source(args) or {}).get("sha256", args.env_id),
        added_noise=added_noise,
    )


def _look_up(args: CommonArgs) -> tuple[EnvSpec, dict[str, Any], bool]:
    """The env's spec, its keywords' defaults, and whether it takes further keywords."""
    try:
        spec = find_spec(args)
        return spec, *_keywords_of(spec)
    except (gym.error.Error, ImportError, ValueError, TypeError) as error:
        raise BadInputError(f"--env-id {args.env_id}: {error}") from error


def _keywords_of(spec: EnvSpec) -> tuple[dict[str, Any], bool]:
    entry = spec.entry_point
    creator = load_env_creator(entry) if isinstance(entry, str) else entry
    # A constructor that takes **keywords hands them on to its parent's, with defaults of its own.
    functions = [creator]
    if isinstance(creator, type):
        functions = [vars(cls)["__init__"] for cls in creator.mro()[:-1] if "__init__" in vars(cls)]
    defaults: dict[str, Any] = {}
    for depth, function in enumerate(filter(None, functions)):
        parameters = inspect.signature(function).parameters.values()
        named = (p for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD))
        for parameter in (p for p in named if p.name != "self"):
            defaults.setdefault(parameter.name, _UNKNOWN if depth else parameter.default)
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return defaults, False
    return defaults, bool(functions)


def _check_spaces(env: gym.Env[Any, Any]) -> None:
    for kind, space in (("observation", env.observation_space), ("action", env.action_space)):
        if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
            raise ValueError(
                f"the {kind} space must be a one-dimensional Box, got {space}{maker_of(env, kind)}"
            )


def _is_storable(value: object) -> bool:
    try:
        json.dumps(value, default=lambda array: array.tolist())
    except (AttributeError, TypeError):
        return False
    return True


def finite_bounds(low: ArrayLike, high: ArrayLike, limit: float) -> NDArray[np.float32]:
    """The (2, m) bounds for an agent that needs some: -limit to limit where there are none.

    An action with one bound gets a range of at least twice the limit.
    """
    low, high = np.asarray(low), np.asarray(high)
    low = np.where(np.isfinite(low), low, np.minimum(high, limit) - 2 * limit)
    high = np.where(np.isfinite(high), high, np.maximum(low, -limit) + 2 * limit)
    return np.array([low, high], np.float32)
