"""The leaderboard's figure: each agent's score against its CPU time, and against its episodes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from ct_core import Result
from ct_studies.intervals import Interval, median
from ct_studies.leaderboard.standings import EFFORTS, Standing, by_problem
from ct_studies.plots import style
from custom_envs.checks import Array

COLUMNS = 6


def draw(standings: Sequence[Standing], title: str) -> Figure:
    """A curve keeps its last score, as a dotted line, once its runs have ended."""
    problems = by_problem(standings)
    columns = min(len(problems), COLUMNS)
    rows = -(-len(problems) // columns)
    figure = Figure((max(2.3 * columns, 7), 4.1 * rows + 1.2), dpi=110, layout="constrained")
    colours, lines = style.colours([standing.agent for standing in standings]), {}
    for part, (x, unit) in zip(
        figure.subfigures(2, 1, squeeze=False).flat, EFFORTS.items(), strict=True
    ):
        part.supxlabel(unit.replace("CPU s", "CPU seconds"), fontsize=10)
        for index, (problem, own) in enumerate(problems.items()):
            axes = part.add_subplot(rows, columns, index + 1, xscale="log")
            curves = {s.agent: _curve(s.runs, x) for s in own if s.figures() is not None}
            end = max((grid[-1] for grid, _ in curves.values()), default=1)
            for agent, (grid, interval) in curves.items():
                style.band(axes, grid, interval, colours[agent], agent)
                lines[agent] = axes.lines[-1]
                axes.plot([grid[-1], end], [interval.centre[-1]] * 2, ":", color=colours[agent])
            axes.set(ylim=(style.LOWEST_SCORE, 1.1), ylabel="score" * (index % columns == 0))
            axes.tick_params(labelsize=8, labelleft=index % columns == 0)
            style.finish(axes, problem, legend=False)
    figure.suptitle(title, fontsize=10, parse_math=False)
    if lines:
        legend = figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _curve(runs: Sequence[Result], x: str) -> tuple[Array, Interval]:
    """The median over the seeds of the last score that each had by then."""
    series = [run.series("score", x) for run in runs]
    known = [xs for xs, _ in series if len(xs)] or [np.ones(1)]
    grid = np.geomspace(max(max(xs[0] for xs in known), 1e-3), max(xs[-1] for xs in known), 80)
    values = np.full((len(runs), len(grid)), -np.inf)
    for row, run, (xs, scores) in zip(values, runs, series, strict=True):
        if len(xs):
            after = -np.inf if run.status == "diverged" else scores[-1]
            row[:] = np.interp(grid, xs, scores.clip(min=-1e3), right=after)
    return grid, Interval(*np.array([median(column) for column in values.clip(min=-1e3).T]).T)
