"""Monte Carlo estimates of a policy's discounted return."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces.continuous_time import adapter_in
from custom_envs.interfaces.single_env import ControlAffineEnv
from custom_envs.interfaces.unwrapping import AnyEnv, is_plain, plain_system
from custom_envs.interfaces.vector_env import ControlAffineVectorEnv
from custom_envs.oracles.oracle import Oracle
from custom_envs.sde import (
    DivergenceError,
    Lockstep,
    as_action,
    default_discount_rate,
    time_constant,
)

Policy = Callable[[Array, float], ArrayLike]
"""policy(s, t): states (N, d) at time t -> actions (N, m)."""

Copies = list[gym.Env[Any, Any]]

MAX_EPISODES = 10_000_000
# A continuing env is played in windows of 1 / beta, until one has a negligible share of the return.
FEWEST_WINDOWS, MOST_WINDOWS, NEGLIGIBLE_WINDOW = 7, 40, 5e-5
_BATCH, _BATCH_NORMALS = 1000, 2**25
_KEPT_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The discounted `returns` of independent episodes, and the plain `sums` of their rewards."""

    returns: Array
    sums: Array | None = None

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def standard_error(self) -> float:
        """The standard error of `mean`; NaN for a single episode."""
        count = len(self.returns)
        return float(self.returns.std(ddof=1)) / math.sqrt(count) if count > 1 else math.nan

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.6g}, standard_error={self.standard_error:.2g})"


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

    def act(observation: NDArray[Any], time: float, has_time: bool) -> ArrayLike:
        return policy((observation[:, :-1] if has_time else observation).astype(np.float64), time)

    return _evaluate(env, act, beta, episodes, seed)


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
    return _evaluate(env, lambda observation, *_: policy(observation), beta, episodes, seed)


def discount_rate_of(given: AnyEnv | Copies) -> float:
    """The env's beta. One from another library, which has none, gets the default for its length."""
    env = given[0] if isinstance(given, list) else given
    if isinstance(env, gym.vector.VectorEnv):
        return plain_system(env).problem_beta
    if isinstance(env.unwrapped, ControlAffineEnv):
        return env.unwrapped.problem_beta
    if (adapter := adapter_in(env)) is not None:
        return adapter.beta
    if env.spec and env.spec.max_episode_steps:
        return default_discount_rate(env.spec.max_episode_steps * env.get_wrapper_attr("dt"))
    return default_discount_rate(getattr(env.unwrapped, "T", None) or 1.0)


class SameEpisodes:
    """`evaluate_policy` for several policies. If the noise is small enough, it is drawn once."""

    def __init__(self, env: AnyEnv | Copies, beta: float, episodes: int, seed: int) -> None:
        self._env, self._arguments = env, (beta, episodes, seed)
        self._kept: tuple[ControlAffineEnv, Lockstep] | None = None
        if not isinstance(env, list) and is_plain(env):
            system = plain_system(env)
            values = episodes * system.steps * (system.normals_per_step + system.state_dim)
            if values <= _KEPT_VALUES and not system.continuing:
                self._kept = system, Lockstep(system, episodes)
                self._kept[1].reset(range(seed, seed + episodes))

    def evaluate(self, policy: Policy) -> Evaluation:
        if self._kept is None:
            return evaluate_policy(self._env, policy, *self._arguments)
        (system, envs), beta = self._kept, self._arguments[0]
        state = envs.rewind()
        for step in range(system.steps):
            action = policy(state.astype(np.float32).astype(np.float64), step * system.dt)
            state = envs.advance(as_action(action, (len(state), system.action_dim)))
            if envs.may_end_early and envs.terminated.all():
                break
        rewards = envs.outcomes(0)[0]
        discounts = [[math.exp(-beta * step * system.dt)] for step in range(len(rewards))]
        return Evaluation((discounts * rewards).sum(axis=0), rewards.sum(axis=0))


