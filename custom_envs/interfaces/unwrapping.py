"""Find the system behind an env, and whether that system alone says how the env behaves."""

from collections.abc import Callable, Set
from types import MethodType
from typing import Any

import gymnasium as gym
from gymnasium import wrappers

from custom_envs.interfaces.single_env import ControlAffineEnv
from custom_envs.interfaces.vector_env import ControlAffineVectorEnv
from custom_envs.sde import ControlAffineSystem, refuse_unsupported

AnyEnv = gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any]

_AS_DEFINED: dict[str, Callable[..., Any]] = {
    "step": ControlAffineEnv.step,
    "reset": ControlAffineEnv.reset,
}

# These leave observations, actions, rewards and the end of an episode as they are.
_OBSERVERS = (
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.vector.RecordEpisodeStatistics,
)


class NotPlainError(ValueError):
    """The env is more, or other, than the simulation of a system."""


def plain_env(env: AnyEnv) -> ControlAffineEnv:
    """The env of ours behind `env`. Raises `NotPlainError` if anything alters it."""
    if isinstance(env, ControlAffineEnv):
        for method, function in _AS_DEFINED.items():
            if getattr(env, method) != MethodType(function, env):
                raise NotPlainError(f"{type(env).__name__} has a {method}() of its own")
        return env
    if isinstance(env, _OBSERVERS):
        return plain_env(env.env)
    if isinstance(env, gym.vector.SyncVectorEnv) and env.num_envs == 1:
        return plain_env(env.envs[0])
    if isinstance(env, wrappers.TimeLimit):
        # Without a spec, as around an env that was made by hand, the limit has no public name.
        return _untruncated(plain_env(env.env), env._max_episode_steps)
    if isinstance(env, ControlAffineVectorEnv):
        return _untruncated(env.single_env, env.max_episode_steps)
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        raise NotPlainError(
            f"the wrapper {type(env).__name__} may change the problem (env.unwrapped is without it)"
        )
    if isinstance(env, gym.vector.VectorEnv):
        raise NotPlainError(f"the copies in a {type(env).__name__} may differ: pass one of them")
    raise NotPlainError(f"{type(env).__name__} is not a ControlAffineEnv")


def supported_system(env: AnyEnv, method: str, supported: Set[str]) -> ControlAffineSystem:
    """The system of a plain env, for a `method` that uses its equations. Or a ValueError."""
    simulator = plain_env(env).simulator
    refuse_unsupported(simulator.features, supported, method)
    return simulator.system


def _untruncated(env: ControlAffineEnv, max_episode_steps: int | None) -> ControlAffineEnv:
    if max_episode_steps is not None and max_episode_steps < env.steps:
        raise NotPlainError(
            f"max_episode_steps={max_episode_steps} cuts its {env.steps}-step episodes short"
        )
    return env


def is_plain(env: AnyEnv) -> bool:
    try:
        plain_env(env)
    except NotPlainError:
        return False
    return True
