"""What an env offers beyond Gymnasium's interface, read once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, cast

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from custom_envs.checks import Array
from custom_envs.sde import SystemDefinition, default_nominal_action, episode_steps, features
from custom_envs.sde.real_plant import Limits
from custom_envs.sde.simulator import names_of


@dataclass(frozen=True, eq=False)
class Traits:
    """An env's settings, with what holds for an env that lacks one. It holds no dynamics.

    Attributes:
        state_dim: The size d of an observation, which does not count an observed time.
        T: The env's attribute of that name, if it has one.
        time_limit: The `max_episode_steps` of its spec.
        periods: Of each coordinate of the state, (d,). It is inf unless that is an angle.
        exploration: The scheme of its exploration noise, whose strength is `exp_noise`.
        u_nominal: The (m,) action at the operating point.
        state_names: A label for each coordinate. `action_names` has those of the action.
        functions_of_time: The names of its functions that take a parameter `t`.
        noise_precedes_clip: Whether the env gets clip(a + b), and charges for it.
        features: What sets one of our problems apart, from `custom_envs.sde.features`.
        is_logged: For a system that was fitted to a log: which (N, d) states that log showed.
        risk: If it has limits: the share of the episodes that may break them.
        reward_rate: Only a model-based agent may call this, or `terminal_reward`.
    """

    state_dim: int
    action_dim: int
    dt: float
    T: float | None
    time_limit: int | None
    continuing: bool
    observe_time: bool
    periods: Array
    exploration: str | None
    exp_noise: float | Array | None
    u_nominal: Array
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    functions_of_time: frozenset[str]
    noise_precedes_clip: bool
    features: frozenset[str]
    substeps: int
    normals_per_step: int
    rewards_are_costs: bool
    is_logged: Callable[[Array], NDArray[np.bool_]] | None
    risk: float | None
    reward_rate: Callable[..., Array] | None
    terminal_reward: Callable[..., Array] | None

    @classmethod
    def of(cls, env: gym.Env[Any, Any]) -> Self:
        """Each comes from the outermost wrapper that has it. Raises a ValueError without a `dt`."""

        def read(name: str, otherwise: Any = None) -> Any:
            return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else otherwise

        if read("dt") is None:
            raise ValueError("the env has no attribute dt, the time that a step takes")
        observe_time = bool(read("observe_time"))
        d = math.prod(env.observation_space.shape or ()) - observe_time
        m = math.prod(env.action_space.shape or ())
        inner = env.unwrapped
        ours = inner.simulator if isinstance(inner, SystemDefinition) else None
        timed = read("functions_of_time", ours and ours.system.functions_of_time)

        # Under a wrapper that changes a space, the env's own words for that space do not hold.
        keeps_actions = env.action_space == inner.action_space
        keeps_states = env.observation_space == inner.observation_space
        is_real = ours is not None and not ours.features.isdisjoint(features.OF_REAL_PLANTS)
        periods = ours.periods if ours and is_real and keeps_states else read("periods")
        limits = ours.part(Limits) if ours else None
        nominal: Any = read("u_nominal") if keeps_actions else None
        if np.shape(nominal) != (m,):
            space = cast(gym.spaces.Box, env.action_space)
            nominal = default_nominal_action(
                *np.array([space.low, space.high], float).reshape(2, m)
            )

        logged = read("logged")
        shows_logged_states = keeps_states
        if ours and is_real and hasattr(logged, "axes"):
            shows_logged_states &= (
                ours.labels[: len(logged.axes)] == read("state_names")[: len(logged.axes)]
            )

        def names(kind: str, count: int, are_valid: bool) -> tuple[str, ...]:
            own: Any = read(f"{kind}_names") if are_valid else None
            own = ours.labels if ours and is_real and are_valid and kind == "state" else own
            fits = isinstance(own, list | tuple) and len(own) == count
            return names_of(kind, [*map(str, own)] if fits else None, count)

        return cls(
            state_dim=d,
            action_dim=m,
            dt=float(read("dt")),
            T=read("T"),
            time_limit=env.spec.max_episode_steps if env.spec else None,
            continuing=bool(read("continuing")),
            observe_time=observe_time,
            periods=np.asarray(periods, float) if np.shape(periods) == (d,) else np.full(d, np.inf),
            exploration=read("exploration"),
            exp_noise=read("exp_noise"),
            u_nominal=np.array(nominal, float),
            state_names=names("state", d, keeps_states),
            action_names=names("action", m, keeps_actions),
            functions_of_time=frozenset(timed or ()),
            noise_precedes_clip=bool(read("noise_precedes_clip")),
            features=ours.features if ours else frozenset(),
            substeps=read("substeps", 1),
            normals_per_step=ours.normals_per_step if ours else d + m,
            rewards_are_costs=bool(read("rewards_are_costs")),
            is_logged=getattr(logged, "contains", None) if shows_logged_states else None,
            risk=limits.risk if limits else None,
            reward_rate=read("reward_rate"),
            terminal_reward=read("terminal_reward"),
        )

    @property
    def steps(self) -> int:
        """The most steps in an episode. Raises a ValueError if nothing bounds them."""
        if self.T is not None:
            whole = episode_steps(self.T, self.dt)
            return min(whole, self.time_limit or whole)
        if self.time_limit:
            return self.time_limit
        raise ValueError("the env needs an attribute T, or in its place a max_episode_steps")
