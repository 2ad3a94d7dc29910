"""Faults in a system's coefficient functions, reported under the function's name."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde.errors import CoefficientError
from custom_envs.sde.system import ControlAffineSystem
from custom_envs.sde.times import AFTER_A_STEP, OF_THE_ACTION, OF_THE_DYNAMICS, Time, later

# The axes that each function's result may have: N states, d coordinates, m actions, k noises.
AXES = {
    "drift": ["Nd"],
    "control_matrix": ["Ndm"],
    "diffusion": ["Ndk", "Nd"],
    "controlled_diffusion": ["Ndk"],
    "reward_rate": ["N"],
    "terminal_reward": ["N"],
    "exits": ["N"],
    "exit_reward": ["N"],
    "optimal_policy": ["Nm"],
}
MAX_CHECKED_ENTRIES = 2**22  # in one call
OVERFLOW_REMEDY = "use a smaller dt, or a tighter clip (u_max)"


@dataclass(frozen=True)
class Checked:
    """A user's function in the role `name`. It gets copies, so it may work in place."""

    name: str
    unchecked: Callable[..., ArrayLike]
    state_dim: int
    action_dim: int

    @property
    def __wrapped__(self) -> Callable[..., ArrayLike]:
        """Where `inspect.signature` finds the parameters, such as `t`, under all the checks."""
        return self.unchecked

    def __call__(self, *arguments: Array, **time: Array) -> Any:
        name, count = self.name, len(arguments[0])
        if not count and AXES[name] == ["N"]:
            return np.zeros(0, bool if name == "exits" else float)
        try:
            result = np.asarray(self.unchecked(*[own.copy() for own in arguments], **time))
        except CoefficientError:
            raise
        except Exception as error:
            given = " and ".join(str(argument.shape) for argument in arguments)
            raise CoefficientError(
                f"{name} failed on a batch of shape {given}: {type(error).__name__}: {error}"
            ) from error
        if name == "exits" and result.dtype != bool:
            raise CoefficientError(f"exits must return booleans, got dtype {result.dtype}")
        if result.dtype.kind not in "biuf":
            raise CoefficientError(f"{name} must return real numbers, got dtype {result.dtype}")
        sizes = {"N": count, "d": self.state_dim, "m": self.action_dim}
        sizes["k"] = result.shape[2] if result.ndim == 3 else self.state_dim
        shapes = {axes: tuple(map(sizes.get, axes)) for axes in AXES[name]}
        if result.shape not in shapes.values():
            wanted = " or ".join(f"{tuple(axes)} = {shape}" for axes, shape in shapes.items())
            raise CoefficientError(
                f"{name} must return shape {wanted}, got {result.shape}".replace("'", "")
            )
        return result if name == "exits" else result.astype(np.float64, copy=False)


def guarded(system: ControlAffineSystem) -> ControlAffineSystem:
    """`system`, with each function that may be a user's `Checked`."""
    names = set(_functions_of(system)) - set(OF_THE_DYNAMICS if system.is_linear else ())
    return replace(system, **{name: _checked(system, name) for name in names})


def _checked(system: ControlAffineSystem, name: str) -> Any:
    function = getattr(system, name)
    if isinstance(function, Checked):
        return function
    return Checked(name, function, system.state_dim, system.action_dim)


@np.errstate(all="ignore")
def with_its_diffusion_read(system: ControlAffineSystem) -> ControlAffineSystem:
    """`system`, with the number of its Brownian motions, and whether sigma is a constant."""
    now = guarded(system).at(system.time_of(0))
    sigma = now.sigma(*_at_rest(system, _unmistakable_count(system)))
    k = checks.integer(
        "the diffusion's number of columns", sigma.shape[-1], 1, checks.MAX_DIMENSION
    )
    is_timed = not system.functions_of_time.isdisjoint({"diffusion", "controlled_diffusion"})
    is_one_matrix = sigma.strides[0] == 0  # which is broadcast to all the rows
    return replace(system, noise_dim=k, has_constant_diffusion=is_one_matrix and not is_timed)


