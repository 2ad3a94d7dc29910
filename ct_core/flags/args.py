"""The flags that every agent has."""

import contextlib
import functools
import json
import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np
import tyro

from ct_core.support import as_bad_input, check_paths, flag
from custom_envs import Traits, checks
from custom_envs.sde import Integrator

MAX_WIDTH = 2**24
MAX_SEEDS = 4096
MAX_EPISODES = 10**9
MAX_SNAPSHOTS = 10**4
MAX_WEIGHTS = 2**30  # 4 GiB
MAX_SEED = 2**32 - 1  # one word of a SeedSequence; a longer seed would run into the update's word

ENV_FLAGS = {  # and the env's keyword that each one sets
    "data_dim": "state_dim",
    "action_dim": "action_dim",
    "reward_scale": "Q",
    "process_noise": "Sigma",
    "exploration_noise": "exp_noise",
    "u_max": "u_max",
    "dt": "dt",
    "horizon": "T",
    "integrator": "integrator",
    "substeps": "substeps",
    "noise_dt": "noise_dt",
}


class Sizes(NamedTuple):
    """The number of coordinates of a state, d, and of an action, m."""

    state_dim: int
    action_dim: int


def json_object(words: list[str]) -> dict[str, Any]:
    try:
        value = json.loads(words[0])
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError('expected a JSON object, such as {"B": -1}')
    return value


JsonObject = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=json_object,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    ),
]

# A run fills it in once the env is made, so it is a number wherever an agent reads it.
if TYPE_CHECKING:
    DiscountRate = float
else:
    DiscountRate = float | None


# A sweep validates thousands of cells.
_type_hints: Callable[[type], dict[str, Any]] = functools.cache(get_type_hints)


class _KnowsItsGivenFlags:
    """A flag that is given at its default looks like one that is left out, but is a request."""

    __slots__ = ("given_flags",)  # so it is no field, and not in vars()
    given_flags: frozenset[str]

    def __new__(cls, *values: Any, **flags: Any) -> Self:
        self = super().__new__(cls)
        names = [item.name for item in fields(cls) if not item.kw_only]  # type: ignore[arg-type]
        flags |= dict(zip(names, values, strict=False))
        is_a_copy = flags.keys() >= set(names)  # `replace` passes every flag, asked for or not
        self.given_flags = frozenset(
            () if is_a_copy else (n for n in flags if flags[n] is not None)
        )
        return self


