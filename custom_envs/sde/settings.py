"""The keywords that every env takes: their checks, and the values that follow from them."""

from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde.plant import default_nominal_action
from custom_envs.sde.stepping import Exploration, Integrator, Step, check_noise_dt, episode_steps
from custom_envs.sde.task import default_discount_rate

OPERATING_POINT = ("u_nominal", "state_names", "action_names")
_ASSIGNABLE = {"x0_mean", "x0_std", "exp_noise", "exploration", "problem_beta"}
_SIZES = {"state_dim", "action_dim", "u_min", "u_max", "periods"}
_CLOCK = {"dt", "T", "continuing", "integrator", "substeps", "noise_dt"}
SETTINGS = frozenset({*_ASSIGNABLE, *_SIZES, *_CLOCK, *OPERATING_POINT})
# The spaces, the buffers and the wrappers around an env are all built on these.
FIXED = SETTINGS - _ASSIGNABLE | {"steps", "observe_time"}

LARGEST_START = 1e30  # observations are float32


def derived(given: Mapping[str, Any]) -> dict[str, Any]:
    """Each setting but the step in its one form, with its default filled in."""
    d = checks.integer("state_dim", given["state_dim"], 1, checks.MAX_DIMENSION)
    m = checks.integer("action_dim", given["action_dim"], 1, checks.MAX_DIMENSION)
    steps = episode_steps(given["T"], given["dt"])
    dt, T = float(given["dt"]), float(given["T"])
    step = step_of(given)
    if given["noise_dt"] is not None:
        check_noise_dt(given["noise_dt"], dt, steps, step.substeps if step else 1)
    beta = given["problem_beta"]
    values = {
        "state_dim": d,
        "action_dim": m,
        "dt": dt,
        "T": T,
        "steps": steps,
        "noise_dt": given["noise_dt"],
        "continuing": checks.boolean("continuing", given["continuing"]),
        "problem_beta": default_discount_rate(T) if beta is None else checks.number("beta", beta),
        "periods": checks.periods(given["periods"], d),
        "x0_mean": _start("x0_mean", given["x0_mean"], d),
        "x0_std": _start("x0_std", given["x0_std"], d),
        "exp_noise": checks.noise_strength(given["exp_noise"], m),
        "exploration": checks.choice("exploration", given["exploration"], get_args(Exploration)),
        **_actions(given, m),
    }
    for name, count in (("state_names", d), ("action_names", m)):
        values[name] = None if given[name] is None else checks.names(name, given[name], count)
    return {name: read_only(value) for name, value in values.items()}


def step_of(given: Mapping[str, Any]) -> Step | None:
    """None for "auto". Substeps that are given alone are Euler's."""
    integrator, substeps = given["integrator"], given["substeps"]
    checks.choice("integrator", integrator, get_args(Integrator))
    if substeps is None:
        return None if integrator == "auto" else Step(integrator, 1)
    if checks.integer("substeps", substeps, 1, checks.MAX_SUBSTEPS) > 1 and integrator == "exact":
        raise ValueError("substeps counts Euler steps: leave it out with integrator='exact'")
    return Step("euler" if integrator == "auto" else integrator, int(substeps))


def read_only(value: Any) -> Any:
    """An array of our own, so that an edit in place is an error, and nothing goes stale."""
    if isinstance(value, np.ndarray):
        value.setflags(write=False)
    return value


def _actions(given: Mapping[str, Any], m: int) -> dict[str, Any]:
    low, high = checks.bounds(given["u_min"], given["u_max"], m)
    if given["u_nominal"] is None:
        nominal = default_nominal_action(np.full(m, low), np.full(m, high))
    else:
        nominal = checks.nominal_action(given["u_nominal"], low, high, m)
    is_guessed = given["u_nominal"] is None and not np.all((low < 0) & (high > 0))
    return {"u_min": low, "u_max": high, "u_nominal": nominal, "nominal_is_guessed": is_guessed}


def _start(name: str, value: ArrayLike, size: int) -> Array:
    result = checks.vector(name, value, size)
    if name == "x0_std" and result.min() < 0:
        raise ValueError(f"x0_std must be >= 0, got {result.min()}")
    if np.abs(result).max() > LARGEST_START:
        raise ValueError(f"x0_mean and x0_std must be at most {LARGEST_START:g} in size")
    return result
