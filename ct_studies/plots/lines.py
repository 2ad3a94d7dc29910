"""A grid of panels in which each seed has a line of its own, beside a dashed one for the truth."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from ct_studies.plots import style
from custom_envs.checks import Array

MOST_SEEDS = 10  # of a group


class Line(NamedTuple):
    """One seed's curves, a curve for each row of the grid."""

    label: str  # of its group
    caption: str  # in the legend
    seed: int | None  # None for the truth
    x: Array
    curves: Mapping[Any, Array]  # by the key of a row
    look: Mapping[str, Any] = {}  # what differs from the usual, as Matplotlib's keywords


def draw(
    columns: Mapping[str, Sequence[Line]], rows: Mapping[Any, str], x_label: str, caption: str
) -> tuple[Figure, list[Sequence[object]]]:
    """`rows` has the label of each row's key. The table has a row for each point, and no header."""
    lines = (line for column in columns.values() for line in column)
    colours = style.colours([line.label for line in lines if line.seed is not None])
    figure, panels = style.panels(len(rows) * len(columns), columns=len(columns))
    figure.set_size_inches(max(7, 4.6 * len(columns)), 1.5 * len(rows) + 1.4)
    table: list[Sequence[object]] = []
    places = [(row, key, column) for row, key in enumerate(rows) for column in columns]
    for axes, (row, key, column) in zip(panels, places, strict=True):
        for line in (line for line in columns[column] if key in line.curves):
            look: dict[str, Any] = {"color": "k", "linestyle": "--", "linewidth": 1.1}
            if line.seed is not None:
                look |= {"color": colours[line.label], "linestyle": "-", "alpha": 0.7}
            if line.caption not in axes.get_legend_handles_labels()[1]:
                look["label"] = line.caption
            axes.plot(line.x, line.curves[key], **look | dict(line.look))
            points = zip(line.x.tolist(), line.curves[key].tolist(), strict=True)
            label = line.caption if line.look else line.label
            table += [(column, label, line.seed, key, x, y) for x, y in points if not math.isnan(y)]
        axes.set(xlabel=x_label if row == len(rows) - 1 else "", ylabel=rows[key])
        has_more = any(line.look and key in line.curves for line in columns[column])
        style.finish(axes, "" if row else column, legend=not row or has_more)
    figure.set_label(caption)
    return figure, table