def _evaluate(
    given: AnyEnv | Copies,
    act: Callable[[Any, float, bool], ArrayLike],
    beta: float,
    episodes: int,
    seed: int,
) -> Evaluation:
    beta, seed = checks.number("beta", beta), checks.integer("seed", seed, 0)
    episodes = checks.integer("episodes", episodes, 1, MAX_EPISODES)
    with _batch_of(given, beta, episodes) as batch:
        return _play(batch, act, beta, episodes, seed)


class _Batch(NamedTuple):
    envs: gym.vector.VectorEnv[Any, Any, Any]
    dt: float
    has_time: bool  # as the last entry of an observation
    window: int | None  # the steps in 1 / beta, if the env is continuing


@contextlib.contextmanager
def _batch_of(given: AnyEnv | Copies, beta: float, episodes: int) -> Iterator[_Batch]:
    """Copies of the env that step together. If it is continuing, they are not cut off at T."""
    env = given[0] if isinstance(given, list) else given
    if isinstance(env, gym.vector.VectorEnv) or is_plain(env):
        system = plain_system(env)
        window = time_constant(system, beta) if system.continuing else None
        system = system.lengthened(MOST_WINDOWS * window) if window else system
        batches = math.ceil(episodes / min(_BATCH, _BATCH_NORMALS // system.normals_per_step))
        native = ControlAffineVectorEnv(system, math.ceil(episodes / batches))
        yield _Batch(native, system.dt, system.observe_time, window)
        return

    copies = given[:episodes] if isinstance(given, list) else [env]
    with contextlib.ExitStack() as stack:
        window = None
        for inner in (copy.unwrapped for copy in copies):
            if isinstance(inner, ControlAffineEnv) and inner.continuing:
                window = time_constant(inner, beta)
                stack.callback(vars(inner).update, steps=inner.steps)
                vars(inner).update(steps=MOST_WINDOWS * window)
        envs = gym.vector.SyncVectorEnv([lambda copy=copy: copy for copy in copies])
        has_time = getattr(env.unwrapped, "observe_time", False)
        yield _Batch(envs, env.get_wrapper_attr("dt"), has_time, window)


def _play(
    batch: _Batch,
    act: Callable[[Any, float, bool], ArrayLike],
    beta: float,
    episodes: int,
    seed: int,
) -> Evaluation:
    envs, dt, has_time, window = batch
    returns, sums = [], []
    for first_seed in range(seed, seed + episodes, envs.num_envs):
        observation, _ = envs.reset(seed=first_seed)
        total, running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
        sums.append(np.zeros(envs.num_envs))
        sizes = [0.0]  # of each window's discounted rewards
        for step in itertools.count():
            action = np.asarray(act(observation, step * dt, has_time))
            if action.shape != envs.action_space.shape:
                raise ValueError(
                    f"policy must return shape {envs.action_space.shape}, got {action.shape}"
                )
            observation, reward, terminated, truncated, _ = envs.step(action)
            total += (earned := math.exp(-beta * step * dt) * reward * running)
            sums[-1] += reward * running
            if window and (running & truncated).any() and step + 1 < MOST_WINDOWS * window:
                raise ValueError(
                    f"a wrapper cuts this continuing env off after {step + 1} steps, and its "
                    "return goes on for ever: leave out max_episode_steps and any TimeLimit"
                )
            running &= ~(terminated | truncated)  # a vector env starts such a copy again
            if window:
                sizes[-1] += np.abs(earned).sum()
                if (step + 1) % window == 0:
                    running &= not _has_converged(sizes)
                    sizes.append(0.0)
            if not running.any():
                break
        returns.append(total)
    return Evaluation(np.concat(returns)[:episodes], np.concat(sums)[:episodes])


def _has_converged(sizes: list[float]) -> bool:
    """Whether the windows to come are negligible. Raises `DivergenceError` if they never are."""
    if len(sizes) >= FEWEST_WINDOWS and sizes[-1] <= NEGLIGIBLE_WINDOW * sum(sizes):
        return True
    if len(sizes) == MOST_WINDOWS or (
        len(sizes) > FEWEST_WINDOWS and sizes[-1] > 2 * max(sizes[:3])
    ):
        raise DivergenceError("the rewards grow about as fast as the discount falls, or faster")
    return False
