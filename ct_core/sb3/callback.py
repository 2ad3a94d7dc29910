"""A callback that gives a Stable-Baselines3 run a run folder."""

import contextlib
import math
import sys
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

from ct_core.flags import CommonArgs, JsonObject
from ct_core.record import Recorder
from ct_core.result import Result
from ct_core.sb3 import model as models
from ct_core.support import BadInputError
from custom_envs import Policy


@dataclass
class _Args(CommonArgs):
    model_settings: JsonObject = field(default_factory=dict)


class RecordRun(BaseCallback):
    """Records one call of `learn` as a run folder, and scores its policy as we score our agents'.

        with RecordRun(runs_dir="runs/both") as record:
            PPO("MlpPolicy", env, seed=1).learn(100_000, callback=record)
        record.result.summary["score"]

    The `with` releases the folder and the signal handlers if `learn` fails, and may be left out.

    Args:
        name: The agent's name in figures. By default it is the model's class, as in "PPO".
        policy: The model as policy(s, t). It is needed only under a wrapper that we do not know.
        recorder: An open `Recorder` to log to, in place of a new one. You finish it yourself.
        flags: Any of an agent's common flags, such as `runs_dir`, `beta`, `episodes` or `track`.
            The env and the seed are the model's own unless these name them.

    Attributes:
        result: The run, once `learn` has returned.
    """

    result: Result

    def __init__(
        self,
        name: str | None = None,
        policy: Policy | None = None,
        recorder: Recorder[Any] | None = None,
        **flags: Any,
    ) -> None:
        super().__init__()
        CommonArgs(**flags)  # an unknown flag fails here, and not inside `learn`
        if "resume" in flags:
            raise BadInputError("RecordRun begins a new run: resume with the model's own load()")
        self._name, self._policy, self._given, self._flags = name, policy, recorder, flags
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._cleanup.__exit__(*failure)

    def _on_training_start(self) -> None:
        self._rewards: list[list[float]] = [[] for _ in range(self.training_env.num_envs)]
        try:
            self._recorder = recorder = self._given or self._new_recorder()
            with recorder.make_env() as env:
                recorder.follow(self._policy or models.as_policy(self.model, env))
        except BaseException:
            self._cleanup.__exit__(*sys.exc_info())
            raise

    def _new_recorder(self) -> Recorder[Any]:
        flags = (
            self._flags if "env_id" in self._flags else models.env_flags(self.model) | self._flags
        )
        # A model without a seed is a run of its own, which a figure must not take for a repeat.
        seed = (
            int(np.random.default_rng().integers(2**32))
            if self.model.seed is None
            else self.model.seed
        )
        own: dict[str, Any] = {"seed": seed, "threads": torch.get_num_threads()}
        args = _Args(**own | flags, model_settings=models.settings(self.model))
        recorder = self._cleanup.enter_context(
            Recorder(args, self._name or type(self.model).__name__)
        )
        recorder.keep("policy", self.model.policy)
        return recorder

    def _on_step(self) -> bool:
        normaliser = self.model.get_vec_normalize_env()
        rewards = self.locals["rewards"] if normaliser is None else normaliser.get_original_reward()
        for episode, reward in zip(self._rewards, rewards.tolist(), strict=True):
            episode.append(reward)
        if len(ended := np.flatnonzero(self.locals["dones"])):
            self._recorder.log([np.array(self._rewards[row]) for row in ended])
            for row in ended:
                self._rewards[row] = []
        elif self._recorder.cpu_seconds >= (self._recorder.args.cpu_limit or math.inf):
            self._recorder.log()  # a slow model may need minutes to end its episode
        else:
            return True
        return self._recorder.training

    def _on_training_end(self) -> None:
        if self._given is None:
            with self._cleanup:
                self.result = self._recorder.finish()
