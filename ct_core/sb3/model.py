"""What a Stable-Baselines3 model says of itself: its env, settings and policy."""

import inspect
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
    VecVideoRecorder,
)

from ct_core.support import BadInputError
from custom_envs import Policy, Traits
from custom_envs.checks import Array

# Through these, the model's actions for a state can be worked out.
_KNOWN_VEC_WRAPPERS = VecCheckNan, VecMonitor, VecNormalize, VecVideoRecorder
_KNOWN_WRAPPERS = {"ClipAction", "ContinuousTime", "Monitor", "RescaleAction", "TimeLimit"}
_KNOWN_WRAPPERS |= {"Contained", "RecordEpisodeStatistics", "RecordVideo"}
# Keywords of a model that do not change what it learns, or that a run stores elsewhere.
_INCIDENTAL = {"self", "policy", "env", "seed", "verbose", "device", "tensorboard_log"}
_SCHEDULES = {"learning_rate", "clip_range", "clip_range_vf"}
_OF_VEC_NORMALIZE = "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma"
DEEPEST = 4  # objects within objects that are described
_VECTOR_KEYWORDS = "num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "render_mode"


def env_flags(model: BaseAlgorithm) -> dict[str, Any]:
    """`env_id` and `env_kwargs`, if the model's env came from `gym.make` or `gym.make_vec`."""
    if (spec := _spec(model)) is None:
        raise BadInputError("the model's env has no spec: give RecordRun its env_id and env_kwargs")
    keywords, registered = dict(spec.kwargs), gym.spec(spec.id)
    keywords = {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in keywords.items()
        if name not in (*_VECTOR_KEYWORDS, "seed", "observe_time")
        and (name not in registered.kwargs or value is not registered.kwargs[name])
    }
    if spec.max_episode_steps != registered.max_episode_steps:
        keywords["max_episode_steps"] = spec.max_episode_steps or -1
    flags: dict[str, Any] = {"env_id": spec.id, "env_kwargs": keywords}
    for wrapper in spec.additional_wrappers:
        if wrapper.name == "ContinuousTime":
            given = {key: x for key, x in (wrapper.kwargs or {}).items() if x is not None}
            flags["beta"] = given.pop("beta", None)
            keywords |= given
    return flags


def settings(model: BaseAlgorithm) -> dict[str, Any]:
    """Each keyword of the model's constructor, so that a figure never pools unlike runs."""
    constructors = [vars(cls)["__init__"] for cls in type(model).mro() if "__init__" in vars(cls)]
    keywords = {name for made in constructors for name in inspect.signature(made).parameters}
    found = {}
    for name in sorted((keywords | {"n_envs"}) & vars(model).keys() - _INCIDENTAL):
        value = getattr(model, name)
        is_schedule = name in _SCHEDULES and callable(value)
        found[name] = [value(left) for left in (1.0, 0.5, 0.0)] if is_schedule else value
    normaliser = model.get_vec_normalize_env()
    found["VecNormalize"] = normaliser and {key: vars(normaliser)[key] for key in _OF_VEC_NORMALIZE}
    found |= {"policy": model.policy_class, "wrappers": _wrapper_names(model)}
    return {name: _described(value, DEEPEST) for name, value in found.items()}


def _described(value: Any, depth: int) -> Any:
    """`value` for JSON, and the same in every process: no address of an object shows."""
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, type | Enum) or inspect.isroutine(value):
        return getattr(value, "__qualname__", str(value))
    if depth and isinstance(value, Mapping):
        return {str(key): _described(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_described(item, depth - 1) for item in value]
    if depth and isinstance(value, partial):
        return _described([value.func, value.args, value.keywords], depth)
    attributes = getattr(value, "__dict__", {}) if depth else {}
    return {"type": type(value).__qualname__} | _described(attributes, max(depth, 1))


def as_policy(model: BaseAlgorithm, env: gym.Env[Any, Any]) -> Policy:
    """The model's present deterministic policy, as a function of `env`'s states and the time."""
    if (wrapper := next(_unknown_wrappers(model), None)) is not None:
        raise BadInputError(
            f"the wrapper {wrapper} may change what the model sees or does: give RecordRun a "
            "policy(s, t) that allows for it"
        )
    traits = Traits.of(env)
    d = traits.state_dim
    m = traits.action_dim
    ours = env.action_space
    theirs = model.action_space
    shape = model.observation_space.shape or ()
    assert isinstance(ours, gym.spaces.Box)
    if (
        not isinstance(theirs, gym.spaces.Box)
        or theirs.low.size != m
        or np.prod(shape) - d not in (0, 1)
    ):
        raise BadInputError(f"the model's spaces do not fit an env of {d} states and {m} actions")
    scale, shift = np.ones(m), np.zeros(m)
    if "RescaleAction" in _wrapper_names(model):
        scale = (ours.high - ours.low) / (theirs.high - theirs.low).ravel()
        shift = ours.low - scale * theirs.low.ravel()

    def policy(states: Array, time: float) -> Array:
        if np.prod(shape) > d:
            states = np.column_stack([states, np.broadcast_to(time, len(states))])
        seen: Any = states.astype(np.float32).reshape(-1, *shape)
        if (normaliser := model.get_vec_normalize_env()) is not None:
            seen = normaliser.normalize_obs(seen)
        was_training = model.policy.training
        actions, _ = model.predict(seen, deterministic=True)
        model.policy.set_training_mode(was_training)
        return np.asarray(shift + scale * actions.reshape(-1, m))

    return policy


def _spec(model: BaseAlgorithm) -> EnvSpec | None:
    assert model.env is not None
    spec: EnvSpec | None = model.env.get_attr("spec", 0)[0]
    return spec


def _wrapper_names(model: BaseAlgorithm) -> list[str]:
    spec = _spec(model)
    return [wrapper.name for wrapper in spec.additional_wrappers] if spec else []


def _unknown_wrappers(model: BaseAlgorithm) -> Iterator[str]:
    yield from (name for name in _wrapper_names(model) if name not in _KNOWN_WRAPPERS)
    envs = model.env
    assert envs is not None
    if _spec(model) is None:  # such an env does not list its wrappers
        kinds = gym.ObservationWrapper, gym.ActionWrapper
        yield from (kind.__name__ for kind in kinds if envs.env_is_wrapped(kind, 0)[0])
    while isinstance(envs, VecEnvWrapper):
        if not isinstance(envs, _KNOWN_VEC_WRAPPERS):
            yield type(envs).__name__
        envs = envs.venv
