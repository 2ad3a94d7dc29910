"""What an agent needs of an env if it reads its gradient off the exploration noise."""

from typing import Any

import gymnasium as gym
import numpy as np

from custom_envs import Traits


def check_white_noise(env: gym.Env[Any, Any], may_be_silent: bool = False) -> None:
    """Raise a ValueError unless the env adds white noise to the action, and reports it.

    That noise `may_be_silent` for an agent that adds its own.
    """
    traits = Traits.of(env)
    if traits.exploration is None:
        raise ValueError(
            "an env with an exp_noise must name its scheme in an attribute exploration"
        )
    reason = "the gradient comes from the white noise that the env adds to the action, so"
    if traits.exploration != "white":
        raise ValueError(f"{reason} exploration must be 'white', not {traits.exploration!r}")
    if traits.exp_noise is None or not (may_be_silent or np.all(traits.exp_noise > 0)):
        raise ValueError(f"{reason} exp_noise (--exploration-noise) must be above 0")
    needed = ["exploration_noise"]
    if not traits.noise_precedes_clip:  # else the reward includes the cost of b
        needed.append("reward_action_gradient")
    env.reset(seed=0)
    *_, info = env.step(np.zeros_like(env.action_space.sample()))
    for key in needed:
        if key not in info or np.shape(info[key]) != env.action_space.shape:
            raise ValueError(f"each step's info must hold {key!r}, in the shape of the action")
