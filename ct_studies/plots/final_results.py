"""Final results against a numeric flag, such as dt or the width, and their slope on request."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from ct_core import BadInputError, Result
from ct_core.support import flag, say
from ct_studies.intervals import Interval, interquartile_mean, log_slope
from ct_studies.plots import style
from ct_studies.plots.groups import Group, setting

# The figures of summary.json, and the sign that makes more of each one better.
SIGNS = {"return": 1, "score": 1, "cost_ratio": -1, "regret": -1, "train_seconds": -1}


def draw(
    arranged: Mapping[str, Sequence[Group]],
    x_flag: str,
    metric: str = "score",
    scale: style.Scale = "auto",
    fit: bool = False,
) -> tuple[Figure, list[Sequence[object]]]:
    """The figure, and a table of what it shows. A seed that diverged counts as the worst."""
    metric = "return" if metric == "discounted_return" else metric.replace("-", "_")
    if metric not in SIGNS:
        raise BadInputError(f"--metric {metric}: against a flag it is one of {', '.join(SIGNS)}")
    figure, panels = style.panels(len(arranged))
    colours = style.colours([group.label for groups in arranged.values() for group in groups])
    header = "panel", "group", x_flag, metric, "95% low", "95% high", "seeds", "diverged"
    rows: list[Sequence[object]] = [header + ("slope", "slope low", "slope high") * fit]
    for axes, (title, groups) in zip(panels, arranged.items(), strict=True):
        for group in groups:
            samples = _samples(group, x_flag, metric)
            x, sign = np.array(list(samples)), SIGNS[metric]
            each = [interquartile_mean(sign * np.array(values)) for values in samples.values()]
            centre, *ends = sign * np.array(each).T
            interval, label, slope = Interval(centre, *ends[::sign]), group.label or metric, []
            if fit:
                slope = [float(part) for part in _slope(x, centre, samples, metric)]
                ends_text = ", from {:.2f} to {:.2f}".format(*slope[1:])
                label += f" (slope {slope[0]:.2f}{ends_text * math.isfinite(slope[1])})"
                logs = np.log(np.abs(centre)).mean() + slope[0] * (np.log(x) - np.log(x).mean())
                axes.plot(x, np.sign(centre) * np.exp(logs), ":", color=colours[group.label])
            style.band(axes, x, interval, colours[group.label], label + group.caveat_on(metric))
            axes.plot(x, centre, "o", color=colours[group.label], markersize=3.5)
            for values, *point in zip(samples.values(), x, *interval, strict=True):
                counts = len(values), sum(map(math.isinf, values))
                rows.append((title, group.label, *map(float, point), *counts, *slope))
        low, high = axes.dataLim.intervalx
        if low > 0 and (fit or high >= 4 * low):
            style.log_x_scale(axes)
        low, high = axes.dataLim.intervaly
        style.choose_scale(
            axes, "log" if fit and scale == "auto" and low * high > 0 else scale, metric
        )
        axes.set(xlabel=x_flag.replace("_", " "), ylabel=f"final {metric.replace('_', ' ')}")
        style.finish(axes, title)
    style.caption(figure)
    return figure, rows


def _samples(group: Group, x_flag: str, metric: str) -> dict[float, list[float]]:
    """The seeds' figures at each value of the flag, in its order."""
    samples: dict[float, list[float]] = {}
    for run in group.runs:
        x = setting(run, x_flag)
        if isinstance(x, bool) or not isinstance(x, int | float) or not math.isfinite(x):
            raise BadInputError(f"--x {flag(x_flag)[2:]}: it is no finite number in {run.folder}")
        if run.status == "interrupted":
            say(f"Left out {run.folder}: it has not finished.")
        else:
            samples.setdefault(x, []).append(_figure(run, metric))
    if not samples:
        raise BadInputError(f"no run of {group.label or 'these'} has finished")
    return dict(sorted(samples.items()))


def _figure(run: Result, metric: str) -> float:
    summary: Mapping[str, object] = run.summary
    if run.status == "diverged":
        return -SIGNS[metric] * math.inf
    optimum, earned = run.summary["optimal_return"], run.summary["return"]
    regret = None if optimum is None or earned is None else optimum - earned
    if not isinstance(value := {**summary, "regret": regret}[metric], int | float):
        reasons = " ".join(run.summary["notes"])
        raise BadInputError(f"--metric {metric}: {run.folder} has none. {reasons}")
    return value


def _slope(
    x: np.ndarray, centres: np.ndarray, samples: Mapping[float, list[float]], metric: str
) -> Interval:
    is_one_sign = np.isfinite(centres).all() and ((centres > 0).all() or (centres < 0).all())
    if len(x) < 2 or x[0] <= 0 or not is_one_sign:
        raise BadInputError(
            f"--fit needs two or more positive values of --x in each group, and a {metric} that is "
            "finite and of one sign"
        )
    return log_slope(x.tolist(), list(samples.values()))
