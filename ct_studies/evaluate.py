"""The command that scores stored policies, on their own env or on a changed one."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ct_core import CommonArgs, Result, load_policy, load_runs
from ct_core.envs import Problem
from ct_core.flags import ENV_FLAGS, JsonObject
from ct_core.scoring import Scorer
from ct_core.storage import TITLES, RunFolder
from ct_core.support import as_bad_input, print_table, say, waiting
from ct_studies import output
from ct_studies.output import Folders
from custom_envs import DivergenceError, ProblemWarning, checks
from custom_envs.sde import Integrator

_ENV_FLAGS = "dt", "horizon", "process_noise", "exploration_noise", "u_max"


@dataclass
class Evaluate:
    """Score stored policies on fresh episodes. A flag that is None keeps the run's own value."""

    folders: Folders
    """seed folders, or folders that hold them"""
    episodes: int = 1000
    """episodes for each policy"""
    seed: int | None = None
    """the seed of their noise; by default each run's own, as in its summary.json"""
    beta: float | None = None
    """the discount rate"""
    env_kwargs: JsonObject = field(default_factory=dict)
    """the env's keywords to change, such as {"x0_mean": 2}"""
    dt: float | None = None
    """the time step"""
    horizon: float | None = None
    """the length of an episode in time"""
    process_noise: float | None = None
    """the diffusion, as a multiple of the identity"""
    exploration_noise: float | None = None
    """the strength of the exploration noise; 0 turns it off"""
    u_max: float | None = None
    """the clip on each component of the action"""
    agent_file: Path | None = None
    """the copy of an agent that trained the runs"""
    csv: Path | None = None
    """also write the table to this file"""
    integrator: Integrator | None = None
    """how the env takes a step; given alone, it also resets the substeps to 1"""
    substeps: int | None = None
    """the integrator's steps for each time step; given alone, they are Euler's"""
    env_id: str | None = None
    """the env to score on, as it is now: a run's own, if its file has changed or moved"""

    def run(self) -> bool:
        """Whether no policy's episodes overflowed."""
        with as_bad_input():
            checks.integer("--episodes", self.episodes, 2, 10**6)
            names = *_ENV_FLAGS, "beta", "substeps"
            CommonArgs(seed=self.seed or 0, **{n: getattr(self, n) for n in names}).validate()
        runs = load_runs(*self.folders)
        if self.csv is not None:
            output.make_folder("--csv", self.csv.parent)
        scorers: dict[str, Scorer] = {}  # an oracle serves all the runs of its problem
        scored = []
        failures = []
        for run in runs:
            stored = RunFolder(run.folder).read_checkpoint(of_kept=())
            problem = self._problem(run, (stored["state_dim"], stored["action_dim"]))
            policy = load_policy(run.folder, self.agent_file)
            seed = run.args.seed if self.seed is None else self.seed
            with as_bad_input(str(run.folder)), waiting(f"Scoring {run.folder}") as show:
                if (key := problem.identity) not in scorers:
                    scorers[key] = Scorer(problem, self.episodes)
                scorer = scorers[key]
                try:
                    summary = scorer.scored(seed, 0, 0.0, policy, lambda x: show(f"{x:.0%}"))
                except DivergenceError as error:
                    summary = scorer.unscored(seed, "diverged", 0, 0.0)
                    failures.append(f"{run.folder} diverged here: {error}.")
            scored.append(((str(run.folder), run.status, stored["update"]), scorer, summary))

        is_foreign = any(summary["undiscounted_return"] is not None for *_, summary in scored)
        columns = [key for key in TITLES if is_foreign or "undiscounted" not in key]
        if all(summary["breach_share"] is None for *_, summary in scored):
            columns.remove("breach_share")
        table: list[Sequence[object]] = [("run", "training", "updates", *map(TITLES.get, columns))]
        notes: list[str] = []
        for labels, scorer, summary in scored:
            revised = scorer.revised(summary)
            table.append((*labels, *map(revised.get, columns)))
            notes += revised["notes"]
        print_table(f"{self.episodes:,} episodes each", table, digits=5)
        if self.csv is not None:
            output.write_csv(self.csv, table)
        for note in (*dict.fromkeys(notes), *failures):
            say(note)
        return not failures

    def _problem(self, run: Result, sizes: tuple[int, int]) -> Problem:
        """The run's problem, with what the flags change."""
        given = (name for name in _ENV_FLAGS if getattr(self, name) is not None)
        keywords: dict[str, Any] = self.env_kwargs | {ENV_FLAGS[n]: getattr(self, n) for n in given}
        if self.integrator == "auto":
            keywords |= {"integrator": "auto", "substeps": self.substeps}
        elif self.integrator is not None or self.substeps is not None:
            keywords |= {"integrator": self.integrator or "euler", "substeps": self.substeps or 1}
        stored = run.problem(self.env_id)
        # The table's notes say what the env warns of.
        with (
            as_bad_input(str(run.folder)),
            warnings.catch_warnings(action="ignore", category=ProblemWarning),
        ):
            problem = stored.changed(keywords, self.beta)
            if problem.sizes != sizes:
                raise ValueError(f"its (d, m) is {sizes}, and the env's {tuple(problem.sizes)}")
            if problem.is_foreign and problem.traits.exp_noise:
                raise ValueError("another library's env is scored without --exploration-noise")
        return problem
