"""One run on both of its clocks: the time within an episode, and the gradient time."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import gymnasium as gym
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ct_core import BadInputError, Result, Snapshot
from ct_core.support import as_bad_input, say
from ct_studies.episodes import states_and_actions
from ct_studies.plots import style
from ct_studies.plots.cuts import cut_through
from ct_studies.plots.groups import Group
from ct_studies.plots.policies import POINTS, Slice
from ct_studies.prediction import gap, predicted_flow
from ct_theory import Flow
from custom_envs import DivergenceError
from custom_envs.checks import Array
from custom_envs.interfaces import is_plain

MOST_RUNS = 8
MOMENTS = 4  # the snapshots whose episodes are drawn
EPISODES = 2000
EPISODES_IF_SLOW = 20  # for an env that is stepped copy by copy
MOST_VALUES = 2**24  # that one snapshot's episodes hold
LEVELS = 0.05, 0.25, 0.5, 0.75, 0.95
PREDICTED: dict[str, Any] = {"color": "k", "linewidth": 0.9, "linestyle": "--"}

Row = Sequence[object]


def draw(arranged: Mapping[str, Sequence[Group]], line: Slice) -> tuple[Figure, list[Row]]:
    """The first seed of each group, one below the other."""
    runs = {
        ", ".join(filter(None, [title, group.label])): group.runs[0]
        for title, groups in arranged.items()
        for group in groups
    }
    if len(runs) > MOST_RUNS:
        raise BadInputError(f"{len(runs)} groups are above this figure's limit of {MOST_RUNS}")
    for run in runs.values():
        if not run.snapshots:
            raise BadInputError(f"{run.folder} has no snapshots: train with --snapshots 21")
    figure = Figure((9.6, 5.8 * len(runs)), dpi=130, layout="constrained")
    caption = (
        "Above, the state's distribution within an episode, at several moments of training. Below, "
        "the policy at those moments, and the return."
    )
    has_a_prediction = False
    rows: list[Row] = [("group", "seed", "update", "quantity", "x", "learned", "predicted")]
    parts = figure.subfigures(len(runs), squeeze=False)[:, 0]
    for part, (label, run) in zip(parts, runs.items(), strict=True):
        if label:
            part.suptitle(label, parse_math=False, fontsize=10)
        with as_bad_input(str(run.folder)):
            picture = _Picture(run, line)
            rows += [(label, run.args.seed, *row) for row in picture.draw(part)]
        has_a_prediction |= picture.flow is not None
    figure.set_label(caption + " Dashed lines are the flow's prediction." * has_a_prediction)
    return figure, rows


class _Picture:
    def __init__(self, run: Result, line: Slice) -> None:
        self._run = run
        self._line = line
        self._problem = problem = run.problem()
        line.check(problem)
        self._snapshots = _spread_out(run.snapshots)
        self._colours = colormaps["viridis"](np.linspace(0.05, 0.75, len(self._snapshots)))
        episodes = EPISODES if is_plain(problem.env) else EPISODES_IF_SLOW
        episodes = min(episodes, max(MOST_VALUES // problem.values_per_episode, 2))
        self._paths = [
            states_and_actions(problem, snapshot.policy, episodes)[0]
            for snapshot in self._snapshots
        ]
        self.flow: Flow | None = None
        try:
            flow = predicted_flow(run)
            self._gap = gap(run, problem, flow)
            self.flow = flow
        except (ValueError, DivergenceError) as error:
            say(f"No prediction for {run.folder}: {error}.")

    def draw(self, figure: SubFigure) -> Iterator[Row]:
        above, below = figure.subfigures(2, squeeze=False)[:, 0]
        laws = above.subplots(1, len(self._snapshots), sharey=True, squeeze=False)[0]
        for index, axes in enumerate(laws):
            yield from self._law(axes, index)
        state_name = self._problem.traits.state_names[self._line.coordinate]
        laws[0].set_ylabel(state_name, parse_math=False)
        left, right = below.subplots(1, 2)
        yield from self._policies(left)
        yield from self._returns(right)
        handles: list[Patch | Line2D] = [
            Patch(color="0.45", label="middle 50% of the episodes"),
            Patch(color="0.8", label="middle 90%"),
        ]
        if self.flow is not None:
            label = f"predicted by the flow, with a gap of {self._gap:.1%} in J"
            handles.append(Line2D([], [], label=label, **PREDICTED))
        below.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)

    def _law(self, axes: Axes, index: int) -> Iterator[Row]:
        snapshot = self._snapshots[index]
        colour = self._colours[index]
        coordinate = self._line.coordinate
        times = self._problem.dt * np.arange(self._problem.steps, dtype=float)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all have ended
            learned = np.nanquantile(self._paths[index][..., coordinate], LEVELS, axis=0)
        for low, high, opacity in ((0, 4, 0.25), (1, 3, 0.4)):
            axes.fill_between(times, learned[low], learned[high], color=colour, alpha=opacity, lw=0)
        axes.plot(times, learned[2], color=colour, linewidth=2)
        predicted = np.full_like(learned, np.nan)
        if self.flow is not None and snapshot.gradient_time is not None:
            laws = (self.flow.law(snapshot.gradient_time, t) for t in times)
            predicted = np.transpose([law.quantile(LEVELS, coordinate) for law in laws])
            axes.plot(times, predicted.T, **PREDICTED)
        axes.set_xlabel("time in the episode")
        axes.locator_params("x", nbins=3)
        style.finish(axes, _moment_of(snapshot), legend=False)
        for level, *pair in zip(LEVELS, learned, predicted, strict=True):
            yield from _rows(snapshot.update, f"{level:.0%} quantile", times, *pair)

    def _policies(self, axes: Axes) -> Iterator[Row]:
        line = self._line
        visited = np.concat(self._paths).reshape(-1, self._problem.sizes.state_dim)
        visited = visited[np.isfinite(visited).all(axis=1)]
        states = cut_through(visited, visited, line.coordinate, POINTS)
        x = states[:, line.coordinate]
        space = cast(gym.spaces.Box, self._problem.env.action_space)
        for snapshot, colour in zip(self._snapshots, self._colours, strict=True):
            actions = snapshot.policy(states, line.time)
            predicted = np.full_like(actions, np.nan)
            if self.flow is not None and snapshot.gradient_time is not None:
                predicted = self.flow.policy(snapshot.gradient_time)(states)
            pair = np.clip([actions, predicted], space.low, space.high)[..., line.component]
            axes.plot(x, pair[0], color=colour, linewidth=2.5)
            axes.plot(x, pair[1], **PREDICTED)
            yield from _rows(snapshot.update, "action", x, *pair)
        traits = self._problem.traits
        axes.set_xlabel(traits.state_names[line.coordinate])
        axes.set_ylabel(f"{traits.action_names[line.component]}, clipped")
        style.finish(axes, "The policy", legend=False)

    def _returns(self, axes: Axes) -> Iterator[Row]:
        rate = self._run.args.learning_rate
        updates, returns = self._run.series("discounted_return", "update")
        updates = updates - 1  # an update's episodes are played before it
        x = updates * (rate or 1)
        axes.plot(x, returns, color="0.7", linewidth=0.7)
        predicted = np.full_like(returns, np.nan)
        if self.flow is not None and len(x):
            predicted = self.flow.returns_at(x.clip(max=self.flow.gradient_times.max()))
            predicted[x > self.flow.gradient_times.max()] = np.nan
            axes.plot(x, predicted, **PREDICTED)
        for snapshot, colour in zip(self._snapshots, self._colours, strict=True):
            axes.axvline(snapshot.update * (rate or 1), color=colour, linewidth=1.5, zorder=0)
        axes.set(xlabel="gradient time" if rate else "update", ylabel="discounted return J")
        style.choose_scale(axes, "auto", "discounted_return")
        style.finish(axes, "The return of the training episodes", legend=False)
        for update, *point in zip(updates, x, returns, predicted, strict=True):
            yield int(update), "return", *point


def _spread_out(snapshots: list[Snapshot]) -> list[Snapshot]:
    """The first and the last, and between them more of the early ones, where learning is quick."""
    if len(snapshots) <= MOMENTS:
        return snapshots
    later = np.geomspace(1, len(snapshots) - 1, MOMENTS - 1).round().astype(int)
    return [snapshots[index] for index in (0, *later)]


def _moment_of(snapshot: Snapshot) -> str:
    if snapshot.gradient_time is None:
        return f"update {snapshot.update:,}"
    return f"gradient time {snapshot.gradient_time:.3g}"


def _rows(update: int, quantity: str, *columns: Array) -> Iterator[Row]:
    for point in zip(*(column.tolist() for column in columns), strict=True):
        yield update, quantity, *point
