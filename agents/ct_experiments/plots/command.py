"""The command that draws figures from run folders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ct_core import BadInputError, load_runs
from ct_core.support import as_bad_input, check_path, say
from ct_experiments import output
from ct_experiments.output import Folders
from ct_experiments.plots.groups import arrange


@dataclass
class Plot:
    """Draw curves, policies, trajectories or models as PNG and PDF, with their numbers as CSV."""

    folders: Folders
    """seed folders, or folders that hold them, such as a sweep's"""
    figure: Literal["curves", "policy", "trajectories", "model"] = "curves"
    """learning curves; the policy and the value; an episode's states and actions; the drift"""
    out: Path | None = None
    """the files' path, to which .png, .pdf and .csv are added; None means runs/FIGURE"""
    group_by: tuple[str, ...] = ()
    """flags or env keywords that tell the curves apart; any others that differ are added"""
    panels: tuple[str, ...] = ()
    """flags or env keywords that get a panel for each value"""
    x: Literal["episode", "gradient-time"] = "episode"
    """the curves' x axis"""
    metric: str = "discounted_return"
    """the curves' column of metrics.csv"""
    scale: Literal["auto", "linear", "log"] = "auto"
    """the curves' y axis; auto is log for values of one sign that span a factor of 10"""
    coordinate: int = 0
    """the coordinate of the state along which a policy or a model is drawn"""
    component: int = 0
    """the component of the action that is drawn"""
    time: float = 0.0
    """the time at which the policy and the value are drawn"""
    agent_file: Path | None = None
    """the copy of an agent that trained the runs; the learning curves do not need it"""

    def run(self) -> None:
        output.require_extra("ticks plot", "matplotlib", extra="render")
        from ct_experiments.plots import learning_curves, models, policies, trajectories

        stem = Path("runs", self.figure) if self.out is None else self.out
        stem = stem.with_suffix("") if stem.suffix in (".png", ".pdf", ".csv") else stem
        if stem.name in ("", ".."):
            raise BadInputError(f"--out {stem}: add a name for the files")
        with as_bad_input():
            check_path("--out", stem.with_name(f"{stem.name}.png"))
        runs = load_runs(
            *self.folders, agent_file=self.agent_file, with_curves=self.figure == "curves"
        )
        arranged = arrange(runs, self.group_by, self.panels)
        if self.figure == "curves":
            x_column = self.x.replace("-", "_")
            figure, table = learning_curves.draw(arranged, x_column, self.metric, self.scale)
        elif self.figure == "trajectories":
            figure, table = trajectories.draw(arranged, self.agent_file)
        elif self.figure == "model":
            figure, table = models.draw(arranged, self.coordinate)
        else:
            line = policies.Slice(self.coordinate, self.component, self.time)
            figure, table = policies.draw(arranged, line, self.agent_file)
        output.make_folder("--out", stem.parent)
        output.save(stem.parent, {stem.name: table}, {stem.name: figure}, formats=("png", "pdf"))
        say(f"Saved {stem}.png, .pdf and .csv")
