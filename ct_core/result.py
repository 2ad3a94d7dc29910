"""One seed's run folder, as a notebook wants it."""

import contextlib
import math
import os
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from ct_core.envs import Problem, as_named, stored_problem, with_a_fresh_step
from ct_core.flags import CommonArgs
from ct_core.nets import StateFunction
from ct_core.scoring import Scorer
from ct_core.snapshot import Snapshot
from ct_core.storage import (
    FIRST_COLUMNS,
    RUN_FILES,
    SCORE_COLUMNS,
    YARDSTICKS,
    AgentSource,
    Blueprint,
    RunFolder,
    Status,
    Summary,
    as_it_was,
    blank_summary,
    env_keywords,
    load_function,
    load_network,
    module_of,
    own_tangent_kernel,
    read_scores,
    read_summary,
    states_in,
    stored_args,
)
from ct_core.support import BadInputError, evaluation_seed, say
from custom_envs import Evaluation, checks, episode_steps
from custom_envs.checks import Array
from custom_envs.rendering import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass
class Result:
    """One seed's run, as `train` and `load_run` give it. Each part is read when it is first used.

    Attributes:
        folder: The run folder.
        summary: Its summary.json: the status, the final return, the optimum and the score.
    """

    folder: Path
    summary: Summary
    agent: AgentSource = field(default=None, compare=False, repr=False)
    env_id: str | None = field(default=None, compare=False, repr=False)  # for `problem`

    def __getstate__(self) -> dict[str, Any]:
        """What was read is read again, and an agent's classes may not exist in another process."""
        agent = None if isinstance(self.agent, Blueprint) else self.agent
        return {
            "folder": self.folder,
            "summary": self.summary,
            "agent": agent,
            "env_id": self.env_id,
        }

    @cached_property
    def config(self) -> dict[str, Any]:
        """The flags, the env's keywords and the libraries' versions, from config.json."""
        config = self._files.read_json(self._files.config)
        return config | {"env_keywords": env_keywords(config)}

    @cached_property
    def args(self) -> CommonArgs:
        """The flags that every agent has. An agent's own ones are in `config`."""
        return stored_args(CommonArgs, self._files)

    @property
    def status(self) -> Status:
        """It is "interrupted" also for a run that is still training."""
        return self.summary["status"]

    @cached_property
    def curves(self) -> dict[str, Array]:
        """Each column of metrics.csv, with NaN where an update logged no such number."""
        summary = read_summary(self._files)
        concluded = summary is not None and summary["status"] != "interrupted"
        lines = self._files.read_metrics(None, last_may_be_torn=not concluded)
        header = lines[0].split(",") if lines else FIRST_COLUMNS
        cells = [[cell or "nan" for cell in line.split(",")] for line in lines[1:]]
        rows = np.array(cells, float).reshape(-1, len(header))
        episodes = int(rows[-1, 1]) if len(rows) else 0
        if concluded and summary and episodes != summary["episodes"]:
            raise BadInputError(
                f"{self._files.metrics} ends at episode {episodes}, and summary.json has "
                f"{summary['episodes']}"
            )
        return dict(zip(header, rows.T, strict=True))

    @cached_property
    def scores(self) -> dict[str, Array]:
        """Each column of scores.csv: the effort and the policy's result at some of the updates."""
        episodes = 0 if self.status == "interrupted" else self.summary["episodes"]
        rows = np.array(read_scores(self._files, episodes), float).reshape(-1, len(SCORE_COLUMNS))
        columns = dict(zip(SCORE_COLUMNS, rows.T, strict=True))
        if self.summary["return"] is not None:  # the last evaluation may have refuted the oracle
            if self.summary["score"] is None:
                columns["score"].fill(np.nan)
            if self.summary["optimal_return"] is None:
                columns["cost_ratio"].fill(np.nan)
        return columns

    def series(self, metric: str, x: str = "episode") -> tuple[Array, Array]:
        """The x and the metric of the updates that have it.

        Either may be a column of `curves`. The metric may also be "score", "cost_ratio" or
        "return", from `scores`, and x may be "step" or "cpu_seconds".
        """
        updates, values = self._by_update(metric)
        known_updates, known_x = self._by_update(x)
        if not len(known_x):
            return known_x, known_x
        is_known = updates <= known_updates[-1]
        return np.interp(updates[is_known], [0, *known_updates], [0, *known_x]), values[is_known]

    @property
    def yardstick_of_curve(self) -> tuple[float, str] | None:
        """What its `discounted_return` should approach, and which kind of yardstick that is.

        A continuing problem has none, as its training episodes stop at T and its optimum does not.
        """
        optimum = self.summary["optimal_return"]
        kind = self.summary["oracle_kind"]
        if optimum is None or kind is None or self.config["env_keywords"]["continuing"]:
            return None
        return optimum, YARDSTICKS[kind]

    @cached_property
    def policy(self) -> StateFunction:
        """The actor as policy(s, t): (N, d) states -> (N, m) actions, before the env's clip."""
        return load_function("actor", self.folder, self.agent)

    @cached_property
    def critic(self) -> StateFunction:
        """The critic as critic(s, t): (N, d) states -> (N,) values."""
        return load_function("critic", self.folder, self.agent)

    @cached_property
    def snapshots(self) -> list[Snapshot]:
        """The actor along the way, in order. It is empty unless the run had `--snapshots`."""
        rate = self.args.learning_rate
        return [
            Snapshot(self.folder, update, None if rate is None else rate * update, self.agent)
            for update in self._files.snapshot_updates()
        ]

    def tangent_kernel(
        self, x: ArrayLike, y: ArrayLike, t: float = 0.0, *, by_action: bool = False
    ) -> Array:
        """The actor's own kernel between the states x (N, d) and y (M, d), at the time `t`.

        It is grad pi(x).grad pi(y), with the gradients in all the weights that train. The result is
        the (N, M) mean over the actions, or with `by_action` (N, M, m, m) for each pair of them.
        """
        return own_tangent_kernel(self.folder, self.agent, None, x, y, t, by_action)

    @cached_property
    def model(self) -> Any:
        """A model-based run's dynamics: `drift(s)`, `control_matrix(s)` and the matrix `sigma`."""
        return self.network("model")

    @cached_property
    def flow_rule(self) -> Any:
        """The `FLOW` of the run's agent file, for `learning_flow`, or None if it has none."""
        return getattr(module_of(self.folder, self.config["agent"], self.agent), "FLOW", None)

    def network(self, name: str) -> nn.Module:
        """Any of the run's networks, as a torch module with its stored weights."""
        return load_network(name, self.folder, self.agent)[0]

    @cached_property
    def state(self) -> dict[str, Any]:
        """The stored state of each network and of all else that the run kept, by name."""
        return dict(as_it_was(states_in(self._files.read_checkpoint())))

    def make_env(self, *, env_id: str | None = None, **changes: Any) -> gym.Env[Any, Any]:
        """The env that it trained on, with any of its keywords changed.

        Another library's env has no noise added, unless `exp_noise` is given. The file or the
        module in the run's --env-id is run only if you have named it before, and only if it is
        unchanged. Naming it as `env_id` uses it as it is now.
        """
        return self.problem(env_id).changed(changes).env

    def evaluate(
        self,
        *,
        episodes: int = 1000,
        seed: int | None = None,
        beta: float | None = None,
        env_id: str | None = None,
        **changes: Any,
    ) -> Evaluation:
        """The policy's returns in `make_env(**changes)`: their `mean` and its `standard_error`.

        They are estimated as the final score's are, and on its noise. `beta` is the run's own
        unless it is given.
        """
        seed = evaluation_seed(self.args.seed) if seed is None else seed
        checks.integer("episodes", episodes, 1)
        problem = self.problem(env_id).changed(changes, beta)
        with contextlib.closing(problem.env):
            return Scorer(problem, episodes).evaluate(self.policy, seed)

    def plot(
        self, metric: str = "discounted_return", x: str = "episode", axes: "Axes | None" = None
    ) -> Any:
        """Draw a `series` on `axes`, or on a new pyplot figure. Returns the figure."""
        require("plot()", "matplotlib")
        from matplotlib import pyplot

        points = self.series(metric, x)
        axes = axes or pyplot.subplots(layout="constrained")[1]
        axes.plot(*points, label=f"seed {self.args.seed}")
        if metric == "discounted_return" and (yardstick := self.yardstick_of_curve) is not None:
            optimum, name = yardstick
            is_new = name not in axes.get_legend_handles_labels()[1]
            axes.axhline(optimum, linestyle="--", color="k", label=name if is_new else None)
        axes.set_xlabel(x.replace("_", " "), parse_math=False)
        axes.set_ylabel(metric.replace("_", " "), parse_math=False)
        axes.legend()
        return axes.figure

    def problem(self, env_id: str | None = None) -> Problem:
        """The problem that it trained on, or that of `env_id` as it is now. Its env is closed."""
        env_id = env_id or self.env_id
        args = self.args if env_id is None else with_a_fresh_step(as_named(self.args, env_id))
        problem = stored_problem(args, self.folder)
        problem.env.close()
        return problem

    def _by_update(self, name: str) -> tuple[Array, Array]:
        """The updates that have this number, and its values. A column of the agent's own wins."""
        table = self.curves
        if name not in table:
            table = {**table, "step": self._steps()} if name == "step" else self.scores
        values = table.get(name, np.full_like(table["update"], np.nan))
        if not (known := ~np.isnan(values)).any() and len(self.curves["update"]):
            if self.status != "finished" and name in SCORE_COLUMNS:
                return np.empty(0), np.empty(0)
            columns = {**self.scores, **self.curves}
            logged = [key for key, column in columns.items() if not np.isnan(column).all()]
            missing = "--learning-rate" if name == "gradient_time" else f"curve {name!r}"
            raise BadInputError(f"{self.folder} has no {missing}; it has {', '.join(logged)}")
        return table["update"][known], values[known]

    def _steps(self) -> Array:
        """The env's steps up to each update. An episode of no logged length was a whole one."""
        keywords = self.config["env_keywords"]
        episodes = np.diff(self.curves["episode"], prepend=0)
        whole = math.nan
        if keywords.get("T") and keywords.get("dt"):
            limit = max(keywords.get("max_episode_steps") or 0, 0) or math.inf
            whole = min(episode_steps(keywords["T"], keywords["dt"]), limit)
        lengths = self.curves.get("episodic_length", np.full_like(episodes, np.nan))
        return np.asarray(np.cumsum(episodes * np.where(np.isnan(lengths), whole, lengths)).round())

    @property
    def _files(self) -> RunFolder:
        return RunFolder(Path(self.folder))


