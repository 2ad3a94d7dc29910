"""What a plant is: ds = (g(s) + h(s) a) dt + sigma(s) dw, and the actions that it takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from custom_envs.checks import Array
from custom_envs.sde.exact_step import LinearDynamics
from custom_envs.sde.rows import constant, matvec

Function = Callable[..., Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class Plant:
    """`SystemDefinition` explains the functions, and `ControlAffineEnv` the settings."""

    state_dim: int
    action_dim: int
    noise_dim: int  # the number k of Brownian motions
    drift: Function
    control_matrix: Function
    diffusion: Any  # one of this and the next is a function, and the other None
    controlled_diffusion: Any
    has_constant_diffusion: bool  # as far as it is known
    is_linear: bool  # ds = (A s + B a) dt + Sigma dw, with matrices that may depend on the time
    linear_dynamics: LinearDynamics | None  # those matrices, if they do not

    periods: Array
    wrap: Callable[[Array], Array]
    wraps: bool  # whether `wrap` may change a state

    u_min: Any  # this and the next are a float, or an array with one for each action
    u_max: Any
    u_nominal: Array
    nominal_is_guessed: bool  # it was not given, and 0 does not lie strictly within the bounds

    state_names: Sequence[str] | None
    action_names: Sequence[str] | None
    picture: str | None

    @property
    def has_controlled_diffusion(self) -> bool:
        return self.controlled_diffusion is not None

    def clipped(self, action: Array) -> Array:
        result: Array = np.minimum(np.maximum(action, self.u_min), self.u_max)  # np.clip is slower
        return result

    def velocity(self, state: Array, control: Array) -> Array:
        """g(s) + h(s) u."""
        return self.drift(state) + matvec(self.control_matrix(state), control)

    def sigma(self, state: Array, action: Array | None = None) -> Array:
        """As it is defined: (N, d, k), or (N, d) for a diagonal. Only a controlled one needs a."""
        if self.controlled_diffusion is None:
            diffusion: Array = self.diffusion(state)
            return diffusion
        return np.asarray(self.controlled_diffusion(state, action))

    def diffusion_matrix(self, state: Array, action: Array | None = None) -> Array:
        """`sigma` as (N, d, k), for what needs a whole matrix. A constant one is a view."""
        diffusion = self.sigma(state, action)
        if diffusion.ndim == 3:
            return diffusion
        if diffusion.strides[0] == 0:
            return constant(np.diag(diffusion[0]), state)
        return diffusion[..., None] * np.eye(self.state_dim)


@np.errstate(invalid="ignore")
def default_nominal_action(low: Array, high: Array) -> Array:
    """0 if it lies strictly within an action's bounds, and else their middle or the finite one."""
    finite_end = np.where(np.isfinite(low), low, high)
    middle = np.where(np.isfinite(high - low), low / 2 + high / 2, finite_end)
    return np.where((low < 0) & (high > 0), 0.0, middle)
