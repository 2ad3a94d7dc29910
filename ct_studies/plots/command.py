"""The command that draws figures from run folders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ct_core import BadInputError, load_runs
from ct_core.support import as_bad_input, check_path, say
from ct_studies import output
from ct_studies.output import Folders
from ct_studies.plots.groups import arrange

EFFORTS = "episode", "step", "cpu_seconds", "gradient_time"


@dataclass
class Plot:
    """Draw curves, policies, trajectories or models as PNG and PDF, with their numbers as CSV."""

    folders: Folders
    """seed folders, or folders that hold them, such as a sweep's"""
    figure: Literal["curves", "policy", "trajectories", "model", "two-clocks"] = "curves"
    """learning curves; the policy and the value; an episode's states and actions; the drift;
    the state's distribution as training goes on, for a run with --snapshots"""
    out: Path | None = None
    """the files' path, to which .png, .pdf, .csv and .txt are added; None means runs/FIGURE"""
    group_by: tuple[str, ...] = ()
    """flags or env keywords that tell the curves apart; any others that differ are added"""
    panels: tuple[str, ...] = ()
    """flags or env keywords that get a panel for each value"""
    x: str = "episode"
    """episode, step, cpu-seconds or gradient-time; or a numeric flag, for the final results"""
    metric: str = "discounted_return"
    """score, cost_ratio or return, as measured at intervals, or a column of metrics.csv"""
    scale: Literal["auto", "linear", "log"] = "auto"
    """the curves' y axis; auto is log for values of one sign that span a factor of 10"""
    coordinate: int = 0
    """the coordinate of the state that two-clocks follows, and along which a function is drawn"""
    component: int = 0
    """the component of the action that is drawn"""
    time: float = 0.0
    """the time at which the policy and the value are drawn"""
    agent_file: Path | None = None
    """the copy of an agent that trained the runs; the learning curves do not need it"""
    fit: bool = False
    """with a flag as --x: fit each group's slope on log axes, with its interval"""
    starts: int = 0
    """on the curves: the band of seeds that the flow predicts from so many starts, at least 19"""
    env_id: str | None = None
    """the env to draw on, as it is now: the runs' own, if its file has changed or moved"""

    def run(self) -> None:
        output.require_extra("ticks plot", "matplotlib", extra="render")
        from ct_studies.plots import (
            final_results,
            learning_curves,
            models,
            policies,
            trajectories,
            two_clocks,
        )

        stem = Path("runs", self.figure) if self.out is None else self.out
        stem = stem.with_suffix("") if stem.suffix in (".png", ".pdf", ".csv") else stem
        if stem.name in ("", ".."):
            raise BadInputError(f"--out {stem}: add a name for the files")
        with as_bad_input():
            check_path("--out", stem.with_name(f"{stem.name}.png"))
        runs = load_runs(
            *self.folders, agent_file=self.agent_file, with_curves=self.figure == "curves"
        )
        for run in runs:
            run.env_id = self.env_id
        x = self.x.replace("-", "_")
        is_final = self.figure == "curves" and x not in EFFORTS
        if self.fit and not is_final:
            raise BadInputError("--fit needs a flag as --x, as in --x dt")
        if self.starts and (is_final or self.figure != "curves" or self.starts < 19):
            raise BadInputError("--starts is for learning curves, and must be at least 19")
        arranged = arrange(runs, self.group_by, self.panels, along=x if is_final else None)
        line = policies.Slice(self.coordinate, self.component, self.time)
        if is_final:
            figure, table = final_results.draw(arranged, x, self.metric, self.scale, self.fit)
        elif self.figure == "curves":
            with as_bad_input(f"--x {self.x} --metric {self.metric}"):
                figure, table = learning_curves.draw(
                    arranged, x, self.metric, self.scale, self.starts
                )
        elif self.figure == "trajectories":
            figure, table = trajectories.draw(arranged, self.agent_file)
        elif self.figure == "model":
            figure, table = models.draw(arranged, self.coordinate)
        elif self.figure == "two-clocks":
            figure, table = two_clocks.draw(arranged, line)
        else:
            figure, table = policies.draw(arranged, line, self.agent_file)
        output.make_folder("--out", stem.parent)
        output.save(stem.parent, {stem.name: table}, {stem.name: figure})
        say(f"Saved {stem}.png, .pdf and .csv, and the caption as .txt")
