"""Faults in a system's coefficient functions, reported under the function's name."""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from custom_envs.checks import Array
from custom_envs.sde.system import DYNAMICS, ControlAffineSystem

# The axes that each function's result may have: N states, d coordinates, m action components.
AXES = {
    "drift": ["Nd"],
    "control_matrix": ["Ndm"],
    "diffusion": ["Ndd", "Nd"],
    "reward_rate": ["N"],
    "terminal_reward": ["N"],
}
OVERFLOW_REMEDY = "use more substeps, a smaller dt, or a tighter clip (u_max)"


class CoefficientError(ValueError):
    """A coefficient function failed, or returned something other than its contract says."""


def evaluate(
    system: ControlAffineSystem, name: str, function: Callable[..., ArrayLike], *arguments: Array
) -> Array:
    """`function` in the role `name`, checked. It gets copies, so it may work in place."""
    try:
        result = np.asarray(function(*(argument.copy() for argument in arguments)))
    except CoefficientError:
        raise
    except Exception as error:
        given = " and ".join(str(argument.shape) for argument in arguments)
        raise CoefficientError(
            f"{name} failed on a batch of shape {given}: {type(error).__name__}: {error}"
        ) from error
    sizes = {"N": len(arguments[0]), "d": system.state_dim, "m": system.action_dim}
    shapes = {axes: tuple(sizes[axis] for axis in axes) for axes in AXES[name]}
    if result.dtype.kind not in "biuf":
        raise CoefficientError(f"{name} must return real numbers, got dtype {result.dtype}")
    if result.shape not in shapes.values():
        wanted = " or ".join(f"{tuple(axes)} = {shape}" for axes, shape in shapes.items())
        raise CoefficientError(
            f"{name} must return shape {wanted}, got {result.shape}".replace("'", "")
        )
    return result.astype(np.float64, copy=False)


def guarded(system: ControlAffineSystem) -> ControlAffineSystem:
    """A copy of `system` in which each function that may be a user's goes through `evaluate`."""
    result = copy.copy(system)
    for name in AXES.keys() - (DYNAMICS if system.linear_dynamics() else ()):
        vars(result)[name] = partial(evaluate, result, name, getattr(result, name))
    return result


def check_shapes(system: ControlAffineSystem) -> None:
    """Call each function once. NumPy would broadcast many a wrong shape without complaint."""
    count = min({2, 3, 4} - {system.state_dim, system.action_dim})  # so no two axes can be confused
    with np.errstate(all="ignore"):
        _evaluate_all(
            system, np.tile(system.x0_mean, (count, 1)), np.zeros((count, system.action_dim))
        )


def why_not_finite(
    system: ControlAffineSystem, state: Array, action: Array, final_state: Array | None
) -> str:
    """Why the step from one `state` failed. `final_state` is its end, if it ends the episode."""
    action = np.clip(action, -system.u_max, system.u_max)
    values = _evaluate_all(system, state[None], action[None])
    del values["terminal_reward"]
    values["the slope of reward_rate"] = system.reward_action_gradient(state[None], action[None])
    if final_state is not None and np.isfinite(final_state).all():
        values["terminal_reward"] = system.terminal_reward(final_state[None])

    for name, value in values.items():
        if not np.isfinite(value).all():
            where = f"s = {_short(final_state if name == 'terminal_reward' else state)}"
            where += f", a = {_short(action)}" if name.endswith("reward_rate") else ""
            return (
                f"{name} is {'NaN' if np.isnan(value).any() else 'infinite'} at {where}: define it "
                f"there, or if the state should never get there, {OVERFLOW_REMEDY}"
            )
    return f"the state or its reward overflowed: {OVERFLOW_REMEDY}"


def _evaluate_all(system: ControlAffineSystem, state: Array, action: Array) -> dict[str, Array]:
    return {
        name: evaluate(
            system, name, getattr(system, name), state, *[action] * (name == "reward_rate")
        )
        for name in AXES
    }


def _short(vector: ArrayLike | None) -> str:
    return np.array2string(
        np.asarray(vector), separator=", ", threshold=6, formatter={"all": "{:.4g}".format}
    )
