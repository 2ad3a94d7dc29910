"""Learned policies and values beside the optimal ones, along one coordinate of the state."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

from ct_core import load_critic, load_policy
from ct_core.envs import Problem
from ct_core.nets import StateFunction
from ct_core.storage import RunFolder
from ct_core.support import as_bad_input
from ct_studies.episodes import check_time, played_steps, states_and_actions
from ct_studies.intervals import interquartile_mean
from ct_studies.plots import style
from ct_studies.plots.cuts import cut_through
from ct_studies.plots.groups import Group
from ct_studies.plots.trajectories import Yardsticks, label_of, problem_key
from custom_envs import Oracle, Policy, checks
from custom_envs.checks import Array
from custom_envs.sde import HIDING, MEMORY, refuse_unsupported

POINTS = 201
EPISODES = 64  # that show which states are visited


@dataclass(frozen=True)
class Slice:
    """A line through a state that is usual at one time."""

    coordinate: int = 0
    component: int = 0  # of the action
    time: float = 0.0

    def check(self, problem: Problem) -> None:
        """Raise a ValueError that names the first flag out of its range."""
        # A line along one coordinate means nothing where the others are its own past.
        refuse_unsupported(problem.traits.features & (HIDING | {MEMORY}), set(), "this figure")
        d, m = problem.sizes
        checks.integer("--coordinate", self.coordinate, 0, d - 1)
        checks.integer("--component", self.component, 0, m - 1)
        check_time(problem, self.time)

    def states(self, problem: Problem, policy: Policy) -> Array:
        """The line, over the range in which `policy` keeps the state."""
        paths = states_and_actions(problem, policy, EPISODES)[0]
        is_played = played_steps(paths)
        reached = np.flatnonzero(is_played.any(axis=0))
        step = min(round(self.time / problem.dt), reached[-1])
        anchors = paths[is_played[:, step], step]
        return cut_through(paths[is_played], anchors, self.coordinate, POINTS)


def draw(
    arranged: Mapping[str, Sequence[Group]], line: Slice, agent_file: Path | None = None
) -> tuple[Figure, list[Sequence[object]]]:
    """The figure, and a table of what it shows. Diverged seeds are counted, and have no curve."""
    figure, panels = style.panels(2 * len(arranged), columns=2)
    colours = style.colours([group.label for groups in arranged.values() for group in groups])
    rows: list[Sequence[object]] = [
        ("panel", "group", "function", "state", "learned", "95% low", "95% high", "optimal")
    ]
    yardsticks, dimension = Yardsticks(), 1
    for index, (title, groups) in enumerate(arranged.items()):
        pair, problems = panels[2 * index : 2 * index + 2], {problem_key(g.runs[0]) for g in groups}
        drawn: dict[str, Oracle | None] = {}
        state_name = f"state {line.coordinate}"
        action_name = f"action {line.component}"
        for group in groups:
            colour, key = colours[group.label], problem_key(group.runs[0])
            if not (runs := [run for run in group.runs if run.status != "diverged"]):
                pair[0].plot([], [], color=colour, label=group.caption())
                continue
            with as_bad_input(str(runs[0].folder)):
                problem = runs[0].problem()
                line.check(problem)
            policies = [load_policy(run.folder, agent_file) for run in runs]
            oracle = yardsticks.of(runs[0], problem)
            with as_bad_input(str(runs[0].folder)):
                states = line.states(problem, oracle.policy if oracle else policies[0])
            state_name = problem.traits.state_names[line.coordinate]
            action_name = problem.traits.action_names[line.component]
            critics = [_critic_of(run.folder, agent_file) for run in runs]
            learned, optimal = _curves(problem, states, line, policies, critics, oracle)
            x, dimension = states[:, line.coordinate], max(dimension, states.shape[1])
            strategies = _strategies(problem, policies)
            for number, seeds in enumerate(strategies):
                which = (
                    f"strategy {number + 1} ({len(seeds)} of them)" if len(strategies) > 1 else ""
                )
                for axes, name, curves, best in zip(
                    pair, ("action", "value"), learned, optimal, strict=True
                ):
                    interval = interquartile_mean(curves[seeds])
                    style.band(
                        axes, x, interval, colour, ": ".join(filter(None, [group.caption(), which]))
                    )
                    axes.lines[-1].set_linestyle(("-", ":", "-.")[number % 3])
                    if key not in drawn:
                        axes.plot(
                            x, best, "--", color=colour if len(problems) > 1 else "k", linewidth=1
                        )
                    points = zip(*(column.tolist() for column in (x, *interval, best)), strict=True)
                    label = ", ".join(filter(None, [group.label, which]))
                    rows += [(title, label, name, *point) for point in points]
                drawn[key] = oracle
        for label in {label_of(oracle) for oracle in drawn.values() if oracle}:
            pair[0].plot([], [], "k--", linewidth=1, label=label)
        for axes, name in zip(pair, (f"{action_name}, clipped", "value"), strict=True):
            axes.set(xlabel=state_name, ylabel=name)
            style.finish(axes, title, legend=axes is pair[0])
    others = ", with the other coordinates as in a usual state of that time" * (dimension > 1)
    style.caption(figure, f"At t = {line.time:g}{others}. ")
    return figure, rows


def _critic_of(folder: Path, agent_file: Path | None) -> StateFunction:
    """It is NaN for a run that has no value v(s, t), so only the optimal one is drawn."""
    if "critic" in RunFolder(folder).read_checkpoint(of_kept=())["roles"]:
        return load_critic(folder, agent_file)
    return lambda states, _: np.full(np.shape(states)[0], np.nan)


def _strategies(problem: Problem, policies: Sequence[Policy]) -> list[list[int]]:
    """The policies, sorted into those that act alike on the same noise.

    One seed may swing up to the left and another to the right, and their mean would do neither.
    """
    if len(policies) == 1:
        return [[0]]
    played = (states_and_actions(problem, policy, 4)[1] for policy in policies)
    actions = [np.nan_to_num(own - problem.traits.u_nominal).ravel() for own in played]
    strategies: list[list[int]] = []
    for index, own in enumerate(actions):
        alike = [seeds for seeds in strategies if own @ actions[seeds[0]] >= 0]
        if alike:
            alike[0].append(index)
        else:
            strategies.append([index])
    return strategies


def _curves(
    problem: Problem,
    states: Array,
    line: Slice,
    policies: Sequence[StateFunction],
    critics: Sequence[StateFunction],
    oracle: Oracle | None,
) -> tuple[Array, Array]:
    """The (2, seeds, points) learned actions and values, and the (2, points) of the yardstick."""
    space = problem.env.action_space
    assert isinstance(space, gym.spaces.Box)
    actions = [policy(states, line.time).clip(space.low, space.high) for policy in policies]
    values = [critic(states, line.time) for critic in critics]
    optimal = np.full((2, POINTS), np.nan)
    if oracle is not None:
        known = ((states >= oracle.state_range[0]) & (states <= oracle.state_range[1])).all(axis=1)
        optimal[0, known] = oracle.policy(states[known], line.time)[:, line.component]
        with contextlib.suppress(ValueError):  # it has no value function, or none so far out
            optimal[1, known] = oracle.value(states[known], line.time)
    return np.array([np.array(actions)[..., line.component], values]), optimal
