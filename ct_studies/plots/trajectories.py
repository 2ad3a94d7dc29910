"""States and actions against time, under the learned policies and under the yardstick's."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import custom_envs
from ct_core import BadInputError, Result, load_policy
from ct_core.envs import Problem
from ct_core.support import say
from ct_studies.episodes import states_and_actions
from ct_studies.plots import lines
from ct_studies.plots.groups import Group
from ct_studies.plots.lines import MOST_SEEDS, Line
from custom_envs import Oracle, Policy
from custom_envs.rendering.pictures import broken_at_wraps

MOST_STATES = 6
MOST_ACTIONS = 3


class Yardsticks:
    """Each problem's oracle, solved once."""

    def __init__(self) -> None:
        self._known: dict[str, Oracle | None] = {}

    def of(self, run: Result, problem: Problem) -> Oracle | None:
        if (key := problem_key(run)) not in self._known:
            try:
                self._known[key] = oracle = custom_envs.optimal_control(problem.env, run.args.beta)
                if oracle.doubt is not None:
                    raise custom_envs.NoOracleError(oracle.doubt)
            except custom_envs.NoOracleError as error:
                self._known[key] = None
                say(f"No yardstick for {run.folder}: {error}.")
        return self._known[key]


def problem_key(run: Result) -> str:
    names = "env_id", "env_source", "env_keywords", "beta", "env_fingerprint"
    return str([run.config.get(name) for name in names])


def label_of(oracle: Oracle) -> str:
    names = {"exact": "exact optimum", "upper_bound": "policy of the upper bound"}
    return names.get(oracle.kind, "best known policy")


def draw(
    arranged: Mapping[str, Sequence[Group]], agent_file: Path | None = None
) -> tuple[Figure, list[Sequence[object]]]:
    """A column for each panel and a row for each coordinate. Each seed has a line of its own."""
    columns = {title: list(_lines(groups, agent_file)) for title, groups in arranged.items()}
    rows = {name: name for column in columns.values() for line in column for name in line.curves}
    if not rows:
        raise BadInputError("every seed has diverged, so there is no trajectory to draw")
    caption = "One episode of each policy, all on the same noise."
    figure, table = lines.draw(columns, rows, "time", caption)
    return figure, [("panel", "group", "seed", "coordinate", "time", "value"), *table]


def _lines(groups: Sequence[Group], agent_file: Path | None) -> Iterator[Line]:
    yardsticks = Yardsticks()
    drawn = set()
    for group in groups:
        if not (runs := [run for run in group.runs if run.status != "diverged"][:MOST_SEEDS]):
            continue
        policies: list[tuple[str, str, int | None, Policy]] = [
            (group.label, group.caption(), run.args.seed, load_policy(run.folder, agent_file))
            for run in runs
        ]
        problem = runs[0].problem()
        if problem_key(runs[0]) not in drawn and (oracle := yardsticks.of(runs[0], problem)):
            policies.append((label_of(oracle), label_of(oracle), None, oracle.policy))
        drawn.add(problem_key(runs[0]))
        for label, caption, seed, policy in policies:
            (states,), (actions,) = states_and_actions(problem, policy, 1)
            states = broken_at_wraps(states, problem.traits.periods)
            curves = dict(zip(problem.traits.state_names, states.T[:MOST_STATES], strict=False))
            for name, curve in zip(
                problem.traits.action_names, actions.T[:MOST_ACTIONS], strict=False
            ):
                curves[f"{name}, the action" if name in curves else name] = curve
            yield Line(
                label, caption, seed, np.arange(problem.steps, dtype=float) * problem.dt, curves
            )
