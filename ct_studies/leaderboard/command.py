"""The leaderboard's command: plan a cell for each seed, train those that are due, and report."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, get_args

from ct_core.support import BadInputError, as_bad_input, print_table, say
from ct_studies import output, solve
from ct_studies.leaderboard import overview, standings, suite
from ct_studies.leaderboard.standings import Contest, Standing
from ct_studies.leaderboard.suite import Entry, Part, Race
from ct_studies.parts import check_workers
from ct_studies.problems import plants
from ct_studies.sweep.cell import Cell, load_agents, make_cells
from ct_studies.sweep.grid import check_count
from ct_studies.sweep.running import train_cells
from custom_envs import checks

LEGEND = (
    "Each figure is a mean over the problems, from 0 for the zero policy to 1 for the optimum, or "
    "on Gymnasium's envs for the best agent. A * marks an agent that the clock stopped, and that "
    "may not have converged. Ten times the optimal cost counts as 0 too. The solver is given the "
    "equations, and has no limit."
)


class Entrant(NamedTuple):
    contest: Contest
    agent: str
    settings: str


Plan = dict[Entrant, list[Cell]]  # a cell for each seed


@dataclass
class Leaderboard:
    """Run our agents, their peers and your own on a fixed suite. Run again, it keeps its runs."""

    agent: tuple[str, ...] = ()
    """your own agent files, which join the usual agents"""
    usual_agents: tuple[str, ...] = suite.AGENTS
    """the built-in agents to run"""
    problems: tuple[str, ...] = ()
    """the problems to run, by name; none means all"""
    parts: tuple[Part, ...] = get_args(Part)
    """the parts of the suite to run, if no problem is named"""
    races: tuple[Race, ...] = get_args(Race)
    """what the agents get an equal share of: CPU time, episodes, or each in turn"""
    plants: Path | None = None
    """a folder of .mat files with A, B2 or B, C1 and D12, which join the problems"""
    quick: bool = False
    """four problems, and one seed for each"""
    num_seeds: int | None = None
    """the seeds of each agent on each problem; None means 1 to 3, by the part"""
    cpu_limit: float | None = None
    """a seed's CPU seconds in the race for time; None means 5 to 45, by the problem"""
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
        found = overview.overview(results)
        print_table(f"Suite {suite.VERSION}", list(overview.headline(found)))
        say(LEGEND)
        if returns := overview.returns(results):
            print_table("Median returns on Gymnasium's envs", returns)
        for sentence in overview.wins_of_peers(results):
            say(sentence)
        without = (f"{r.agent} on {r.contest.problem} {r.remark}" for r in results if not r.runs)
        for sentence in dict.fromkeys(without):
            say(sentence)
        name = "leaderboard"
        output.save(self.out, {name: standings.as_numbers(results)}, {name: figure.draw(found)})
        say(f"Saved in {self.out}")
        return not any(result.remark.startswith("failed") for result in results)

    def standings(self) -> list[Standing]:
        """Train whatever is due. Of a peer's two settings, the first seed picks the better."""
        plan = self._plan()
        rivals = defaultdict(list)
        for entrant in plan:
            rivals[entrant.contest, entrant.agent].append(entrant)
        if pairs := [own for own in rivals.values() if len(own) > 1]:
            scouts = self._train({entrant: plan[entrant][:1] for own in pairs for entrant in own})
            for own in pairs:
                worse = min(reversed(own), key=lambda entrant: overview.rank(scouts[entrant]))
                plan[worse] = plan[worse][:1]
        return list(self._train(plan).values())

    def _train(self, plan: Plan) -> dict[Entrant, Standing]:
        titles = {
            cell.folder: f"{agent} on {contest.problem}, equal {contest.race}, seed {seed}"
            for (contest, agent, _), cells in plan.items()
            for seed, cell in enumerate(cells, 1)
        }
        by_folder = {cell.folder: cell for own in plan.values() for cell in own}
        cells = sorted(by_folder.values(), key=lambda cell: cell.flags["seed"])
        failures = train_cells(
            cells, self.out, lambda c: titles[c.folder], self.workers, None, self.allow_changes
        )
        return {entrant: _standing(entrant, own, failures) for entrant, own in plan.items()}

    def _plan(self) -> Plan:
        """Each seed trains alone, so that no agent's CPU time gains from a batch."""
        with as_bad_input():
            self._validate()
            entries = self._entries()
        with as_bad_input("--agent"):
            agents = load_agents([*self.usual_agents, *self.agent])
        check_count(len(self.races) * len(agents) * sum(map(self._seeds, entries.values())))
        plan: Plan = {}
        for (problem, entry), race, agent in itertools.product(entries.items(), self.races, agents):
            plan |= self._entrants(Contest(entry.part, problem, race), entry, agent)
        if not plan:
            raise BadInputError("none of these agents runs on these problems")
        return plan

    def _entrants(self, contest: Contest, entry: Entry, agent: ModuleType) -> Plan:
        file = Path(str(agent.__file__))
        name = suite.SOLVER if file.samefile(solve.__file__) else file.stem
        if entry.part == "gymnasium" and name in suite.FOR_OUR_ENVS:
            return {}
        settings = suite.settings(name, contest.problem, entry, contest.race)
        shown = ["agent", *["env_id"] * ("env_id" in entry.flags), "seed"]
        seeds = range(1, self._seeds(entry) + 1)
        return {
            Entrant(contest, name, label): make_cells(
                agent, [own | {"seed": seed} for seed in seeds], self.out, shown
            )
            for label, own in settings.items()
        }

    def _seeds(self, entry: Entry) -> int:
        return self.num_seeds or (suite.QUICK_SEEDS if self.quick else suite.SEEDS[entry.part])

    def _validate(self) -> None:
        if self.num_seeds is not None:
            checks.integer("--num-seeds", self.num_seeds, 1, 100)
        if self.cpu_limit is not None:
            checks.number("--cpu-limit", self.cpu_limit, positive=True, finite=False)
        check_workers(self.workers)

    def _entries(self) -> dict[str, Entry]:
        own = {name: Entry("family", flags) for name, flags in plants(self.plants).items()}
        known = suite.ENTRIES | suite.OTHERS | own
        for name in (name for name in self.problems if name not in known):
            raise ValueError(f"--problems: {name!r} is not one of {' '.join(known)}")
        usual = *(suite.QUICK_PROBLEMS if self.quick else suite.ENTRIES), *own
        names = self.problems or [name for name in usual if known[name].part in self.parts]
        if suite.MUJOCO.keys() & names and find_spec("mujoco") is None:
            say("MuJoCo's envs are left out: they need the mujoco extra.")
            names = [name for name in names if name not in suite.MUJOCO]
        return {
            name: known[name]._replace(seconds=self.cpu_limit or known[name].seconds)
            for name in names
        }


def _standing(entrant: Entrant, cells: list[Cell], failures: dict[Path, str]) -> Standing:
    contest, agent, settings = entrant
    for reason in (failures[cell.folder] for cell in cells if cell.folder in failures):
        _, is_refusal, why = reason.partition(" cannot learn ")
        remark = f"refuses: {why}" if is_refusal else f"failed: {reason}"
        return Standing(contest, agent, [], settings, remark)
    return Standing(contest, agent, [run for cell in cells for run in cell.runs()], settings)
