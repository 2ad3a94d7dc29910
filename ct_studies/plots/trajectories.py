"""States and actions against time, under the learned policies and under the yardstick's."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

import custom_envs
from ct_core import BadInputError, Result, load_policy
from ct_core.envs import Problem
from ct_core.support import say
from ct_studies.episodes import states_and_actions
from ct_studies.plots import lines
from ct_studies.plots.groups import Group
from ct_studies.plots.lines import MOST_SEEDS, Line
from custom_envs import Oracle, Policy
from custom_envs.checks import Array
from custom_envs.interfaces import plain_env, vector_replay_of
from custom_envs.rendering.pictures import broken_at_wraps
from custom_envs.sde import OF_REAL_PLANTS, Limits, Memory, Sensors, names_of

MOST_STATES = 6
MOST_ACTIONS = 3
READINGS = {"linestyle": "", "marker": ".", "markersize": 3}
SETPOINTS = {"color": "0.4", "linestyle": "-."}
LIMITS = {"color": "tab:red", "linestyle": ":"}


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
        times = np.arange(problem.steps, dtype=float) * problem.dt
        for label, caption, seed, policy in policies:
            line = Line(label, caption, seed, times, {})
            if problem.traits.features & OF_REAL_PLANTS:
                yield from _of_a_real_plant(problem, policy, line)
                continue
            (states,), (actions,) = states_and_actions(problem, policy, 1)
            states = broken_at_wraps(states, problem.traits.periods)
            yield line._replace(
                curves=_curves(problem, problem.traits.state_names, states, actions)
            )


def _curves(
    problem: Problem, names: Sequence[str], states: Array, actions: Array
) -> dict[str, Array]:
    curves = dict(zip(names, states.T[:MOST_STATES], strict=False))
    for name, curve in zip(problem.traits.action_names, actions.T[:MOST_ACTIONS], strict=False):
        curves[f"{name}, the action" if name in curves else name] = curve
    return curves


def _of_a_real_plant(problem: Problem, policy: Policy, line: Line) -> Iterator[Line]:
    """The true states and the actions. A learned policy adds its readings, setpoints and limits."""
    simulator = plain_env(problem.env).simulator
    system = simulator.system
    replay = vector_replay_of(problem.env, [0])
    true_states, observations, actions = [], [], []

    def watched(seen: Array, time: float) -> ArrayLike:
        true_states.append(replay.info["state"][0])
        return policy(seen, time)

    with contextlib.suppress(custom_envs.DivergenceError):
        for move in replay.play(watched):
            observations.append(move.states[0])
            actions.append(replay.info.get("action", system.clipped(move.actions))[0])
    line = line._replace(x=line.x[: len(actions)])
    names = names_of("state", system.state_names, system.state_dim)
    states = broken_at_wraps(np.array(true_states)[: len(actions)], system.periods)
    yield line._replace(curves=_curves(problem, names, states, np.array(actions)))
    if line.seed is None:
        return

    memory = simulator.part(Memory)
    labels = (memory.inner if memory else simulator).labels
    seen = list(zip(labels, np.transpose(observations), strict=False))
    count = len(seen) - system.setpoint_count
    readings, setpoints = dict(seen[:count][:MOST_STATES]), dict(seen[count:])
    if len(setpoints) == count:  # then each is drawn with its sensor
        setpoints = dict(zip(readings, setpoints.values(), strict=False))
    if simulator.part(Sensors):
        label = f"{line.label} readings".strip()
        yield line._replace(caption=label, curves=readings, look=READINGS)
    yield Line("setpoint", "setpoint", None, line.x, setpoints, SETPOINTS)
    limits = simulator.part(Limits)
    for ends in (limits.low, limits.high) if limits else ():
        pairs = zip(names, ends[:MOST_STATES], strict=False)
        levels = {name: np.full(len(line.x), end) for name, end in pairs if np.isfinite(end)}
        yield Line("limit", "limit", None, line.x, levels, LIMITS)
