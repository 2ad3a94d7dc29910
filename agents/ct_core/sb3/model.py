"""What a Stable-Baselines3 model says of itself: its env, settings, policy and state."""

from collections.abc import Iterator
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

from ct_core.envs import measure
from ct_core.support import BadInputError
from custom_envs import Policy
from custom_envs.checks import Array

# Through these, the model's actions for a state can be worked out.
_KNOWN_VEC_WRAPPERS = VecCheckNan, VecMonitor, VecNormalize, VecVideoRecorder
_KNOWN_WRAPPERS = {"ClipAction", "ContinuousTime", "Monitor", "RescaleAction", "TimeLimit"}
_KNOWN_WRAPPERS |= {"RecordEpisodeStatistics", "RecordVideo"}
_SETTINGS = "learning_rate gamma n_envs n_steps batch_size n_epochs gae_lambda clip_range ent_coef "
_SETTINGS += "vf_coef use_sde sde_sample_freq tau buffer_size learning_starts gradient_steps"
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
    for wrapper in spec.additional_wrappers:
        if wrapper.name == "ContinuousTime":
            keywords |= {key: x for key, x in (wrapper.kwargs or {}).items() if x is not None}
    return {"env_id": spec.id, "env_kwargs": keywords}


def settings(model: BaseAlgorithm) -> dict[str, Any]:
    """Enough to tell apart runs that a figure must not pool. A schedule gives its two ends."""
    values = {name: getattr(model, name) for name in _SETTINGS.split() if hasattr(model, name)}
    found = {name: [x(1.0), x(0.0)] if callable(x) else x for name, x in values.items()}
    is_normalised = model.get_vec_normalize_env() is not None
    return found | {"net_arch": str(model.policy.net_arch), "VecNormalize": is_normalised}


def as_policy(model: BaseAlgorithm, env: gym.Env[Any, Any]) -> Policy:
    """The model's present deterministic policy, as a function of `env`'s states and the time."""
    if (wrapper := next(_unknown_wrappers(model), None)) is not None:
        raise BadInputError(
            f"the wrapper {wrapper} may change what the model sees or does: give RecordRun a "
            "policy(s, t) that allows for it"
        )
    (d, m), ours, theirs = measure(env)[0], env.action_space, model.action_space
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


class ModelState:
    """The weights, optimizers, statistics and replay buffer of a model, for a checkpoint."""

    def __init__(self, model: BaseAlgorithm) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        model = self._model
        state = {"parameters": model.get_parameters(), "steps": model.num_timesteps}
        if (temperature := getattr(model, "log_ent_coef", None)) is not None:
            state["log_ent_coef"] = temperature
        state["statistics"] = [vars(statistics) for statistics in self._statistics()]
        if (buffer := getattr(model, "replay_buffer", None)) is not None:
            arrays = {k: x[: buffer.size()] for k, x in vars(buffer).items() if _is_rows(x, buffer)}
            state["replay_buffer"] = arrays | {"pos": buffer.pos, "full": buffer.full}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model: Any = self._model
        model.set_parameters(state["parameters"])
        model.num_timesteps = state["steps"]
        if "log_ent_coef" in state:
            model.log_ent_coef.data.copy_(state["log_ent_coef"])
        for statistics, stored in zip(self._statistics(), state["statistics"], strict=True):
            vars(statistics).update(stored)
        for name, value in state.get("replay_buffer", {}).items():
            if isinstance(value, np.ndarray):
                getattr(model.replay_buffer, name)[: len(value)] = value
            else:
                setattr(model.replay_buffer, name, value)

    def _statistics(self) -> list[Any]:
        normaliser = self._model.get_vec_normalize_env()
        own = {} if normaliser is None else vars(normaliser)
        return [own[name] for name in ("obs_rms", "ret_rms") if name in own]


def _is_rows(value: object, buffer: Any) -> bool:
    return isinstance(value, np.ndarray) and value.shape[:1] == (buffer.buffer_size,)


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
