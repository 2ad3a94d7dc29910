"""Our native vector env behind Stable-Baselines3's own interface."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from custom_envs import ControlAffineVectorEnv


class NativeVecEnv(VecEnv):
    """`NativeVecEnv(gym.make_vec("LQRd-v1", 8, observe_time=True))` steps its copies as one array.

    It gives the same numbers as a `DummyVecEnv` of single envs. Stable-Baselines3 expects a copy
    to restart in the step that ends its episode, where Gymnasium takes a step more. The copies
    share one system, so an attribute is set, or a method called, for all of them at once.
    """

    def __init__(self, envs: gym.vector.VectorEnv[Any, Any, Any]) -> None:
        if not isinstance(envs, ControlAffineVectorEnv):
            raise TypeError(
                f"expected what gym.make_vec makes of one of our envs, got {type(envs).__name__}: "
                "for any other, use Stable-Baselines3's make_vec_env"
            )
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> NDArray[Any]:
        if any(options != self._options[0] for options in self._options):
            raise ValueError("the copies share their reset options: give set_options one dict")
        observations, _ = self.envs.reset(seed=self._seeds, options=self._options[0])
        self.reset_infos = [{"time": 0.0} for _ in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: NDArray[Any]) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions)
        columns = {key: values for key, values in info.items() if not key.startswith("_")}
        columns["TimeLimit.truncated"] = (truncated & ~terminated).tolist()
        infos = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        if (ended := terminated | truncated).any():
            for row in np.flatnonzero(ended):
                infos[row]["terminal_observation"] = observations[row]
            observations, _ = self.envs.reset(options={"reset_mask": ended})
        return observations, rewards.astype(np.float32), ended, infos

    def close(self) -> None:
        self.envs.close()

    def get_images(self) -> Sequence[NDArray[Any] | None]:
        return list(self.envs.render() or [None] * self.num_envs)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self.envs, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise ValueError(f"the copies share one system, so {attr_name} is set for all of them")
        setattr(self.envs, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **keywords: Any
    ) -> list[Any]:
        result = getattr(self.envs, method_name)(*method_args, **keywords)
        return [result for _ in self._get_indices(indices)]

    def env_is_wrapped(
        self, wrapper_class: type[gym.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
