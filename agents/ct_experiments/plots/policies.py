"""Learned policies and values beside the optimal ones, along one coordinate of the state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

import custom_envs
from ct_core import load_critic, load_policy
from ct_core.envs import Problem, make_problem
from ct_core.support import as_bad_input, say
from ct_experiments.intervals import interquartile_mean
from ct_experiments.plots import style
from ct_experiments.plots.groups import Group
from custom_envs import Oracle, Policy, checks
from custom_envs.checks import Array

POINTS = 201


@dataclass(frozen=True)
class Slice:
    """A line through the origin of the state space, at one time."""

    coordinate: int = 0
    component: int = 0  # of the action
    time: float = 0.0

    def states(self, problem: Problem, policy: Policy) -> Array:
        """The line, over the range in which `policy` keeps the state."""
        d, m = problem.sizes
        checks.integer("--coordinate", self.coordinate, 0, d - 1)
        checks.integer("--component", self.component, 0, m - 1)
        if not 0 <= self.time < problem.steps * problem.dt:
            raise ValueError(
                f"--time must be in [0, {problem.steps * problem.dt:g}), got {self.time}"
            )
        visited = []

        def watched(s: Array, t: float) -> Any:
            visited.append(s[:, self.coordinate])
            return policy(s, t)

        custom_envs.evaluate_policy(problem.env, watched, episodes=100)
        low, high = np.quantile(np.concat(visited), [0.001, 0.999])
        margin = 0.15 * (high - low) or 1.0
        space = problem.env.observation_space
        assert isinstance(space, gym.spaces.Box)
        ends = np.clip(
            [low - margin, high + margin], space.low[self.coordinate], space.high[self.coordinate]
        )
        return np.outer(np.linspace(ends[0], ends[1], POINTS), np.eye(d)[self.coordinate])


def draw(
    arranged: Mapping[str, Sequence[Group]], line: Slice, agent_file: Path | None = None
) -> tuple[Figure, list[Sequence[object]]]:
    """The figure, and a table of what it shows. Diverged seeds are counted, and have no curve."""
    figure, panels = style.panels(2 * len(arranged), columns=2)
    colours = style.colours([group.label for groups in arranged.values() for group in groups])
    rows: list[Sequence[object]] = [
        ("panel", "group", "function", "state", "learned", "95% low", "95% high", "optimal")
    ]
    oracles: dict[str, Oracle | None] = {}
    dimension = 1
    for index, (title, groups) in enumerate(arranged.items()):
        pair, problems = panels[2 * index : 2 * index + 2], set(map(_problem_key, groups))
        drawn = set()
        for group in groups:
            colour, key = colours[group.label], _problem_key(group)
            folders = [run.folder for run in group.runs if run.status != "diverged"]
            if not folders:
                pair[0].plot([], [], color=colour, label=group.caption())
                continue
            states, learned, optimal = _curves(group, folders, line, agent_file, oracles)
            x, dimension = states[:, line.coordinate], max(dimension, states.shape[1])
            for axes, name, curves, best in zip(
                pair, ("action", "value"), learned, optimal, strict=True
            ):
                interval = interquartile_mean(curves)
                style.band(axes, x, interval, colour, group.caption())
                if key not in drawn:
                    axes.plot(
                        x, best, "--", color=colour if len(problems) > 1 else "k", linewidth=1
                    )
                points = zip(*(column.tolist() for column in (x, *interval, best)), strict=True)
                rows += [(title, group.label, name, *point) for point in points]
            drawn.add(key)
        for exact in {oracle.exact for key in drawn if (oracle := oracles[key])}:
            pair[0].plot(
                [], [], "k--", linewidth=1, label="optimal" if exact else "optimal without the clip"
            )
        for axes, name in zip(pair, (f"action {line.component}, clipped", "value"), strict=True):
            axes.set(xlabel=f"state {line.coordinate}", ylabel=name)
            style.finish(axes, title, legend=axes is pair[0])
    others = ", with the other coordinates at 0" * (dimension > 1)
    figure.suptitle(
        f"At t = {line.time:g}{others}. Interquartile mean, with a 95% bootstrap band",
        fontsize=9,
        color="0.3",
    )
    return figure, rows


def _problem_key(group: Group) -> str:
    config = group.runs[0].config
    return str([config.get(name) for name in ("env_id", "env_keywords", "beta")])


def _curves(
    group: Group,
    folders: Sequence[Path],
    line: Slice,
    agent_file: Path | None,
    oracles: dict[str, Oracle | None],
) -> tuple[Array, Array, Array]:
    """The states, the (2, seeds, points) learned actions and values, and the optimal ones."""
    args, key = group.runs[0].args, _problem_key(group)
    policies = [load_policy(folder, agent_file) for folder in folders]
    with as_bad_input(str(folders[0])):
        problem = make_problem(args)
        if key not in oracles:
            try:
                oracles[key] = solved = custom_envs.optimal_control(problem.env, args.beta)
                if solved.doubt is not None:
                    raise custom_envs.NoOracleError(solved.doubt)
            except custom_envs.NoOracleError as error:
                oracles[key] = None
                say(f"No optimal curve for {folders[0]}: {error}.")
        oracle = oracles[key]
        states = line.states(problem, oracle.policy if oracle else policies[0])

    space = problem.env.action_space
    assert isinstance(space, gym.spaces.Box)
    actions = [policy(states, line.time).clip(space.low, space.high) for policy in policies]
    values = [load_critic(folder, agent_file)(states, line.time) for folder in folders]
    optimal = np.full((2, POINTS), np.nan)
    if oracle is not None:
        known = ((states >= oracle.state_range[0]) & (states <= oracle.state_range[1])).all(axis=1)
        optimal[0, known] = oracle.policy(states[known], line.time)[:, line.component]
        optimal[1, known] = oracle.value(states[known], line.time)
    return states, np.array([np.array(actions)[..., line.component], values]), optimal
