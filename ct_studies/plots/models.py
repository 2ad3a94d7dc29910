"""A model-based run's learned drift, beside the true one."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from ct_core import BadInputError, Result
from ct_studies.plots import lines
from ct_studies.plots.cuts import cut_through
from ct_studies.plots.groups import Group
from ct_studies.plots.lines import MOST_SEEDS, Line
from ct_studies.plots.trajectories import problem_key
from custom_envs import ControlAffineEnv
from custom_envs.checks import Array
from custom_envs.sde import ControlAffineSystem, mean_step

MOST_COMPONENTS = 6
POINTS = 101


def draw(
    arranged: Mapping[str, Sequence[Group]], coordinate: int
) -> tuple[Figure, list[Sequence[object]]]:
    """A column for each panel and a row for each component of the drift, along one coordinate."""
    names: list[str] = []
    columns = {}
    for title, groups in arranged.items():
        columns[title], own_names = _lines(groups, coordinate)
        names += own_names[len(names) :]
    rows = {index: f"drift of\n{name}" for index, name in enumerate(names[:MOST_COMPONENTS])}
    caption = "The drift under the nominal action, on a line through the visited states."
    figure, table = lines.draw(columns, rows, names[coordinate], caption)
    return figure, [("panel", "group", "seed", "component", "state", "drift"), *table]


def _lines(groups: Sequence[Group], coordinate: int) -> tuple[list[Line], Sequence[str]]:
    """The lines of a panel, and the names of the states."""
    by_problem: dict[str, list[tuple[str, Result]]] = {}
    for group in groups:
        for run in [run for run in group.runs if len(run.model.states)][:MOST_SEEDS]:
            by_problem.setdefault(problem_key(run), []).append((group.label, run))
    if not by_problem:
        raise BadInputError("no seed has a stored model yet")
    found = []
    names: Sequence[str] = ()
    for runs in by_problem.values():
        seen = np.vstack([run.model.states for _, run in runs])
        if not 0 <= coordinate < seen.shape[1]:
            raise BadInputError(f"--coordinate must be from 0 to {seen.shape[1] - 1}")
        states = cut_through(seen, seen, coordinate, POINTS)
        along = states[:, coordinate]
        problem = runs[0][1].problem()
        nominal = problem.traits.u_nominal
        names = max(names, problem.traits.state_names, key=len)
        for label, run in runs:
            drift = run.model.drift(states) + run.model.control_matrix(states) @ nominal
            caption = label or "learned"
            found.append(Line(label, caption, run.args.seed, along, dict(enumerate(drift.T))))
        if isinstance(env := problem.env.unwrapped, ControlAffineEnv):
            drift = _drift_of_a_step(env.system, states)
            found.append(Line("true drift", "true drift", None, along, dict(enumerate(drift.T))))
    return found, names


def _drift_of_a_step(system: ControlAffineSystem, states: Array) -> Array:
    """(s' - s) / dt under the nominal action, without noise. That is what is learned."""
    actions = np.tile(system.u_nominal, (len(states), 1))
    moved = mean_step(system, states, actions, system.time_of(0))
    return np.asarray(system.wrap(moved - states) / system.dt)
