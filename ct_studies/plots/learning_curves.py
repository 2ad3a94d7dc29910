"""Learning curves: the interquartile mean over seeds, its band, and the optimum."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ct_studies.intervals import Interval, interquartile_mean
from ct_studies.plots import style
from ct_studies.plots.groups import Group
from ct_studies.prediction import predicted_band
from custom_envs.checks import Array

POINTS = 256  # a longer curve is averaged over runs of consecutive updates
X_LABELS = {"cpu_seconds": "CPU time (s)", "step": "env steps", "episode": "episodes"}


class Curve(NamedTuple):
    x: Array
    interval: Interval
    diverged: Array  # how many seeds have by each x


def curve(group: Group, x_column: str, metric: str) -> Curve:
    """It goes as far as all the seeds that have not diverged, which are the worst from then on.

    Seeds that logged at other x than the one that got furthest are interpolated to its x.
    """
    series = [run.series(metric, x_column) for run in group.runs]
    reach = np.array([x[-1] if len(x) else -np.inf for x, _ in series])
    alive = reach[[run.status != "diverged" for run in group.runs]]
    grid = series[reach.argmax()][0]
    first = max((x[0] for x, _ in series if len(x)), default=0)
    is_shared = all(np.array_equal(x, grid[: len(x)]) for x, _ in series)
    grid = grid[(grid >= first) & (grid <= alive.min(initial=np.inf))]
    if not (length := len(grid)):
        return Curve(np.empty(0), Interval(*np.empty((3, 0))), np.empty(0))
    sign = (
        1 if metric.endswith(("return", "score", "length")) else -1
    )  # the agents' own metrics are errors
    values = np.full((len(group.runs), length), -np.inf)
    for row, (x, y) in zip(values, series, strict=True):
        known = y[:length] if is_shared or not len(x) else np.interp(grid[grid <= x[-1]], x, y)
        row[: len(known)] = np.nan_to_num(sign * known, nan=-np.inf, neginf=-np.inf)
    starts = np.arange(length)
    if length > POINTS:  # the runs lengthen, as learning is quickest at first
        starts = np.unique((length * (np.arange(POINTS) / POINTS) ** 2).astype(int))
    sizes = np.diff(starts, append=length)
    x, values = (np.add.reduceat(a, starts, axis=-1) / sizes for a in (grid, values))
    centre, *ends = (sign * a for a in interquartile_mean(values))
    return Curve(x, Interval(centre, *ends[::sign]), np.isneginf(values).sum(axis=0))


def draw(
    arranged: Mapping[str, Sequence[Group]],
    x_column: str = "episode",
    metric: str = "discounted_return",
    scale: style.Scale = "auto",
    starts: int = 0,
) -> tuple[Figure, list[Sequence[object]]]:
    """The figure, and a table of what it shows. With `starts`, it has the flow's band too."""
    if starts and (metric != "discounted_return" or x_column == "cpu_seconds"):
        raise ValueError("--starts predicts the discounted return alone, and not by the CPU time")
    figure, panels = style.panels(len(arranged))
    colours = style.colours([group.label for groups in arranged.values() for group in groups])
    rows: list[Sequence[object]] = [
        ("panel", "group", x_column, metric, "95% low", "95% high", "seeds", "diverged")
    ]
    for axes, (title, groups) in zip(panels, arranged.items(), strict=True):
        curves = [curve(group, x_column, metric) for group in groups]
        for group, (x, interval, diverged) in zip(groups, curves, strict=True):
            label = group.caption() + group.caveat_on(metric)
            style.band(axes, x, interval, colours[group.label], label)
            points = zip(*(column.tolist() for column in (x, *interval, diverged)), strict=True)
            rows += [(title, group.label, *row[:-1], len(group.runs), row[-1]) for row in points]
            if starts and len(x):
                band = _draw_prediction(axes, group, x, x_column, starts, colours[group.label])
                name = f"{group.label} predicted 90% of seeds".strip()
                rows += [(title, name, *row, starts, 0) for row in zip(x, *band, strict=True)]
        if metric in ("discounted_return", "return"):
            _draw_optima(axes, groups, colours)
        style.choose_scale(axes, scale, metric)
        ends = [drawn.x[-1] for drawn in curves if len(drawn.x)]
        if ends and max(ends) > 10 * min(ends):  # or the quick learners would be squeezed out
            style.log_x_scale(axes)
        for group, drawn in zip(groups, curves, strict=True):
            _draw_divergence(axes, group, drawn, x_column, colours[group.label])
        axes.set(
            xlabel=X_LABELS.get(x_column, x_column.replace("_", " ")),
            ylabel=metric.replace("_", " "),
        )
        style.finish(axes, title)
    style.caption(figure)
    return figure, rows


def _draw_prediction(
    axes: Axes, group: Group, x: Array, x_column: str, starts: int, colour: Any
) -> list[Array]:
    """The seeds' own curves and the band that should hold them, which it returns as columns."""
    for run in group.runs:
        axes.plot(*run.series("discounted_return", x_column), color=colour, alpha=0.15, lw=0.5)
    run = group.runs[0]
    updates = np.interp(x, *run.series("update", x_column)) - 1  # its episodes come before it
    low, high = predicted_band(run, (run.args.learning_rate or 0) * updates, starts)
    axes.plot(x, low, ":", color=colour, label="predicted to hold 90% of the seeds")
    axes.plot(x, high, ":", color=colour)
    return [np.full_like(low, np.nan), low, high]


def _draw_optima(axes: Axes, groups: Sequence[Group], colours: Mapping[str, Any]) -> None:
    """In black if the groups share it."""
    optima = {}
    for group in groups:
        # Each seed has a best known yardstick on its own episodes.
        if yardsticks := sorted(filter(None, (run.yardstick_of_curve for run in group.runs))):
            optima[yardsticks[len(yardsticks) // 2]] = colours[group.label]
    for (optimum, _), colour in optima.items():
        axes.axhline(optimum, linestyle="--", linewidth=1, color=colour if len(optima) > 1 else "k")
    for name in dict.fromkeys(name for _, name in optima):
        axes.plot([], [], "k--", linewidth=1, label=name)


def _draw_divergence(axes: Axes, group: Group, drawn: Curve, x_column: str, colour: Any) -> None:
    """A cross on the x axis where each seed diverged, and the band where it has no end."""
    diverged = (run for run in group.runs if run.status == "diverged")
    ends = [run.series("update", x_column)[0][-1:].sum() for run in diverged]
    if not ends:
        return
    edge = axes.get_xaxis_transform()
    axes.plot(ends, np.zeros(len(ends)), "x", color=colour, transform=edge, clip_on=False)
    _, low, high = drawn.interval
    limits, is_open = axes.get_ylim(), np.isinf(low) | np.isinf(high)
    low, high = np.clip(low, *limits), np.clip(high, *limits)
    axes.fill_between(drawn.x, low, high, is_open.tolist(), color=colour, alpha=0.1, linewidth=0)
