"""Learning curves: the interquartile mean over seeds, its band, and the optimum."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ct_core import BadInputError
from ct_experiments.intervals import Interval, interquartile_mean
from ct_experiments.plots import style
from ct_experiments.plots.groups import Group
from custom_envs.checks import Array

POINTS = 256  # a longer curve is averaged over runs of consecutive updates
Scale = Literal["auto", "linear", "log"]


class Curve(NamedTuple):
    x: Array
    interval: Interval
    diverged: Array  # how many seeds have by each x


def curve(group: Group, x_column: str, metric: str) -> Curve:
    """It goes as far as all the seeds that have not diverged, which are the worst from then on."""
    for run in group.runs:
        if metric not in run.metrics and len(run.metrics["update"]):
            raise BadInputError(
                f"--metric {metric}: {run.folder.metrics} has {', '.join(run.metrics)}"
            )
    alive = [len(run.metrics["update"]) for run in group.runs if run.status != "diverged"]
    longest = max(group.runs, key=lambda run: len(run.metrics["update"])).metrics[x_column]
    length = min(alive, default=len(longest))
    if not length:
        return Curve(np.empty(0), Interval(*np.empty((3, 0))), np.empty(0))
    sign = 1 if metric.endswith("return") else -1  # the agents' own metrics are errors
    values = np.full((len(group.runs), length), -np.inf)
    for row, run in zip(values, group.runs, strict=True):
        known = run.metrics.get(metric, np.empty(0))[:length]
        row[: len(known)] = sign * known
    starts = np.arange(length)
    if length > POINTS:  # the runs lengthen, as learning is quickest at first
        starts = np.unique((length * (np.arange(POINTS) / POINTS) ** 2).astype(int))
    sizes = np.diff(starts, append=length)
    x, values = (np.add.reduceat(a, starts, axis=-1) / sizes for a in (longest[:length], values))
    centre, *ends = (sign * a for a in interquartile_mean(values))
    return Curve(x, Interval(centre, *ends[::sign]), np.isneginf(values).sum(axis=0))


def draw(
    arranged: Mapping[str, Sequence[Group]],
    x_column: str = "episode",
    metric: str = "discounted_return",
    scale: Scale = "auto",
) -> tuple[Figure, list[Sequence[object]]]:
    """The figure, and a table of what it shows."""
    figure, panels = style.panels(len(arranged))
    colours = style.colours([group.label for groups in arranged.values() for group in groups])
    rows: list[Sequence[object]] = [
        ("panel", "group", x_column, metric, "95% low", "95% high", "seeds", "diverged")
    ]
    for axes, (title, groups) in zip(panels, arranged.items(), strict=True):
        curves = [curve(group, x_column, metric) for group in groups]
        for group, (x, interval, diverged) in zip(groups, curves, strict=True):
            style.band(axes, x, interval, colours[group.label], group.caption())
            points = zip(*(column.tolist() for column in (x, *interval, diverged)), strict=True)
            rows += [(title, group.label, *row[:-1], len(group.runs), row[-1]) for row in points]
        if metric == "discounted_return":
            _draw_optima(axes, groups, colours)
        _choose_scale(axes, scale)
        axes.set_ylim(axes.get_ylim())
        for group, drawn in zip(groups, curves, strict=True):
            _draw_divergence(axes, group, drawn, x_column, colours[group.label])
        axes.set(xlabel=x_column.replace("_", " "), ylabel=metric.replace("_", " "))
        style.finish(axes, title)
    figure.suptitle(
        "Interquartile mean over seeds, with a 95% bootstrap band", fontsize=9, color="0.3"
    )
    return figure, rows


def _draw_optima(axes: Axes, groups: Sequence[Group], colours: Mapping[str, Any]) -> None:
    """In black if the groups share it."""
    optima = {}
    for group in groups:
        summary = next((run.summary for run in group.runs if run.summary), None)
        if summary is not None and summary["optimal_return"] is not None:
            name = "optimum" if summary["oracle_exact"] else "upper bound on the optimum"
            optima[summary["optimal_return"], name] = colours[group.label]
    for (optimum, _), colour in optima.items():
        axes.axhline(optimum, linestyle="--", linewidth=1, color=colour if len(optima) > 1 else "k")
    for name in dict.fromkeys(name for _, name in optima):
        axes.plot([], [], "k--", linewidth=1, label=name)


def _choose_scale(axes: Axes, scale: Scale) -> None:
    low, high = axes.dataLim.intervaly
    one_sign = np.isfinite([low, high]).all() and low * high > 0
    if scale == "log" and not one_sign:
        raise BadInputError("--scale log needs values of one sign")
    if scale == "log" or (scale == "auto" and one_sign and max(low / high, high / low) > 10):
        style.cost_scale(axes) if high < 0 else axes.set_yscale("log")


def _draw_divergence(axes: Axes, group: Group, drawn: Curve, x_column: str, colour: Any) -> None:
    """A cross on the x axis where each seed diverged, and the band where it has no end."""
    ends = [run.metrics[x_column][-1:].sum() for run in group.runs if run.status == "diverged"]
    if not ends:
        return
    edge = axes.get_xaxis_transform()
    axes.plot(ends, np.zeros(len(ends)), "x", color=colour, transform=edge, clip_on=False)
    _, low, high = drawn.interval
    limits, is_open = axes.get_ylim(), np.isinf(low) | np.isinf(high)
    low, high = np.clip(low, *limits), np.clip(high, *limits)
    axes.fill_between(drawn.x, low, high, is_open.tolist(), color=colour, alpha=0.1, linewidth=0)
