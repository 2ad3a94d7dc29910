"""From the env flags to the env that a run trains on."""

import functools
import inspect
import json
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

import custom_envs
from ct_core.envs.env_id import env_source, find_spec
from ct_core.flags import ENV_FLAGS, ArgsT, CommonArgs, Sizes
from ct_core.support import BadInputError, as_bad_input, flag
from custom_envs.env_file import UnknownKeyError
from custom_envs.sde import euler_instability, time_constant

_GYM_KEYWORDS = {"max_episode_steps", "disable_env_checker"}
_UNKNOWN = inspect.Parameter.empty  # a default that only the env's attribute of that name shows


@dataclass(frozen=True)
class Problem:
    """An env, and all that the plumbing needs to know of it."""

    env: gym.Env[Any, Any]
    spec: EnvSpec
    given_keywords: dict[str, Any]
    resolved_keywords: dict[str, Any]  # with the env's defaults; for config.json
    sizes: Sizes
    dt: float
    steps: int
    origin: str = ""  # tells apart two files or modules that register one id

    def make_env(self, **keywords: Any) -> gym.Env[Any, Any]:
        return _make(self.spec, self.given_keywords | keywords)

    @property
    def continuing(self) -> bool:
        return bool(getattr(self.env.unwrapped, "continuing", False))

    @functools.cached_property
    def caveats(self) -> list[str]:
        """What making the env warns of. A run says it in its own report."""
        system = self.env.unwrapped
        return system.caveats() if isinstance(system, custom_envs.ControlAffineEnv) else []

    @functools.cached_property
    def step_is_unstable(self) -> bool:
        system = self.env.unwrapped
        return isinstance(system, custom_envs.ControlAffineEnv) and bool(euler_instability(system))


def _make(spec: EnvSpec, keywords: dict[str, Any]) -> gym.Env[Any, Any]:
    with warnings.catch_warnings(action="ignore", category=custom_envs.ProblemWarning):
        return gym.make(spec, **keywords)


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
    return f"{spec.id} has no keyword {keyword!r}; it has {' '.join(known)}"


def make_problem(args: CommonArgs) -> Problem:
    spec, defaults, open_ended = _look_up(args)
    if args.env_file_keywords is None:
        args = with_env_file_read(args)
    from_file = args.env_file_keywords or {}
    keywords = from_file | args.env_kwargs
    sources = dict.fromkeys(from_file, f"--env-file {args.env_file}")
    sources |= dict.fromkeys(args.env_kwargs, "--env-kwargs")
    for name, keyword in ENV_FLAGS.items():
        if (value := getattr(args, name)) is not None:
            keywords[keyword], sources[keyword] = value, f"{flag(name)} {value}"
    for keyword, source in sources.items():
        if not (open_ended or keyword in defaults or keyword in _GYM_KEYWORDS):
            raise BadInputError(f"{source}: {_no_such_keyword(spec, keyword, defaults)}")

    culprits = " ".join(dict.fromkeys(sources.values())) or f"--env-id {args.env_id}"
    if keywords.get("render_mode") is not None:
        raise BadInputError(
            f"{sources['render_mode']}: an agent trains without a render_mode; see --capture-video"
        )
    try:
        env = _make(spec, keywords)
    except (ValueError, TypeError, AssertionError, gym.error.Error) as error:
        raise BadInputError(f"{culprits}: {error}") from error
    with as_bad_input(f"--env-id {args.env_id}"):
        sizes, dt, steps = measure(env)
    if isinstance(system := env.unwrapped, custom_envs.ControlAffineEnv) and system.continuing:
        with as_bad_input("--beta"):
            time_constant(system, args.beta)

    resolved = {
        name: getattr(env.unwrapped, name, default) if default is _UNKNOWN else default
        for name, default in defaults.items()
        if name not in getattr(env.unwrapped, "replaced_keywords", ())
    }
    resolved |= spec.kwargs | keywords
    resolved |= {name: size for name, size in sizes._asdict().items() if name in resolved}
    storable = {name: value for name, value in resolved.items() if _is_storable(value)}
    return Problem(
        env,
        spec,
        keywords,
        storable,
        sizes,
        dt,
        steps,
        (env_source(args) or {}).get("sha256", args.env_id),
    )


def _look_up(args: CommonArgs) -> tuple[EnvSpec, dict[str, Any], bool]:
    """The env's spec, its keywords' defaults, and whether it takes further keywords."""
    try:
        spec = find_spec(args)
        entry = spec.entry_point
        creator = load_env_creator(entry) if isinstance(entry, str) else entry
    except (gym.error.Error, ImportError, ValueError, TypeError) as error:
        raise BadInputError(f"--env-id {args.env_id}: {error}") from error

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
            return spec, defaults, False
    return spec, defaults, True


def measure(env: gym.Env[Any, Any]) -> tuple[Sizes, float, int]:
    """The env's sizes, time step and the most steps in an episode."""
    shapes = []
    for kind, space in (("observation", env.observation_space), ("action", env.action_space)):
        if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
            raise ValueError(f"the {kind} space must be a one-dimensional Box, got {space}")
        shapes.append(space.shape[0])
    limit = env.spec.max_episode_steps if env.spec else None
    if not (env.has_wrapper_attr("dt") and (limit or env.has_wrapper_attr("T"))):
        raise ValueError(
            "a continuous-time agent needs the env's attributes dt and T (or, in place of T, "
            "max_episode_steps)"
        )
    dt = env.get_wrapper_attr("dt")
    horizon = env.get_wrapper_attr("T") if env.has_wrapper_attr("T") else limit * dt
    steps = min(custom_envs.episode_steps(horizon, dt), limit or sys.maxsize)
    observe_time = bool(getattr(env.unwrapped, "observe_time", False))
    return Sizes(shapes[0] - observe_time, shapes[1]), float(dt), steps


def _is_storable(value: object) -> bool:
    try:
        json.dumps(value, default=lambda array: array.tolist())
    except (AttributeError, TypeError):
        return False
    return True
