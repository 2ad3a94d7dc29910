"""`MixedCopies-v0`: a coupled nonlinear problem of any dimension, with a known optimum."""

import copy
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import scipy

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.interfaces import ControlAffineEnv, ControlAffineVectorEnv, plain_env
from custom_envs.sde import (
    FUNCTIONS,
    ControlAffineSystem,
    LinearDynamics,
    Step,
    Time,
    constant,
    features,
    read_only,
    real_plant,
    refuse_unsupported,
)

# All other settings are those of each copy.
_OF_THE_ENV = ("observe_time", "seed", "render_mode", *real_plant.KEYWORDS)
_SHARED = (
    "dt",
    "T",
    "exploration",
    "integrator",
    "substeps",
    "continuing",
    "noise_dt",
)

SUPPORTED = features.OF_PLAIN_NOISE - {features.EXITS}  # one copy's exit would end all the others
SUPPORTED |= {features.CONTROLLED_DIFFUSION, features.MERGED, features.WIENER}


class MixedCopiesEnv(ControlAffineEnv):
    """Independent copies of a system, whose stacked states are turned by an orthogonal matrix.

    Every coordinate then depends on every other, so an agent meets a fully coupled problem. But the
    optimum is still the sum of the copies' optima.

    ## Spaces
    The observation is `mixing` times the stacked states, (copies d,). The action is the copies'
    actions, stacked and not turned, (copies m,).

    ## Reward
    The sum of the copies' rewards.

    ## Start and end
    Each copy starts as its system does. An episode terminates after T / dt steps.

    ## Arguments
    `system` is the id of an env without exits, and `system_kwargs` has its keywords. `mixing_seed`
    picks the matrix. The keywords of `ControlAffineEnv`, such as `dt` or `x0_mean`, go to each
    copy.
    """

    has_known_form = True

    def __init__(
        self,
        *,
        system: str = "ConverseHJB-v0",
        system_kwargs: Mapping[str, Any] | None = None,
        copies: int = 4,
        mixing_seed: int = 0,
        **settings: Any,
    ) -> None:
        own = {name: settings.pop(name) for name in _OF_THE_ENV if name in settings}
        if not (isinstance(system, str) and isinstance(system_kwargs, Mapping | None)):
            raise ValueError("system must be an env id, and system_kwargs a dict of its keywords")
        self._env = plain_env(gym.make(system, **{**(system_kwargs or {}), **settings}))
        refuse_unsupported(self._env.simulator.features, SUPPORTED, "MixedCopies-v0")
        part = self.part
        largest = checks.MAX_DIMENSION // max(part.state_dim, part.action_dim)
        self.copies = checks.integer("copies", copies, 1, largest)
        size, seed = copies * part.state_dim, checks.integer("mixing_seed", mixing_seed, 0)
        self.mixing: Array = read_only(
            scipy.stats.ortho_group.rvs(size, random_state=np.random.default_rng(seed))
            if size > 1
            else np.eye(1)
        )
        self.rewards_are_costs = self._env.rewards_are_costs
        super().__init__(
            state_dim=size,
            action_dim=copies * part.action_dim,
            x0_mean=self.mix(np.tile(part.x0_mean, (copies, 1)))[0],
            x0_std=np.sqrt(self.mixing**2 @ np.tile(part.x0_std**2, copies)),
            u_min=np.resize(part.u_min, copies * part.action_dim),
            u_max=np.resize(part.u_max, copies * part.action_dim),
            u_nominal=None if part.nominal_is_guessed else np.tile(part.u_nominal, copies),
            exp_noise=np.tile(part.exp_noise, copies)
            if np.ndim(part.exp_noise)
            else part.exp_noise,
            beta=part.beta,
            **{name: getattr(part, name) for name in _SHARED},
            **own,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("x0_mean", "x0_std") and self._is_made:
            raise AttributeError(f"{name} follows from the copies: make a new env with it")
        if name in ("exp_noise", "exploration") and self._is_made:
            self._env = copy.copy(self._env)  # an earlier system keeps the old one
            setattr(self._env, name, value)
            value = np.tile(value, self.copies) if np.ndim(value) else value
        super().__setattr__(name, value)

    def pin_step(self, step: Step) -> None:
        self._env = copy.copy(self._env)
        self._env.pin_step(step)
        self._given = self._given | {name: getattr(self.part, name) for name in Step._fields}

    @property
    def part(self) -> ControlAffineSystem:
        """The system of one copy."""
        return self._env.system

    @property
    def is_linear(self) -> bool:  # type: ignore[override]
        return self.part.is_linear

    @property
    def wraps(self) -> bool:
        return self.part.wraps

    @property
    def timeless(self) -> Collection[str]:  # type: ignore[override]
        names = {*FUNCTIONS} - self.part.functions_of_time
        return names | ({"reward_action_gradient"} if "reward_rate" in names else set())

    @property
    def controlled_diffusion(self) -> Any:
        return self._diffusion_under if self.part.has_controlled_diffusion else None

    def unmix(self, state: Array) -> Array:
        """(N, copies d) states as the (N copies, d) states of the copies."""
        return np.asarray(np.matvec(self.mixing.T, state).reshape(-1, self.part.state_dim))

    def mix(self, parts: Array) -> Array:
        """The inverse of `unmix`."""
        return np.asarray(np.matvec(self.mixing, parts.reshape(-1, len(self.mixing))))

    def caveats(self) -> list[str]:
        return self._env.caveats()

    def linear_dynamics(self) -> LinearDynamics | None:
        if (linear := self.part.linear_dynamics) is None:
            return None
        A, B, Sigma = (self.mixing @ np.kron(np.eye(self.copies), matrix) for matrix in linear)
        return LinearDynamics(A @ self.mixing.T, B, Sigma)

    def first_states(self, normals: Array) -> Array:
        return self.mix(self.part.first_states(normals.reshape(-1, self.part.state_dim)))

    def wrap(self, state: Array) -> Array:
        if self.wraps:
            state[:] = self.mix(self.part.wrap(self.unmix(state)))
        return state

    def drift(self, state: Array, t: Time = None) -> Array:
        return self.mix(self._part_at(t).drift(self.unmix(state)))

    def control_matrix(self, state: Array, t: Time = None) -> Array:
        return self._mixed_blocks(self._part_at(t).control_matrix(self.unmix(state)), state)

    def diffusion(self, state: Array, t: Time = None) -> Array:
        return self._mixed_blocks(self._part_at(t).diffusion_matrix(self.unmix(state)), state)

    def _diffusion_under(self, state: Array, action: Array, t: Time = None) -> Array:
        blocks = self._part_at(t).diffusion_matrix(*self._apart(state, action))
        return self._mixed_blocks(blocks, state)

    def reward_rate(self, state: Array, action: Array, t: Time = None) -> Array:
        return self._summed(self._part_at(t).reward_rate(*self._apart(state, action)))

    def reward_action_gradient(self, state: Array, action: Array, t: Time = None) -> Array:
        return (
            self._part_at(t)
            .reward_action_gradient(*self._apart(state, action))
            .reshape(action.shape)
        )

    def terminal_reward(self, state: Array, t: Time = None) -> Array:
        return self._summed(self._part_at(t).terminal_reward(self.unmix(state)))

    def _part_at(self, time: Time) -> ControlAffineSystem:
        return self.part.at(time.repeat(self.copies) if isinstance(time, np.ndarray) else time)

    def _apart(self, state: Array, action: Array) -> tuple[Array, Array]:
        return self.unmix(state), action.reshape(-1, self.part.action_dim)

    def _summed(self, rewards: Array) -> Array:
        return np.asarray(rewards.reshape(-1, self.copies).sum(axis=1))

    def _mixed_blocks(self, blocks: Array, state: Array) -> Array:
        """`mixing` times each state's block-diagonal matrix, from (N copies, d, k) `blocks`."""
        is_constant, size = blocks.strides[0] == 0, len(self.mixing)
        blocks = (blocks[: self.copies] if is_constant else blocks).reshape(
            -1, self.copies, *blocks.shape[1:]
        )
        columns = self.mixing.reshape(size, self.copies, -1).swapaxes(0, 1) @ blocks
        matrices: Array = columns.swapaxes(1, 2).reshape(len(blocks), size, -1)
        return constant(matrices[0], state) if is_constant else matrices


make_vector_env = partial(ControlAffineVectorEnv.from_keywords, MixedCopiesEnv)