def load_run(folder: str | PathLike[str], agent_file: str | PathLike[str] | None = None) -> Result:
    """The run in one seed's folder, finished or not.

    `agent_file` is needed only for the networks of an agent that is not built in. It is imported
    when they are first used.
    """
    files = RunFolder(Path(folder).expanduser())
    if not files.config.exists() and any(files.path.glob("*/**/config.json")):
        raise BadInputError(f"{folder} holds run folders, and is none itself: use load_runs")
    args = stored_args(CommonArgs, files)
    if (summary := read_summary(files)) is None:
        summary = blank_summary(args.seed, "interrupted", 0, math.nan)
        summary["notes"].append("It has no summary.json: it is still training, or was killed.")
        with contextlib.suppress(BadInputError):  # `curves` reports that
            summary["episodes"] = int(Result(files.path, summary).curves["episode"][-1:].sum())
    result = Result(files.path, summary, agent_file)
    result.args = args
    return result


def load_runs(
    *folders: str | PathLike[str],
    agent_file: str | PathLike[str] | None = None,
    with_curves: bool = False,
) -> list[Result]:
    """The runs in `folders`, or at any depth below them, each once.

    A run that cannot be read is an error if it was named, and is reported and left out if it was
    found. With `with_curves`, that holds for its CSV files too. Any other folder that is found
    with files in it, such as another library's log, is reported as well.
    """
    if not folders:
        raise BadInputError("name at least one run folder")
    runs: dict[Path, Result] = {}
    for path in (Path(folder).expanduser() for folder in folders):
        if not path.is_dir():
            raise BadInputError(f"{path} is not a folder")
        named = any((path / name).exists() for name in RUN_FILES)
        found = []
        candidates, strangers = ([path], []) if named else _search(path)
        for folder in strangers:
            say(f"Left out {folder}: it is not a run folder{_hint(folder)}.")
        for folder in candidates:
            try:
                run = load_run(folder, agent_file)
                if with_curves:
                    _ = run.curves, run.scores
            except BadInputError as error:
                if named:
                    raise
                say(f"Left out {folder}: {error}")
            else:
                found.append(run)
        if not found:
            raise BadInputError(f"{path} holds no run folder that can be read")
        for run in sorted(found, key=lambda run: (run.folder.parent, run.args.seed)):
            runs.setdefault(run.folder.resolve(), run)
    return list(runs.values())


def _search(top: Path) -> tuple[list[Path], list[Path]]:
    """The folders below `top` with a run's files, and the highest ones with only other files."""
    walked = {Path(folder): files for folder, _, files in os.walk(top)}
    runs = {folder for folder, files in walked.items() if not set(RUN_FILES).isdisjoint(files)}
    above = {top, *(parent for run in runs for parent in run.parents)}
    strangers = set()
    for folder in (folder for folder, files in walked.items() if files and folder not in above):
        highest = next(f for f in (folder, *folder.parents) if f.parent in above)
        is_plumbing = highest.name == "slurm" or highest.name.startswith(".")
        if highest not in runs and not is_plumbing:
            strangers.add(highest)
    return sorted(runs), sorted(strangers)


def _hint(folder: Path) -> str:
    is_foreign_log = any(any(folder.rglob(name)) for name in ("*tfevents*", "*monitor.csv"))
    return " (ct_core.sb3.RecordRun or ct_core.Recorder would make one)" * is_foreign_log
