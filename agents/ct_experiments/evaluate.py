"""The command that scores stored policies, on their own env or on a changed one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ct_core import CommonArgs, load_policy, load_runs
from ct_core.envs import as_named, make_problem, stored_problem, with_a_fresh_step
from ct_core.flags import ENV_FLAGS, JsonObject
from ct_core.record import Scorer
from ct_core.storage import RunFolder, plain
from ct_core.support import as_bad_input, say, waiting
from ct_experiments import output
from ct_experiments.output import Folders
from custom_envs import DivergenceError, checks
from custom_envs.sde import Integrator

_COLUMNS = {
    "return": "return",
    "return_standard_error": "standard error",
    "optimal_return": "optimum",
    "zero_policy_return": "zero policy",
    "score": "score",
    "cost_ratio": "cost ratio",
    "oracle_kind": "yardstick",
}
_OF_OTHER_LIBRARIES = {
    "undiscounted_return": "undiscounted return",
    "zero_policy_undiscounted": "zero policy undiscounted",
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
        runs, scored, failures = load_runs(*self.folders), [], []
        if self.csv is not None:
            output.make_folder("--csv", self.csv.parent)
        scorers: dict[str, Scorer] = {}  # an oracle serves all the runs of its problem
        for run in runs:
            path = run.folder
            stored_args = run.args if self.env_id is None else as_named(run.args, self.env_id)
            stored_problem(stored_args, path).env.close()
            args = self._changed(stored_args)
            policy = load_policy(path, self.agent_file)
            with as_bad_input(str(path)), waiting(f"Scoring {path}") as show:
                problem, stored = make_problem(args), RunFolder(path).read_checkpoint()
                args = problem.settled(args)
                if problem.sizes != (sizes := (stored["state_dim"], stored["action_dim"])):
                    raise ValueError(f"its (d, m) is {sizes}, and the env's {tuple(problem.sizes)}")
                if problem.is_foreign and self.exploration_noise:
                    raise ValueError("another library's env is scored without --exploration-noise")
                env = problem.origin, problem.given_keywords, problem.env_step
                key = json.dumps([args.env_id, *env, args.beta], default=plain)
                if key not in scorers:
                    scorers[key] = Scorer(problem, args.beta, self.episodes)
                scorer = scorers[key]
                try:
                    summary = scorer.scored(args.seed, 0, 0.0, policy, lambda x: show(f"{x:.0%}"))
                except DivergenceError as error:
                    summary = scorer.unscored(args.seed, "diverged", 0, 0.0)
                    failures.append(f"{path} diverged here: {error}.")
            scored.append(((str(path), run.status, stored["update"]), scorer, summary))

        is_foreign = any(summary["undiscounted_return"] is not None for *_, summary in scored)
        columns = _OF_OTHER_LIBRARIES | _COLUMNS if is_foreign else _COLUMNS
        table: list[Sequence[object]] = [("run", "training", "updates", *columns.values())]
        notes: list[str] = []
        for labels, scorer, summary in scored:
            revised = scorer.revised(summary)
            table.append((*labels, *map(revised.get, columns)))
            notes += revised["notes"]
        output.print_table(f"{self.episodes:,} episodes each", table, digits=5)
        if self.csv is not None:
            output.write_csv(self.csv, table)
        for note in (*dict.fromkeys(notes), *failures):
            say(note)
        return not failures

    def _changed(self, stored: CommonArgs) -> CommonArgs:
        names = "seed", "beta", "dt", "horizon", "process_noise", "exploration_noise", "u_max"
        # A stored flag would beat a keyword that is given now.
        flags: dict[str, Any] = {
            name: None for name, key in ENV_FLAGS.items() if key in self.env_kwargs
        }
        flags |= {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        keywords = stored.env_kwargs | self.env_kwargs
        if self.integrator == "auto":
            flags |= {"integrator": "auto", "substeps": self.substeps, "env_step": None}
            keywords.pop("substeps", None)
        elif self.integrator is not None or self.substeps is not None:
            flags["integrator"] = self.integrator or "euler"
            flags["substeps"] = 1 if self.substeps is None else self.substeps
        if "beta" in self.env_kwargs:
            flags.setdefault("beta", None)
        args = replace(stored, env_kwargs=keywords, num_seeds=1, **flags)
        with as_bad_input():
            args.validate()
        is_changed = self.env_id or self.env_kwargs or flags.keys() - {"seed", "beta"}
        return with_a_fresh_step(args) if is_changed else args
