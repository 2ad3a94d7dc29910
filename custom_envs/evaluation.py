"""Monte Carlo estimates of a policy's discounted return."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.unwrapping import AnyEnv, NotPlainError, plain_system
from custom_envs.vector_env import ControlAffineVectorEnv

Policy = Callable[[Array, float], ArrayLike]
"""policy(s, t): states (N, d) at time t -> actions (N, m)."""

MAX_EPISODES = 10_000_000
_BATCH = 1000


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The discounted `returns` of independent episodes."""

    returns: Array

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
    env: AnyEnv, policy: Policy, beta: float = 0.1, episodes: int = 1000, seed: int = 0
) -> Evaluation:
    """Estimate J = E sum_k exp(-beta t_k) reward_k, with the env's exploration noise on.

    Episode i is the one after `env.reset(seed=seed + i)`, so policies evaluated with one seed meet
    the same noise. The policy gets the observation without the appended time.

    A plain env of this package is simulated in batches and left untouched. Any other single env
    with a `dt`, or one under a wrapper that may alter it, is itself stepped, episode by episode.
    """
    beta, seed = checks.number("beta", beta), checks.integer("seed", seed, 0)
    episodes = checks.integer("episodes", episodes, 1, MAX_EPISODES)
    envs: gym.vector.VectorEnv[Any, Any, Any]
    try:
        system = plain_system(env)
    except NotPlainError:
        if isinstance(env, gym.vector.VectorEnv):
            raise
        single = env
        envs, dt = gym.vector.SyncVectorEnv([lambda: single]), env.get_wrapper_attr("dt")
        observe_time = getattr(env.unwrapped, "observe_time", False)
    else:
        batches = math.ceil(episodes / _BATCH)
        envs = ControlAffineVectorEnv(system, math.ceil(episodes / batches))
        dt, observe_time = system.dt, system.observe_time

    returns = []
    for first_seed in range(seed, seed + episodes, envs.num_envs):
        observation, _ = envs.reset(seed=first_seed)
        total, step, ended = np.zeros(envs.num_envs), 0, False
        while not ended:
            state = observation[:, :-1] if observe_time else observation
            action = np.asarray(policy(state.astype(np.float64), step * dt))
            if action.shape != envs.action_space.shape:
                raise ValueError(
                    f"policy must return shape {envs.action_space.shape}, got {action.shape}"
                )
            observation, reward, terminated, truncated, _ = envs.step(action)
            total += math.exp(-beta * step * dt) * reward
            step, ended = step + 1, terminated[0] or truncated[0]  # the copies end together
        returns.append(total)
    return Evaluation(np.concat(returns)[:episodes])