@dataclass
class CommonArgs(_KnowsItsGivenFlags):
    """An agent's `Args` subclasses this, adds its own flags and fills in the defaults."""

    # Whether `ContinuousTime` adds its usual noise to an env that has none, if no flag sets it.
    needs_exploration_noise: ClassVar[bool] = False
    # Whether a seed's work takes one thread, and `--threads` counts the processes of `share_out`.
    has_a_thread_per_seed: ClassVar[bool] = False
    # The features of a problem that the agent supports. None means any, as it only plays episodes.
    supports: ClassVar[frozenset[str] | None] = None

    exp_name: str = "experiment"
    """the name of this experiment, used in the names of its run folders"""
    seed: int = 1
    """the first seed"""
    num_seeds: int = 1
    """train the seeds seed, seed + 1, ... as one batch"""
    episodes: int | None = None
    """episodes per seed, rounded up to whole updates; None follows the agent's rule"""
    width: int = 1024
    """the number of hidden units n of each network"""
    learning_rate: float | None = None
    """the step eta; None follows the agent's rule"""
    beta: DiscountRate = None  # type: ignore[assignment]
    """the reward at time t counts exp(-beta t); None means the env's: 0.1, or 1 / T if less"""

    env_id: str = "LQRd-v1"
    """a Gymnasium id; path/to/file.py:Name-v0 or module:Name-v0 imports its source first"""
    env_source: tyro.conf.Suppress[dict[str, str] | None] = field(default=None, kw_only=True)
    """where the file in env_id was when the run began, and a digest of what it held"""
    env_step: tyro.conf.Suppress[dict[str, Any] | None] = field(default=None, kw_only=True)
    """the integrator and the substeps that "auto" stood for, and whether it chose them"""
    env_fingerprint: tyro.conf.Suppress[list[float] | None] = field(default=None, kw_only=True)
    """a few numbers from the env's behaviour when the run began"""
    env_kwargs: JsonObject = field(default_factory=dict)
    """the env's keywords; a flag below takes precedence unless it is None"""
    env_file: Path | None = None
    """the env's keywords in a .json, .toml, .npz or .mat file; --env-kwargs takes precedence"""
    env_keys: Annotated[list[str] | None, tyro.conf.arg(metavar="OURS=THEIRS...")] = field(
        default=None, kw_only=True
    )
    """read only these keys of env_file, under our names, as in A=A B=B2 Cz=C1 Dz=D12"""
    env_file_keywords: tyro.conf.Suppress[dict[str, Any] | None] = None
    """what env_file held when the run began, so that a resumed run does not depend on the file"""
    data_dim: int | None = None
    """the state dimension d (keyword state_dim)"""
    action_dim: int | None = None
    """the action dimension m (keyword action_dim)"""
    reward_scale: float | None = None
    """the state cost, as a multiple of the identity (keyword Q)"""
    process_noise: float | None = None
    """the diffusion, as a multiple of the identity (keyword Sigma)"""
    exploration_noise: float | None = None
    """the strength of the exploration noise (keyword exp_noise)"""
    u_max: float | None = None
    """the clip on each component of the action; may be inf"""
    dt: float | None = None
    """the time step; for another library's env without one, the time that its step takes"""
    horizon: float | None = None
    """the length of an episode in time (keyword T)"""
    integrator: Integrator | None = field(default=None, kw_only=True)
    """how a step is integrated; the env's default, auto, picks one that is good to about 1%"""
    substeps: int | None = field(default=None, kw_only=True)
    """the integrator's steps for each time step; given alone, they are Euler's"""
    noise_dt: float | None = field(default=None, kw_only=True)
    """draw the env's noise on this finer grid, so that a seed is one Brownian path at every dt"""

    runs_dir: Path = Path("runs")
    """where each seed gets its run folder"""
    resume: Annotated[list[Path] | None, tyro.conf.arg(metavar="FOLDER...")] = None
    """continue these seed folders, with the flags in their config.json"""
    seed_loop: tyro.conf.Suppress[dict[str, Any] | None] = field(default=None, kw_only=True)
    """for seeds that train one after the other: an id that they share, and the last of them"""
    next_seed: tyro.conf.Suppress[int | None] = field(default=None, kw_only=True)
    """with resume: begin this seed, with that folder's flags"""
    checkpoint_seconds: float = 30.0
    """the time between checkpoints"""
    eval_episodes: int = 1000
    """fresh episodes on which the final policy is scored; another library's env gets 100"""
    score_episodes: int | None = field(default=None, kw_only=True)
    """episodes for each score during training, or 0; None means 16, or 4 under a wrapper"""
    yardstick: bool = field(default=True, kw_only=True)
    """compute the best policy, for the score; without it a run reports only returns"""
    cpu_limit: float | None = field(default=None, kw_only=True)
    """end a seed's training early, and score it, once it has taken this many CPU seconds"""
    snapshots: int = field(default=0, kw_only=True)
    """keep the actor at so many moments, evenly spaced from the start to the end of training"""
    keep_best: bool = field(default=False, kw_only=True)
    """hand back the best policy that the run met, by its own episodes, in place of the last"""
    capture_video: bool = False
    """save a video of each seed's policy after 0, 10, 100, ... updates, and at the end"""
    track: bool = False
    """also log each seed to Weights & Biases"""
    wandb_project_name: str = "ticks-to-flows"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team or user"""

    backend: Literal["auto", "fused", "torch"] = "auto"
    """fused: compiled kernels; torch: the agent file's forward; auto: fused if the two agree"""
    cuda: bool = False
    """run the torch backend on a GPU"""
    threads: int | None = None
    """the most threads that torch, the kernels and NumPy use; None means one per core"""

    @property
    def episodes_per_update(self) -> int:
        """An agent that plays several episodes per seed for each update overrides this."""
        return 1

    @property
    def keys_of_env_file(self) -> dict[str, str] | None:
        """`env_keys` as a map from our names to the file's."""
        if self.env_keys is None:
            return None
        pairs = [str(word).partition("=") for word in self.env_keys]
        if not (pairs and all(ours and theirs for ours, _, theirs in pairs)):
            raise ValueError(
                f"--env-keys takes pairs such as B=B2, got {checks.brief(self.env_keys)}"
            )
        if len(keys := {ours: theirs for ours, _, theirs in pairs}) < len(pairs):
            raise ValueError("--env-keys gives one of our names twice")
        return keys

    @property
    def updates(self) -> int:
        assert self.episodes is not None, "with_defaults() sets the episodes"
        return math.ceil(self.episodes / self.episodes_per_update)

    def with_defaults(self, sizes: Sizes) -> Self:
        """These flags, with those filled in whose defaults depend on the env or on other flags."""
        return self

    def filled_in(self, **defaults: Any) -> Self:
        """These flags, with each of `defaults` where that flag is None."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **unset)

    def with_traits(self, traits: Traits) -> Self:
        """A new run's flags, with any facts of the env that its networks are built from."""
        return self

    def for_foreign_env(self, requested: set[str]) -> Self:
        """These flags for another library's env, which is slow. `with_defaults` comes after."""
        return self if "eval_episodes" in requested else replace(self, eval_episodes=100)

    def each_seed(self) -> list[Self]:
        """The flags of each seed, or of each folder to resume, for a loop that takes one seed.

        A resumed loop goes on to the seeds that it had not begun.
        """
        if self.resume:
            singles = [replace(self, resume=[folder], num_seeds=1) for folder in self.resume]
            singles += [
                replace(self, resume=[folder], num_seeds=1, next_seed=seed)
                for folder, seed in _seeds_not_begun(self.resume)
            ]
        else:
            with as_bad_input():
                self.validate()
            seeds = range(self.seed, self.seed + self.num_seeds)
            loop = {"id": uuid.uuid4().hex, "last_seed": seeds[-1]} if len(seeds) > 1 else None
            singles = [replace(self, seed=seed, num_seeds=1, seed_loop=loop) for seed in seeds]
        for single in singles:
            single.given_flags = self.given_flags
        return singles

    def weights_per_seed(self, sizes: Sizes) -> tuple[str, int]:
        """The flag that sets the networks' size, and the numbers that they hold: W, D and C."""
        return f"--width {self.width}", self.width * (4 * sizes.state_dim + sizes.action_dim + 3)

    def requested(self) -> set[str]:
        """The fields that were given, or that differ from their defaults."""
        defaults = type(self)()
        names = (item.name for item in fields(self))
        return {
            name for name in names if getattr(self, name) != getattr(defaults, name)
        } | self.given_flags

    def validate(self) -> None:
        """Raise a ValueError that names the first flag out of its range."""
        self.check_integer("seed", 0, MAX_SEED)
        self.check_integer("num_seeds", 1, min(MAX_SEEDS, MAX_SEED + 1 - self.seed))
        self.check_integer("episodes", 1, MAX_EPISODES)
        self.check_integer("width", 1, MAX_WIDTH)
        self.check_integer("data_dim", 1, checks.MAX_DIMENSION)
        self.check_integer("action_dim", 1, checks.MAX_DIMENSION)
        self.check_integer("eval_episodes", 2, 10**6)
        self.check_integer("score_episodes", 0, 10**4)
        self.check_integer("snapshots", 0, MAX_SNAPSHOTS)
        self.check_number("cpu_limit", positive=True, finite=False)
        self.check_integer("substeps", 1, checks.MAX_SUBSTEPS)
        self.check_integer("threads", 1, 2**16)
        for name in ("learning_rate", "beta", "reward_scale", "process_noise", "exploration_noise"):
            self.check_number(name)
        self.check_number("dt", positive=True)
        self.check_number("noise_dt", positive=True)
        self.check_number("horizon", positive=True)
        self.check_number("u_max", positive=True, finite=False)
        self.check_number("checkpoint_seconds", finite=False)

        hints = _type_hints(type(self))
        for name in (item.name for item in fields(self)):
            value, hint = getattr(self, name), hints[name]
            kind = get_origin(hint) or hint
            if kind is Literal and value not in get_args(hint):
                raise ValueError(f"{flag(name)} must be one of {get_args(hint)}, got {value!r}")
            if kind in (str, bool, dict) and not isinstance(value, kind):
                raise ValueError(f"{flag(name)} must be a {kind.__name__}, got {value!r}")
            if kind in (int, float) and value is None:
                raise ValueError(f"{flag(name)} must be a number, got None")
        self._check_record_of_env()
        check_paths(self)
        if self.keys_of_env_file and not (self.env_file or self.resume):
            raise ValueError("--env-keys names the keys of an --env-file, and there is none")
        if self.cuda and self.backend == "fused":
            raise ValueError("--backend fused runs on the CPU: drop it, or drop --cuda")

    def _check_record_of_env(self) -> None:
        if (step := self.env_step) is not None:
            if not isinstance(step, dict) or "is_automatic" not in step:
                raise ValueError(f"env_step is damaged: {checks.brief(step)}")
            checks.choice("env_step's integrator", step.get("integrator"), get_args(Integrator)[1:])
            checks.integer("env_step's substeps", step.get("substeps"), 1, checks.MAX_SUBSTEPS)
        if self.env_fingerprint is not None:
            checks.vector("env_fingerprint", self.env_fingerprint, np.size(self.env_fingerprint))

    def check_integer(self, name: str, low: int, high: int) -> None:
        """The flag must be None or an integer in [low, high]."""
        if (value := getattr(self, name)) is not None:
            checks.integer(flag(name), value, low, high)

    def check_number(
        self, name: str, *, positive: bool = False, finite: bool = True, at_most: float = math.inf
    ) -> None:
        """The flag must be None or a number >= 0 (> 0 if `positive`), and not NaN."""
        if (value := getattr(self, name)) is not None:
            checks.number(flag(name), value, positive=positive, finite=finite)
            if value > at_most:
                raise ValueError(f"{flag(name)} must be at most {at_most:g}, got {value}")


