"""Problems on which a search easily fails, as `benchmark/NAME-v0`.

The wells are after Nuesken and Richter, and after Domingo-Enrich and others.
"""

from functools import cache, partial
from typing import Any

import numpy as np

from custom_envs import ControlAffineSDEEnv, Oracle, optimal_control, register_system
from custom_envs.checks import Array

STEEPNESS = np.array([5.0] * 3 + [1.0] * 7)
WEIGHTS = np.array([3.0] * 3 + [1.0] * 7)  # of the terminal cost


def _wells(name: str, part: slice = slice(None)) -> dict[str, Any]:
    """Wells must cross to +1, and hilltops may fall to either side."""
    power, start, dt, step = (1, -1, 0.01, "euler") if name == "Wells" else (2, 0, 0.005, "auto")
    return {
        "drift": lambda s: -4 * STEEPNESS[part] * s * (s * s - 1),
        "control_matrix": 1.0,
        "diffusion": 1.0,
        "reward_rate": lambda s, a: -np.vecdot(a, a) / 2,
        "terminal_reward": lambda s: -np.square(s**power - 1) @ WEIGHTS[part],
        "x0_mean": np.full(len(WEIGHTS[part]), start),
        "dt": dt,
        "integrator": step,
        "u_max": np.inf,
        "exp_noise": 0.0,
        "beta": 0.0,
    }


@cache
def _one_well(name: str, index: int) -> Oracle:
    return optimal_control(ControlAffineSDEEnv(**_wells(name, slice(index, index + 1))))


def _well_by_well(name: str, states: Array, time: float) -> Array:
    """The wells are independent, so a grid for each kind gives the optimal policy."""
    grids = (_one_well(name, 0 if index < 3 else 3) for index in range(len(WEIGHTS)))
    return np.hstack([grid.policy(states[:, [i]], time) for i, grid in enumerate(grids)])


def _far_goal(s: Array, a: Array) -> Array:
    goal = 1000 * np.exp(-np.square(s - [4.3, -3.1]).sum(axis=1) / 0.25)
    return np.asarray(goal - np.vecdot(s, s) - 0.01 * np.vecdot(a, a))


SYSTEMS: dict[str, dict[str, Any]] = {
    **{
        name: _wells(name) | {"optimal_policy": partial(_well_by_well, name)}
        for name in ("Wells", "Hilltops")
    },
    "FarGoal": {
        "drift": np.zeros_like,
        "control_matrix": 1.0,
        "diffusion": 0.1,
        "reward_rate": _far_goal,
        "x0_mean": [0, 0],
        "dt": 0.1,
    },
    "MeanVariance": {
        "drift": np.zeros_like,
        "control_matrix": 0.08,
        "controlled_diffusion": lambda s, a: 0.2 * a[:, :, None],
        "reward_rate": lambda s, a: np.zeros(len(s)),
        "terminal_reward": lambda s: -np.square(s[:, 0] - 2),
        "optimal_policy": lambda s, t: 0.08 / (0.2**2 + 0.08**2 * 0.02) * (2 - s),
        "u_max": 10.0,
        "exp_noise": 0.0,
        "beta": 0.0,
    },
    "Maglev": {
        "drift": lambda s: s[:, ::-1] * [1, 0] + [0, 9.81],
        "control_matrix": lambda s: [[0], [-9.81e-4]] / np.maximum(s[:, :1, None], 0.002) ** 2,
        "diffusion": [0, 0.002],
        "reward_rate": lambda s, a: -np.square(s[:, 0] / 0.001 - 10) - np.square(a[:, 0] - 1),
        "rewards_are_costs": True,
        "x0_mean": [0.011, 0],
        "u_min": 0.0,
        "u_max": 4.0,
        "u_nominal": 1.0,
        "dt": 0.005,
        "T": 0.25,
    },
    "Fishery": {
        "drift": lambda s: 0.5 * s * (1 - s / 1e5),
        "control_matrix": lambda s: -0.002 * s[:, :, None],
        "diffusion": lambda s: 0.1 * s,
        "reward_rate": lambda s, a: (2 * s * a - 3e4 * a - 50 * a**2)[:, 0],
        "x0_mean": 2e4,
        "u_min": 0.0,
        "u_max": 400.0,
        "u_nominal": 100.0,
        "dt": 0.5,
        "T": 25.0,
        "beta": 0.05,
    },
}
for _name, _keywords in SYSTEMS.items():
    register_system(f"benchmark/{_name}-v0", **_keywords)
