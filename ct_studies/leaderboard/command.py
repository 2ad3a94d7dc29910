"""The leaderboard's command: plan a cell for each seed, train those that are due, and report."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from ct_core.support import as_bad_input, print_table, say
from ct_studies import output
from ct_studies.leaderboard import standings, suite
from ct_studies.leaderboard.standings import Standing
from ct_studies.problems import PROBLEMS, Flags, plants
from ct_studies.sweep.cell import Cell, load_agents, make_cells
from ct_studies.sweep.grid import check_count
from ct_studies.sweep.running import train_cells
from custom_envs import checks

Entrants = dict[tuple[str, str], list[Cell]]  # by problem and agent: a cell for each seed


@dataclass
class Leaderboard:
    """Run our agents, PPO, SAC and your own on a fixed suite. Run again, it keeps its runs."""

    agent: tuple[str, ...] = ()
    """your own agent files, which join the usual agents"""
    usual_agents: tuple[str, ...] = suite.AGENTS
    """the built-in agents to run"""
    problems: tuple[str, ...] = ()
    """the problems to run, by name; none means all"""
    plants: Path | None = None
    """a folder of .mat files with A, B2 or B, C1 and D12, which join the problems"""
    quick: bool = False
    """three problems, three seeds and 8 CPU seconds for each"""
    num_seeds: int | None = None
    """the seeds of each agent on each problem; None means 5"""
    cpu_limit: float | None = None
    """the CPU seconds after which a seed's training ends; None means 30"""
    out: Path = Path("runs/leaderboard")
    """the folder for the runs, the table and the figure"""
    workers: int | None = None
    """the most runs at a time; None means one per core"""
    allow_changes: bool = False
    """go on although an agent file was edited after it trained some of the runs"""

    def run(self) -> bool:
        """Whether no run failed. An agent that refuses a problem has not."""
        output.require_extra("ticks leaderboard", "matplotlib", extra="render")
        from ct_studies.leaderboard import figure

        results = self.standings()
        effort = f"{self._seeds} seeds, with up to {self._limit:g} CPU s each"
        title = f"Suite {suite.VERSION}: medians of {effort}"
        print_table(title, standings.as_text(results))
        say("Brackets hold the median's interval, and * marks runs that ended at the CPU limit.")
        for result in (result for result in results if not result.runs):
            say(f"{result.agent} on {result.problem} {result.remark}")
        name = "leaderboard"
        output.save(
            self.out, {name: standings.as_numbers(results)}, {name: figure.draw(results, title)}
        )
        say(f"Saved in {self.out}")
        return not any(result.remark.startswith("failed") for result in results)

    def standings(self) -> list[Standing]:
        """Train whatever is due, and give each agent's runs on each problem."""
        entrants = self._plan()
        titles = {
            cell.folder: f"{agent} on {problem}, seed {cell.flags['seed']}"
            for (problem, agent), cells in entrants.items()
            for cell in cells
        }
        cells = sorted((c for own in entrants.values() for c in own), key=lambda c: c.flags["seed"])
        failures = train_cells(
            cells, self.out, lambda c: titles[c.folder], self.workers, None, self.allow_changes
        )
        return [_standing(*key, own, failures, self._limit) for key, own in entrants.items()]

    @property
    def _seeds(self) -> int:
        usual = suite.QUICK_SEEDS if self.quick else suite.SEEDS
        return usual if self.num_seeds is None else self.num_seeds

    @property
    def _limit(self) -> float:
        usual = suite.QUICK_CPU_SECONDS if self.quick else suite.CPU_SECONDS
        return usual if self.cpu_limit is None else self.cpu_limit

    def _plan(self) -> Entrants:
        """Each seed trains alone, so that no agent's CPU time gains from a batch."""
        with as_bad_input():
            checks.integer("--num-seeds", self._seeds, 1, 100)
            checks.number("--cpu-limit", self._limit, positive=True, finite=False)
            checks.integer("--workers", 1 if self.workers is None else self.workers, 1, 2**16)
            problems = self._problems()
        with as_bad_input("--agent"):
            agents = load_agents([*self.usual_agents, *self.agent])
        check_count(len(problems) * len(agents) * self._seeds)
        limits = {"cpu_limit": self._limit, "score_episodes": suite.SCORE_EPISODES}
        entrants = {}
        for (problem, posed), agent in itertools.product(problems.items(), agents):
            name = Path(str(agent.__file__)).stem
            flags = posed | limits | suite.budget(name, problem)
            each = [flags | {"seed": seed} for seed in range(1, self._seeds + 1)]
            shown = ["agent", *["env_id"] * ("env_id" in flags), "seed"]
            entrants[problem, name] = make_cells(agent, each, self.out, shown)
        return entrants

    def _problems(self) -> dict[str, Flags]:
        own = plants(self.plants)
        known = {name: PROBLEMS[name] for name in suite.EPISODES | suite.OTHER_EPISODES} | own
        for name in (name for name in self.problems if name not in known):
            raise ValueError(f"--problems: {name!r} is not one of {' '.join(known)}")
        usual = suite.QUICK_PROBLEMS if self.quick else suite.EPISODES
        return {name: known[name] for name in self.problems or (*usual, *own)}


def _standing(
    problem: str, agent: str, cells: list[Cell], failures: dict[Path, str], limit: float
) -> Standing:
    for reason in (failures[cell.folder] for cell in cells if cell.folder in failures):
        _, is_refusal, why = reason.partition(" cannot learn ")
        return Standing(
            problem, agent, [], f"refuses: {why}" if is_refusal else f"failed: {reason}"
        )
    runs = [run for cell in cells for run in cell.runs()]
    is_cut = any(run.scores["cpu_seconds"][-1:].sum() >= limit for run in runs)
    return Standing(problem, agent, runs, "it reached the CPU limit" * is_cut)
