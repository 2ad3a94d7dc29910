"""A model-based run's learned drift, beside the true one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ct_core import BadInputError, Result
from ct_studies.plots import style
from ct_studies.plots.groups import Group
from ct_studies.plots.trajectories import problem_key
from custom_envs import ControlAffineEnv
from custom_envs.checks import Array
from custom_envs.sde import mean_step

MOST_COMPONENTS, MOST_SEEDS, POINTS = 6, 10, 101


def draw(
    arranged: Mapping[str, Sequence[Group]], coordinate: int
) -> tuple[Figure, list[Sequence[object]]]:
    """A column for each panel and a row for each component of g, along one coordinate of s."""
    rows: list[Sequence[object]] = [("panel", "group", "seed", "component", "state", "drift")]
    colours = style.colours([group.label for groups in arranged.values() for group in groups])
    columns = {title: _curves(groups, coordinate) for title, groups in arranged.items()}
    count = min(max(curves[0][-1].shape[1] for curves in columns.values()), MOST_COMPONENTS)
    figure, panels = style.panels(count * len(columns), columns=len(columns))
    figure.set_size_inches(max(7, 4.6 * len(columns)), 1.6 * count + 1.6)
    for index, axes in enumerate(panels):
        component, (title, curves) = index // len(columns), [*columns.items()][index % len(columns)]
        for label, seed, along, drift in (c for c in curves if component < c[-1].shape[1]):
            look: dict[str, Any] = {"color": "k", "linestyle": "--"}
            if seed is not None:
                look = {"color": colours[label], "alpha": 0.7}
            caption = label or "learned"
            is_new = caption not in axes.get_legend_handles_labels()[1]
            axes.plot(along, drift[:, component], label=caption if is_new else None, **look)
            points = zip(along.tolist(), drift[:, component].tolist(), strict=True)
            rows += [(title, label, seed, component, *point) for point in points]
        axes.set_xlabel(f"state {coordinate}" if component == count - 1 else "")
        axes.set_ylabel(f"drift {component}")
        style.finish(axes, "" if component else title, legend=not component)
    caption = "Over the visited range, with the other coordinates at their medians"
    figure.suptitle(caption, fontsize=9, color="0.3")
    return figure, rows


def _curves(groups: Sequence[Group], coordinate: int) -> list[tuple[str, int | None, Array, Array]]:
    """Each line's label, seed, values of the coordinate, and (points, d) drifts."""
    by_problem: dict[str, list[tuple[str, Result]]] = {}
    for group in groups:
        for run in [run for run in group.runs if len(run.model.states)][:MOST_SEEDS]:
            by_problem.setdefault(problem_key(run), []).append((group.label, run))
    if not by_problem:
        raise BadInputError("no seed has a stored model yet")
    curves: list[tuple[str, int | None, Array, Array]] = []
    for runs in by_problem.values():
        seen = np.vstack([run.model.states for _, run in runs])
        if not 0 <= coordinate < seen.shape[1]:
            raise BadInputError(f"--coordinate must be from 0 to {seen.shape[1] - 1}")
        states = np.tile(np.median(seen, axis=0), (POINTS, 1))
        along = np.linspace(seen[:, coordinate].min(), seen[:, coordinate].max(), POINTS)
        states[:, coordinate] = along
        curves += [(label, run.args.seed, along, run.model.drift(states)) for label, run in runs]
        with runs[0][1].make_env() as env:
            if isinstance(system := env.unwrapped, ControlAffineEnv):
                curves.append(("true drift", None, along, _drift_of_a_step(system, states)))
    return curves


def _drift_of_a_step(system: ControlAffineEnv, states: Array) -> Array:
    """(s' - s) / dt without action or noise. That is what is learned, and g under Euler's step."""
    moved = mean_step(system, states, np.zeros((len(states), system.action_dim)))
    return np.asarray(system.wrap(moved - states) / system.dt)
