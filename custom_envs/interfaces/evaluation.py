"""Monte Carlo estimates of a policy's discounted return."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces.continuous_time import adapter_in
from custom_envs.interfaces.replay import (
    Copies,
    LockstepReplay,
    Policy,
    VectorReplay,
    replay_of,
    vector_replay_of,
)
from custom_envs.interfaces.single_env import ControlAffineEnv
from custom_envs.interfaces.traits import Traits
from custom_envs.interfaces.unwrapping import AnyEnv, is_plain, plain_env
from custom_envs.oracles.oracle import Oracle
from custom_envs.sde import DivergenceError, default_discount_rate, features, time_constant

MAX_EPISODES = 10_000_000
# A continuing env is played in windows of 1 / beta, until one has a negligible share of the return.
FEWEST_WINDOWS = 7
MOST_WINDOWS = 40
NEGLIGIBLE_WINDOW = 5e-5
# The most episodes of a batch, and the most normal draws of one of its steps.
_BATCH = 1000
_BATCH_NORMALS = 2**25


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What a policy has earned in independent episodes.

    Attributes:
        returns: Each episode's discounted return.
        sums: The plain sum of each one's rewards.
        luck: What its noise is known to have added to each return. `mean` leaves it out.
        luck_error: How far the expectation of `luck` may be from 0.
        is_counted: Which episodes `mean` counts, if it leaves out rare runaways.
        has_broken: Which episodes have broken a limit up to T, if the env has limits.
    """

    returns: Array
    sums: Array | None = None
    luck: Array | float = 0.0
    luck_error: float = 0.0
    is_counted: NDArray[np.bool_] | None = None
    has_broken: NDArray[np.bool_] | None = None

    @property
    def mean(self) -> float:
        """The estimate of J."""
        return float(self._counted.mean())

    @property
    def standard_error(self) -> float:
        """The standard error of `mean`; NaN for a single episode."""
        if (count := len(self._counted)) == 1:
            return math.nan
        spread = float(self._counted.std(ddof=1))
        return math.hypot(spread / math.sqrt(count), self.luck_error)

    def __repr__(self) -> str:
        text = f"mean={self.mean:.6g}, standard_error={self.standard_error:.2g}"
        if left_out := len(self.returns) - len(self._counted):
            text += f", without {left_out} runaways in {len(self.returns):,} episodes"
        if self.has_broken is not None:
            text += f", {self.has_broken.mean():.1%} break a limit"
        return f"Evaluation({text})"

    @property
    def _counted(self) -> Array:
        fair = self.returns - self.luck
        return fair if self.is_counted is None else fair[self.is_counted]


def evaluate_policy(
    env: AnyEnv | Copies,
    policy: Policy,
    beta: float | None = None,
    episodes: int = 1000,
    seed: int = 0,
) -> Evaluation:
    """Estimate J = E sum_k exp(-beta t_k) reward_k, with the env's exploration noise on.

    Episode i is the one after `env.reset(seed=seed + i)`, so policies evaluated with one seed meet
    the same noise. The policy gets the observation without the appended time; for a function of
    the whole observation, see `evaluate_on_observations`. If `beta` is left out it is the env's,
    with a warning if the policy was trained or solved for another one.

    A continuing env is played beyond T, until further rewards no longer count. If that never
    happens, the return is not finite, and this raises `DivergenceError`.

    A plain env of this package is simulated in batches and left untouched. Any other single env
    with a `dt`, or one under a wrapper that may alter it, is itself stepped, episode by episode.
    A list of copies of such an env is quicker, as each call of the policy then serves them all.
    """
    if beta is None:
        beta = discount_rate_of(env)
        owner = getattr(policy, "__self__", None)
        own = owner.beta if isinstance(owner, Oracle) else getattr(policy, "beta", beta)
        if own != beta:
            warnings.warn(
                f"this policy was made for beta={own}, and is evaluated with the env's "
                f"beta={beta}: pass the beta that you mean",
                stacklevel=2,
            )
    return SameEpisodes(env, beta, episodes, seed).evaluate(policy)


def evaluate_on_observations(
    env: AnyEnv | Copies,
    policy: Callable[[NDArray[Any]], ArrayLike],
    beta: float | None = None,
    episodes: int = 1000,
    seed: int = 0,
) -> Evaluation:
    """`evaluate_policy` for a policy from another library: N observations -> actions (N, m).

    It gets the observations as `env` gives them, with the time if `observe_time` is set.
    """
    beta = discount_rate_of(env) if beta is None else beta
    return SameEpisodes(env, beta, episodes, seed).evaluate_on_observations(policy)


def discount_rate_of(given: AnyEnv | Copies) -> float:
    """The env's beta. One from another library, which has none, gets the default for its length."""
    env = given[0] if isinstance(given, list) else given
    if isinstance(env, gym.vector.VectorEnv):
        return plain_env(env).problem_beta
    if isinstance(env.unwrapped, ControlAffineEnv):
        return env.unwrapped.problem_beta
    if (adapter := adapter_in(env)) is not None:
        return adapter.beta
    traits = Traits.of(env)
    length = traits.time_limit * traits.dt if traits.time_limit else traits.T
    return default_discount_rate(length or 1.0)


