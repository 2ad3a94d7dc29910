"""`ControlAffineSDE-v0`: a system given as functions, with no subclass to write."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv
from custom_envs.sde import check_shapes, constant, evaluate

StateFunction = Callable[[Array], ArrayLike]


class ControlAffineSDEEnv(ControlAffineEnv):
    """ds = (drift(s) + control_matrix(s) a) dt + diffusion(s) dw.

    ## Spaces
    The observation is the state, (d,); the action is (m,), clipped to [-u_max, u_max].

    ## Reward
    reward_rate(s, a) dt. The last step adds terminal_reward(s).

    ## Start and end
    s0 ~ N(x0_mean, x0_std^2), coordinate by coordinate. An episode terminates after T / dt steps.

    ## Arguments
    Each function takes a batch of states (N, d), and must treat each row on its own:

        drift(s)            -> (N, d)
        control_matrix(s)   -> (N, d, m)
        diffusion(s)        -> (N, d, d), or (N, d) for a diagonal; it is not a covariance
        reward_rate(s, a)   -> (N,), for actions (N, m)
        terminal_reward(s)  -> (N,); optional

    `control_matrix` and `diffusion` may be constants instead: a matrix, a number for that multiple
    of the identity, or a vector, which is the one column of h or the diagonal of sigma.

    d is `state_dim`, by default the length of `x0_mean`, and m is `action_dim`, by default d.
    `rewards_are_costs=True` says that no reward is positive, so that runs report a cost ratio. The
    others are those of `ControlAffineEnv`, with the class's `defaults`.
    """

    defaults = dict(dt=0.02, T=1.0, x0_mean=1.0, x0_std=0.0, u_max=20.0, exp_noise=0.05)

    def __init__(
        self,
        drift: StateFunction,
        control_matrix: StateFunction | ArrayLike,
        diffusion: StateFunction | ArrayLike,
        reward_rate: Callable[[Array, Array], ArrayLike],
        terminal_reward: StateFunction | None = None,
        *,
        state_dim: int | None = None,
        action_dim: int | None = None,
        rewards_are_costs: bool = False,
        **settings: Any,
    ) -> None:
        self._functions: dict[str, Any] = {
            "drift": drift,
            "control_matrix": control_matrix,
            "diffusion": diffusion,
            "reward_rate": reward_rate,
            "terminal_reward": _no_reward if terminal_reward is None else terminal_reward,
        }
        self._constants = {
            name: checks.real_array(name, self._functions.pop(name))
            for name in ("control_matrix", "diffusion")
            if not (callable(self._functions[name]) or isinstance(self._functions[name], str))
        }
        for name, function in self._functions.items():
            if not callable(function):
                raise ValueError(
                    f"{name} must be a function, got {checks.brief(function)}. A command line, "
                    "a file or a stored run can only name a system that register_system gave an id"
                )
        self.rewards_are_costs = checks.boolean("rewards_are_costs", rewards_are_costs)
        if settings.get("x0_mean") is None:
            settings["x0_mean"] = self.defaults["x0_mean"]
        start = checks.real_array("x0_mean", settings["x0_mean"])
        arrays = {"x0_mean": start} | self._constants
        d = checks.common_size(
            "state_dim", state_dim, {k: len(x) for k, x in arrays.items() if x.ndim}
        )
        columns = {}
        if (gain := arrays.get("control_matrix")) is not None and gain.ndim:
            arrays["control_matrix"] = gain = gain[:, None] if gain.ndim == 1 else gain
            columns["control_matrix"] = gain.shape[1]
        m = checks.common_size("action_dim", action_dim, columns, default=d)
        for name in self._constants:
            matrix = checks.matrix(name, arrays[name], d, d if name == "diffusion" else m)
            is_diagonal = name == "diffusion" and arrays[name].ndim < 2
            self._constants[name] = np.diag(matrix).copy() if is_diagonal else matrix
        super().__init__(state_dim=d, action_dim=m, **settings)
        check_shapes(self)

    def drift(self, state: Array) -> Array:
        return self._call("drift", state)

    def control_matrix(self, state: Array) -> Array:
        return self._call("control_matrix", state)

    def diffusion(self, state: Array) -> Array:
        return self._call("diffusion", state)

    def reward_rate(self, state: Array, action: Array) -> Array:
        return self._call("reward_rate", state, action)

    def terminal_reward(self, state: Array) -> Array:
        return self._call("terminal_reward", state)

    def _call(self, name: str, *arguments: Array) -> Array:
        if name in self._constants:
            return constant(self._constants[name], arguments[0])
        return evaluate(self, name, self._functions[name], *arguments)


def _no_reward(state: Array) -> Array:
    return np.zeros(len(state))


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, ControlAffineSDEEnv)


def register_system(env_id: str, **keywords: Any) -> None:
    """Register `ControlAffineSDE-v0` with these `keywords` as `env_id`, native vector env included.

    An id is what a command line, or a run to be resumed, can name.
    """
    entry_point = f"{__name__}:{ControlAffineSDEEnv.__name__}"
    gym.register(env_id, entry_point, vector_entry_point=make_vector_env, kwargs=keywords)
