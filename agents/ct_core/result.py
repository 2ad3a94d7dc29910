"""One seed's run folder, as a notebook wants it."""

import contextlib
import math
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np
from torch import nn

from ct_core.envs import make_problem
from ct_core.flags import CommonArgs
from ct_core.nets import StateFunction
from ct_core.storage import (
    FIRST_COLUMNS,
    RUN_FILES,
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
    read_summary,
    states_in,
    stored_args,
)
from ct_core.support import BadInputError, evaluation_seed, say
from custom_envs import Evaluation, evaluate_policy
from custom_envs.checks import Array
from custom_envs.rendering import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _FolderAndSummary(NamedTuple):
    folder: Path
    summary: Summary


class Result(_FolderAndSummary):
    """One seed's run, as `train` and `load_run` give it. Each part is read when it is first used.

    Attributes:
        folder: The run folder.
        summary: Its summary.json: the status, the final return, the optimum and the score.
    """

    agent: AgentSource = None

    def __getstate__(self) -> dict[str, Any]:
        """What was read is read again, and an agent's classes may not exist in another process."""
        return {} if isinstance(self.agent, Blueprint) else {"agent": self.agent}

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

    @property
    def yardstick_of_curve(self) -> tuple[float, str] | None:
        """What its `discounted_return` should approach, and which kind of yardstick that is.

        A continuing problem has none, as its training episodes stop at T and its optimum does not.
        """
        optimum, kind = self.summary["optimal_return"], self.summary["oracle_kind"]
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
    def model(self) -> Any:
        """A model-based run's dynamics: `drift(s)`, `control_matrix(s)` and the matrix `sigma`."""
        return self.network("model")

    def network(self, name: str) -> nn.Module:
        """Any of the run's networks, as a torch module with its stored weights."""
        return load_network(name, self.folder, self.agent)[0]

    @cached_property
    def state(self) -> dict[str, Any]:
        """The stored state of each network and of all else that the run kept, by name."""
        return dict(as_it_was(states_in(self._files.read_checkpoint())))

    def make_env(self, **changes: Any) -> gym.Env[Any, Any]:
        """The env that it trained on, with any of its keywords changed.

        This imports the file or the module in the run's --env-id, if it names one.
        """
        problem = make_problem(self.args)
        problem.env.close()
        return gym.make(problem.spec, **problem.given_keywords | changes)

    def evaluate(
        self,
        *,
        episodes: int = 1000,
        seed: int | None = None,
        beta: float | None = None,
        **changes: Any,
    ) -> Evaluation:
        """The policy's returns in `make_env(**changes)`: their `mean` and its `standard_error`.

        `beta` is the run's own unless it is given, and the noise is that of its final score.
        """
        seed = evaluation_seed(self.args.seed) if seed is None else seed
        beta = self.args.beta if beta is None else beta
        with contextlib.closing(self.make_env(**changes)) as env:
            return evaluate_policy(env, self.policy, beta, episodes, seed)

    def plot(
        self, metric: str = "discounted_return", x: str = "episode", axes: "Axes | None" = None
    ) -> Any:
        """Draw one of `curves` on `axes`, or on a new pyplot figure. Returns the figure."""
        require("plot()", "matplotlib")
        from matplotlib import pyplot

        for name in (name for name in (metric, x) if name not in self.curves):
            raise BadInputError(f"there is no curve {name!r}; there are {', '.join(self.curves)}")
        axes = axes or pyplot.subplots(layout="constrained")[1]
        known = ~np.isnan(self.curves[metric])
        axes.plot(self.curves[x][known], self.curves[metric][known], label=f"seed {self.args.seed}")
        if metric == "discounted_return" and (yardstick := self.yardstick_of_curve) is not None:
            optimum, name = yardstick
            is_new = name not in axes.get_legend_handles_labels()[1]
            axes.axhline(optimum, linestyle="--", color="k", label=name if is_new else None)
        axes.set_xlabel(x.replace("_", " "), parse_math=False)
        axes.set_ylabel(metric.replace("_", " "), parse_math=False)
        axes.legend()
        return axes.figure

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
    result = Result(files.path, summary)
    result.agent, result.args = agent_file, args
    return result


def load_runs(
    *folders: str | PathLike[str],
    agent_file: str | PathLike[str] | None = None,
    with_curves: bool = False,
) -> list[Result]:
    """The runs in `folders`, or at any depth below them, each once.

    A run that cannot be read is an error if it was named, and is reported and left out if it was
    found. With `with_curves`, that holds for its metrics.csv too.
    """
    if not folders:
        raise BadInputError("name at least one run folder")
    runs: dict[Path, Result] = {}
    for path in (Path(folder).expanduser() for folder in folders):
        if not path.is_dir():
            raise BadInputError(f"{path} is not a folder")
        named, found = any((path / name).exists() for name in RUN_FILES), []
        below = (file.parent for name in RUN_FILES for file in path.rglob(name))
        for folder in [path] if named else sorted(set(below)):
            try:
                run = load_run(folder, agent_file)
                if with_curves:
                    _ = run.curves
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