class SameEpisodes:
    """`evaluate_policy` for several policies. If one batch holds the episodes, it is made once."""

    def __init__(self, env: AnyEnv | Copies, beta: float, episodes: int, seed: int) -> None:
        self._beta = checks.number("beta", beta)
        seed = checks.integer("seed", seed, 0)
        episodes = checks.integer("episodes", episodes, 1, MAX_EPISODES)
        first = env[0] if isinstance(env, list) else env
        self._env: ControlAffineEnv | Copies
        inner: object
        if isinstance(first, gym.vector.VectorEnv) or is_plain(first):
            self._env = inner = plain_env(first)
            self._batch_size = min(_BATCH, _BATCH_NORMALS // self._env.simulator.normals_per_step)
        else:
            self._env = env if isinstance(env, list) else [first]
            self._batch_size = len(self._env)
            inner = first.unwrapped
        self._window = None  # the steps in 1 / beta, if the env is continuing
        self._limited_steps = 0  # in which a broken limit counts
        if isinstance(inner, ControlAffineEnv):
            self._window = time_constant(inner.system, self._beta) if inner.continuing else None
            self._limited_steps = inner.steps * (features.LIMITS in inner.simulator.features)
        self._seeds = range(seed, seed + episodes)
        self._replay: LockstepReplay | VectorReplay | None = None

    def evaluate(self, policy: Policy) -> Evaluation:
        parts = []
        with self._not_cut_off() as env:
            for seeds in self._batches():
                if self._replay is None or seeds != self._seeds:
                    self._replay = replay_of(env, seeds)
                parts.append(self._played(self._replay, policy))
        return _joined(parts)

    def evaluate_on_observations(self, policy: Callable[[NDArray[Any]], ArrayLike]) -> Evaluation:
        def evaluate(replay: VectorReplay) -> Evaluation:
            return self._played(replay, lambda *_: policy(replay.observations))

        with self._not_cut_off() as env:
            return _joined([evaluate(vector_replay_of(env, seeds)) for seeds in self._batches()])

    def _played(self, replay: LockstepReplay | VectorReplay, policy: Policy) -> Evaluation:
        return evaluation_of(replay, policy, self._beta, self._window, self._limited_steps)

    def _batches(self) -> Iterator[range]:
        for start in range(0, len(self._seeds), self._batch_size):
            yield self._seeds[start : start + self._batch_size]

    @contextlib.contextmanager
    def _not_cut_off(self) -> Iterator[ControlAffineEnv | Copies]:
        """The env, with episodes that go on beyond T if it is continuing."""
        if self._window is None:
            yield self._env
        elif isinstance(self._env, list):
            with contextlib.ExitStack() as stack:
                for inner in (cast(ControlAffineEnv, own.unwrapped) for own in self._env):
                    stack.callback(inner.play_on, None)
                    inner.play_on(MOST_WINDOWS * self._window)
                yield self._env
        else:
            longer = copy.copy(self._env)  # which a replay may keep
            longer.play_on(MOST_WINDOWS * self._window)
            yield longer


def evaluation_of(
    replay: LockstepReplay | VectorReplay,
    policy: Policy,
    beta: float,
    window: int | None = None,
    limited_steps: int = 0,
) -> Evaluation:
    """Play one batch. With a `window` of steps, it goes on until the rewards no longer count."""
    if isinstance(replay, LockstepReplay):
        discounts = [[math.exp(-beta * move.step * replay.dt)] for move in replay.play(policy)]
        rewards, info = replay.outcomes()
        has_broken = info["cost"].sum(axis=0) > 0 if limited_steps else None
        # In the order of the steps, so that both kinds of replay round alike.
        return Evaluation(
            (discounts * rewards).cumsum(axis=0)[-1],
            rewards.cumsum(axis=0)[-1],
            has_broken=has_broken,
        )

    returns: Any = 0.0
    sums: Any = 0.0
    costs: Any = 0.0
    sizes = [0.0]  # of each window's discounted rewards
    for step, _, _, is_played in replay.play(policy):
        rewards = replay.rewards * is_played
        earned = math.exp(-beta * step * replay.dt) * rewards
        returns = returns + earned
        sums = sums + rewards
        if step < limited_steps:
            costs = costs + replay.info["cost"] * is_played
        if window is None:
            continue
        if (is_played & replay.truncated).any() and step + 1 < MOST_WINDOWS * window:
            raise ValueError(
                f"a wrapper cuts this continuing env off after {step + 1} steps, and its "
                "return goes on for ever: leave out max_episode_steps and any TimeLimit"
            )
        sizes[-1] += np.abs(earned).sum()
        if (step + 1) % window == 0:
            if _has_converged(sizes):
                break
            sizes.append(0.0)
    return Evaluation(returns, sums, has_broken=costs > 0 if limited_steps else None)


def _joined(parts: Sequence[Evaluation]) -> Evaluation:
    def of_all(name: str) -> Any:
        arrays = [getattr(part, name) for part in parts]
        return None if arrays[0] is None else np.concat(arrays)

    return Evaluation(of_all("returns"), of_all("sums"), has_broken=of_all("has_broken"))


def _has_converged(sizes: list[float]) -> bool:
    """Whether the windows to come are negligible. Raises `DivergenceError` if they never are."""
    if len(sizes) >= FEWEST_WINDOWS and sizes[-1] <= NEGLIGIBLE_WINDOW * sum(sizes):
        return True
    if len(sizes) == MOST_WINDOWS or (
        len(sizes) > FEWEST_WINDOWS and sizes[-1] > 2 * max(sizes[:3])
    ):
        raise DivergenceError("the rewards grow about as fast as the discount falls, or faster")
    return False
