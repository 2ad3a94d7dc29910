"""A Stable-Baselines3 model as something that a `Recorder` can keep."""

from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm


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