def _unmistakable_count(system: ControlAffineSystem) -> int:
    """So many rows that no two axes can be confused."""
    return min({2, 3, 4} - {system.state_dim, system.action_dim})


def check_shapes(system: ControlAffineSystem) -> None:
    """Call each function once. NumPy would broadcast many a wrong shape without complaint."""
    with np.errstate(all="ignore"):
        _evaluate_all(system, *_at_rest(system, _unmistakable_count(system)), system.time_of(0))


@np.errstate(all="ignore")
def check_times(system: ControlAffineSystem) -> None:
    """Each function of the time must be finite at every step, in the start's mean state."""
    rows = max(
        1, MAX_CHECKED_ENTRIES // (system.state_dim * (system.state_dim + system.action_dim))
    )
    for name in (name for name in _functions_of(system) if name in system.functions_of_time):
        steps = np.arange(system.steps) + (name in AFTER_A_STEP)
        steps = steps[-1:] if name == "terminal_reward" else steps
        for part in np.array_split(steps, math.ceil(len(steps) / rows)):
            state, action = _at_rest(system, len(part))
            times = part.astype(np.float64) * system.dt
            arguments = (state, action) if name in OF_THE_ACTION else (state,)
            values = _checked(system, name)(*arguments, t=times)
            for time in times[~np.isfinite(values).reshape(len(part), -1).all(axis=1)]:
                raise CoefficientError(
                    f"{name} is not finite at t = {time:g}, for s = {_short(state[0])}"
                )


def _at_rest(system: ControlAffineSystem, count: int) -> tuple[Array, Array]:
    return np.tile(system.x0_mean, (count, 1)), np.tile(system.u_nominal, (count, 1))


def why_not_finite(
    system: ControlAffineSystem, state: Array, action: Array, final_state: Array | None, time: Time
) -> str:
    """Why the step from one `state` failed. `final_state` is its end, if it ends the episode."""
    action = np.clip(action, system.u_min, system.u_max)
    values = _evaluate_all(system, state[None], action[None], time)
    for name in values.keys() & {"terminal_reward", "exit_reward"}:
        del values[name]
    slope = system.at(time).reward_action_gradient(state[None], action[None])
    values["the slope of reward_rate"] = slope
    if final_state is not None and np.isfinite(final_state).all():
        then = system.at(later(time, system.dt))
        name = "exit_reward" if then.exits(final_state[None])[0] else "terminal_reward"
        values[name] = getattr(then, name)(final_state[None])

    for name, value in values.items():
        if not np.isfinite(value).all():
            where = f"s = {_short(final_state if name.endswith('_reward') else state)}"
            where += f", a = {_short(action)}" if name.endswith("reward_rate") else ""
            where += f", t = {time:g}" if name in system.functions_of_time else ""
            return (
                f"{name} is {'NaN' if np.isnan(value).any() else 'infinite'} at {where}: define it "
                f"there, or if the state should never get there, {OVERFLOW_REMEDY}"
            )
    return f"the state or its reward overflowed: {OVERFLOW_REMEDY}"


def _evaluate_all(
    system: ControlAffineSystem, state: Array, action: Array, time: Time
) -> dict[str, Array]:
    now = system.at(time)
    return {
        name: _checked(now, name)(state, *[action] * (name in OF_THE_ACTION))
        for name in _functions_of(system)
    }


def _functions_of(system: ControlAffineSystem) -> list[str]:
    diffusion = "controlled_diffusion" if system.has_controlled_diffusion else "diffusion"
    names = ["drift", "control_matrix", diffusion, "reward_rate", "terminal_reward"]
    return names + ["exits", "exit_reward"] * system.has_exits


def _short(vector: ArrayLike | None) -> str:
    return np.array2string(
        np.asarray(vector), separator=", ", threshold=6, formatter={"all": "{:.4g}".format}
    )