ArgsT = TypeVar("ArgsT", bound=CommonArgs)


def _seeds_not_begun(folders: list[Path]) -> list[tuple[Path, int]]:
    """The seeds that the loops of `folders` had still to train, each with a folder of its loop."""

    def loop_of(folder: Path) -> tuple[str, int, int] | None:
        # Opening the run reports a config.json that cannot be read.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            config = json.loads((folder / "config.json").read_bytes())
            loop = config["seed_loop"]
            return str(loop["id"]), int(config["seed"]), int(loop["last_seed"])
        return None

    given = [Path(folder).resolve() for folder in folders]
    loops = {loop[0]: (folder, loop[2]) for folder in given if (loop := loop_of(folder))}
    missing = []
    for name, (folder, last) in loops.items():
        others = map(loop_of, {*given, *folder.parent.iterdir()})
        reached = max(loop[1] for loop in others if loop and loop[0] == name)
        missing += [(folder, seed) for seed in range(reached + 1, last + 1)[:MAX_SEEDS]]
    return missing


def check_weight_count(args: CommonArgs, cause: str, per_seed: int) -> None:
    if (weights := args.num_seeds * per_seed) > MAX_WEIGHTS:
        raise ValueError(
            f"{cause} with --num-seeds {args.num_seeds} needs {weights:.2g} weights in this env, "
            f"above the limit of {MAX_WEIGHTS:.2g}"
        )
