"""The command that scores stored policies, on their own env or on a changed one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ct_core import CommonArgs, Result, load_policy, load_runs
from ct_core.envs import make_problem
from ct_core.flags import ENV_FLAGS, JsonObject
from ct_core.record import Scorer
from ct_core.storage import RunFolder, plain
from ct_core.support import as_bad_input, say, waiting
from ct_experiments import output
from ct_experiments.output import Folders
from custom_envs import DivergenceError, checks

_COLUMNS = {
    "return": "return",
    "return_standard_error": "standard error",
    "optimal_return": "optimum",
    "zero_policy_return": "zero policy",
    "score": "score",
    "cost_ratio": "cost ratio",
    "oracle_kind": "yardstick",
}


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
    integrator: Literal["euler", "exact"] | None = None
    """how the env takes a step; given alone, it also resets the substeps to 1"""
    substeps: int | None = None
    """Euler steps for each time step; given alone, it also selects Euler's integrator"""

    def run(self) -> bool:
        """Whether no policy's episodes overflowed."""
        with as_bad_input():
            checks.integer("--episodes", self.episodes, 2, 10**6)
        runs, scored, failures = load_runs(*self.folders), [], []
        if self.csv is not None:
            output.make_folder("--csv", self.csv.parent)
        scorers: dict[str, Scorer] = {}  # an oracle serves all the runs of its problem
        for run in runs:
            path, args = run.folder, self._changed(run)
            policy = load_policy(path, self.agent_file)
            with as_bad_input(str(path)), waiting(f"Scoring {path}") as show:
                problem, stored = make_problem(args), RunFolder(path).read_checkpoint()
                if problem.sizes != (sizes := (stored["state_dim"], stored["action_dim"])):
                    raise ValueError(f"its (d, m) is {sizes}, and the env's {tuple(problem.sizes)}")
                if problem.is_foreign and self.exploration_noise:
                    raise ValueError("another library's env is scored without --exploration-noise")
                key = json.dumps([args.env_id, problem.given_keywords, args.beta], default=plain)
                if key not in scorers:
                    scorers[key] = Scorer(problem, args.beta, self.episodes)
                scorer = scorers[key]
                try:
                    summary = scorer.scored(args.seed, 0, 0.0, policy, lambda x: show(f"{x:.0%}"))
                except DivergenceError as error:
                    summary = scorer.unscored(args.seed, "diverged", 0, 0.0)
                    failures.append(f"{path} diverged here: {error}.")
            scored.append(((str(path), run.status, stored["update"]), scorer, summary))

        table: list[Sequence[object]] = [("run", "training", "updates", *_COLUMNS.values())]
        notes: list[str] = []
        for labels, scorer, summary in scored:
            revised = scorer.revised(summary)
            table.append((*labels, *map(revised.get, _COLUMNS)))
            notes += revised["notes"]
        output.print_table(f"{self.episodes:,} episodes each", table, digits=5)
        if self.csv is not None:
            output.write_csv(self.csv, table)
        for note in (*dict.fromkeys(notes), *failures):
            say(note)
        return not failures

    def _changed(self, run: Result) -> CommonArgs:
        names = "seed", "beta", "dt", "horizon", "process_noise", "exploration_noise", "u_max"
        # A stored flag would beat a keyword that is given now.
        flags: dict[str, Any] = {
            name: None for name, key in ENV_FLAGS.items() if key in self.env_kwargs
        }
        flags |= {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if self.integrator is not None or self.substeps is not None:
            flags["integrator"] = self.integrator or "euler"
            flags["substeps"] = 1 if self.substeps is None else self.substeps
        args = replace(
            run.args, env_kwargs=run.args.env_kwargs | self.env_kwargs, num_seeds=1, **flags
        )
        with as_bad_input():
            args.validate()
        return args
