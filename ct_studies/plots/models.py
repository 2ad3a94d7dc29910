"""A model-based run's learned drift, beside the true one."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from ct_core import BadInputError, Result
from ct_studies.plots import lines
from ct_studies.plots.groups import Group
from ct_studies.plots.lines import MOST_SEEDS, Line
from ct_studies.plots.trajectories import problem_key
from custom_envs import ControlAffineEnv
from custom_envs.checks import Array
from custom_envs.sde import mean_step

MOST_COMPONENTS = 6
POINTS = 101


def draw(
    arranged: Mapping[str, Sequence[Group]], coordinate: int
) -> tuple[Figure, list[Sequence[object]]]:
    """A column for each panel and a row for each component of g, along one coordinate of s."""
    columns = {title: _lines(groups, coordinate) for title, groups in arranged.items()}
    count = min(max(len(column[0].curves) for column in columns.values()), MOST_COMPONENTS)
    rows = {component: f"drift {component}" for component in range(count)}
    title = "Over the visited range, with the other coordinates at their medians"
    figure, table = lines.draw(columns, rows, f"state {coordinate}", title)
    return figure, [("panel", "group", "seed", "component", "state", "drift"), *table]


def _lines(groups: Sequence[Group], coordinate: int) -> list[Line]:
    by_problem: dict[str, list[tuple[str, Result]]] = {}
    for group in groups:
        for run in [run for run in group.runs if len(run.model.states)][:MOST_SEEDS]:
            by_problem.setdefault(problem_key(run), []).append((group.label, run))
    if not by_problem:
        raise BadInputError("no seed has a stored model yet")
    found = []
    for runs in by_problem.values():
        seen = np.vstack([run.model.states for _, run in runs])
        if not 0 <= coordinate < seen.shape[1]:
            raise BadInputError(f"--coordinate must be from 0 to {seen.shape[1] - 1}")
        states = np.tile(np.median(seen, axis=0), (POINTS, 1))
        along = np.linspace(seen[:, coordinate].min(), seen[:, coordinate].max(), POINTS)
        states[:, coordinate] = along
        for label, run in runs:
            drift = dict(enumerate(run.model.drift(states).T))
            found.append(Line(label, label or "learned", run.args.seed, along, drift))
        with runs[0][1].make_env() as env:
            if isinstance(system := env.unwrapped, ControlAffineEnv):
                drift = dict(enumerate(_drift_of_a_step(system, states).T))
                found.append(Line("true drift", "true drift", None, along, drift))
    return found


def _drift_of_a_step(system: ControlAffineEnv, states: Array) -> Array:
    """(s' - s) / dt without action or noise. That is what is learned, and g under Euler's step."""
    moved = mean_step(system, states, np.zeros((len(states), system.action_dim)))
    return np.asarray(system.wrap(moved - states) / system.dt)
