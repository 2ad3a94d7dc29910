"""What the figures share: panels, bands, scales, and users' text that stays text."""

import textwrap
from typing import Any, Literal

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from ct_core import BadInputError
from ct_studies.intervals import Interval
from custom_envs.checks import Array

MAX_PANELS, MAX_GROUPS = 64, 40
LOWEST_SCORE = -0.25  # that a figure shows unless --scale is given
PANEL_HEIGHT = 3.5  # inches

Scale = Literal["auto", "linear", "log"]


def panels(count: int, columns: int | None = None) -> tuple[Figure, list[Axes]]:
    if count > MAX_PANELS:
        raise BadInputError(f"{count} panels are above the limit of {MAX_PANELS}")
    columns = columns or (2 if count == 4 else min(count, 3))
    rows = -(-count // columns)
    figure = Figure(
        (max(4.6 * columns, 6), PANEL_HEIGHT * rows + 0.4), dpi=130, layout="constrained"
    )
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def colours(labels: list[str]) -> dict[str, Any]:
    """One for each label, the same in every panel."""
    distinct = list(dict.fromkeys(labels))
    if len(distinct) > MAX_GROUPS:
        raise BadInputError(
            f"{len(distinct)} groups are above the limit of {MAX_GROUPS}: move a flag to --panels"
        )
    if len(distinct) <= 10:
        return {label: f"C{index}" for index, label in enumerate(distinct)}
    return dict(zip(distinct, colormaps["turbo"](np.linspace(0, 1, len(distinct))), strict=True))


@np.errstate(invalid="ignore")
def band(axes: Axes, x: Array, interval: Interval, colour: Any, label: str) -> None:
    """What is not finite is left out."""
    axes.plot(
        x, interval.centre, color=colour, label=label, linewidth=1.4, marker="." * (len(x) == 1)
    )
    # The band of two or three seeds is very wide, and must not flatten the lines.
    limits = axes.dataLim.frozen()
    axes.fill_between(x, interval.low, interval.high, color=colour, alpha=0.22, linewidth=0)
    ends = np.array(interval[1:])
    near = np.abs(ends - interval.centre) < np.abs(interval.centre) / 2
    axes.dataLim.set(limits)
    axes.update_datalim(np.column_stack([np.tile(x, (2, 1))[near], ends[near]]))


def caption(figure: Figure, before: str = "") -> None:
    """Say what the lines are, and what the bands are if there are any."""
    shown = (item for axes in figure.axes for item in axes.collections)
    has_band = any(isinstance(item, PolyCollection) and _has_area(item) for item in shown)
    band = "a 95% band" if has_band else "no interval"
    figure.set_label(f"{before}A line is the interquartile mean over the seeds, with {band}.")


def _has_area(band: PolyCollection) -> bool:
    return any(np.size(path.vertices) for path in band.get_paths())


def choose_scale(axes: Axes, scale: Scale, metric: str) -> None:
    """Set the y axis for what has been drawn, and fix its limits."""
    low, high = axes.dataLim.intervaly
    one_sign = np.isfinite([low, high]).all() and low * high > 0
    if scale == "log" and not one_sign:
        raise BadInputError("--scale log needs values of one sign")
    if scale == "auto" and metric == "score":
        if low < LOWEST_SCORE < 0.1 < high:  # an early runaway must not flatten the rest
            axes.set_ylim(LOWEST_SCORE, max(high, 1) + 0.05)
    elif scale == "log" or (scale == "auto" and one_sign and max(low / high, high / low) > 10):
        cost_scale(axes) if high < 0 else axes.set_yscale("log")
    axes.set_ylim(axes.get_ylim())


def log_x_scale(axes: Axes) -> None:
    """On a short axis Matplotlib would label the minor ticks too, one on top of another."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    if high < 100 * low:
        round_numbers = ticker.LogLocator(subs=(1, 2, 5))  # any fivefold range holds two
        axes.xaxis.set_major_locator(round_numbers if high > 5 * low else ticker.MaxNLocator(4))
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())


def cost_scale(axes: Axes) -> None:
    """A logarithmic scale for negative values, with the best on top."""
    tiny = np.finfo(np.float64).tiny
    axes.set_yscale(
        "function",
        functions=(lambda y: -np.log(np.maximum(-y, tiny)), lambda z: -np.exp(-z)),
    )
    axes.autoscale_view()
    low, high = axes.get_ylim()
    subs = (1.0, 2.0, 5.0) if low / high < 1000 else (1.0,)
    ticks = -np.asarray(ticker.LogLocator(subs=subs).tick_values(-high, -low))
    axes.set_yticks(ticks[(ticks >= low) & (ticks <= high)])
    axes.yaxis.set_major_formatter("{x:,g}")


def finish(axes: Axes, title: str, legend: bool = True) -> None:
    """Add the title and the legend, in which a $ is a dollar."""
    axes.set_title(textwrap.fill(title, 55, max_lines=3), parse_math=False, fontsize=10)
    axes.grid(alpha=0.25)
    for label in (axes.xaxis.label, axes.yaxis.label):
        label.set_parse_math(False)
    if legend:
        for text in axes.legend(fontsize=8).get_texts():
            text.set(parse_math=False, text=textwrap.fill(text.get_text(), 60))
