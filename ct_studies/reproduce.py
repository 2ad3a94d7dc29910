"""The command that regenerates the paper's figures, and those that go beyond them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ct_core.support import say, thread_limit
from ct_studies import output
from ct_studies.leaderboard.suite import FOR_FEW_EPISODES
from ct_studies.parts import check_workers, run_parts
from ct_studies.plots.groups import Group
from ct_studies.sweep.cell import Cell, load_agent, make_cells

AGENTS = {"ct_ac_linearized": "Algorithm 1", "ct_ac_martingale": "martingale"}
MIRRORS = {"B = -1": {"B": -1}, "s0 = -1": {"x0_mean": -1}}
TICK_EPISODES = {
    "ct_ac_martingale": 240,
    "ct_q_learning": 240,
    "ct_td3": 240,
    "ct_ac_model_based": 3,
}
PEER_TICK_EPISODES = {"ppo": 240, "sac": 240}
TIME_STEPS = 0.05, 0.02, 0.01, 0.002
PAPERS_DT = 0.02
PUBLISHED = {"A": 1, "x0_mean": 2, "u_max": 5}  # section 7.2 as published; Listing 1 differs
Layout = dict[str, dict[str, Cell]]  # by panel, then by curve


@dataclass
class Reproduce:
    """Regenerate the figures of docs/figures.md as PNG and CSV. Run again, it keeps its runs."""

    out: Path = Path("runs/figures")
    """the folder for the figures, their tables and their runs"""
    quick: bool = False
    """fewer seeds and narrower networks"""
    workers: int | None = None
    """processes; None means one per core"""

    def run(self) -> bool:
        """Whether every figure was drawn."""
        check_workers(self.workers)
        output.require_extra("ticks reproduce", "matplotlib", extra="render")
        output.make_folder("--out", self.out / "runs")
        from ct_studies.plots import (
            exploration,
            final_results,
            learning_curves,
            policies,
            two_clocks,
        )

        figure, table = exploration.draw()
        output.save(self.out, {"exploration": table}, {"exploration": figure})
        layouts = {
            "figure5": self._dimensions((1, 2, 8, 32)),
            "published": self._dimensions((1, 2, 8), env_kwargs=PUBLISHED),
            "mirrored": self._mirrored(),
        }
        ticks = self._ticks()
        clocks = self._two_clocks()
        cells = [*_cells(layouts["figure5"])[::-1], *_cells(ticks)[::-1]]
        cells += [*_cells(layouts["published"]), *_cells(layouts["mirrored"]), clocks]
        failures = self._compute(cells)
        if clocks.state() == "done":
            figure, table = two_clocks.draw({"": [Group("", clocks.runs())]}, policies.Slice())
            output.save(self.out, {"two_clocks": table}, {"two_clocks": figure})
        if all(cell.state() == "done" for cell in _cells(ticks)):
            groups = [
                Group(label, [run for cell in by_dt.values() for run in cell.runs()])
                for label, by_dt in ticks.items()
            ]
            figure, table = final_results.draw({"The paper's problem": groups}, "dt")
            output.save(self.out, {"ticks": table}, {"ticks": figure})
        for name, layout in layouts.items():
            if all(cell.state() == "done" for cell in _cells(layout)):
                arranged = {
                    title: [Group(label, cell.runs()) for label, cell in curves.items()]
                    for title, curves in layout.items()
                }
                figure, table = learning_curves.draw(arranged)
                output.save(self.out, {name: table}, {name: figure})
        for failure in failures:
            say(f"Failed: {failure}")
        say(f"Saved in {self.out}")
        return not failures

    def _dimensions(self, dimensions: Sequence[int], **problem: Any) -> Layout:
        flags = {"width": 1024, "num_seeds": 3} if self.quick else {"width": 4096, "num_seeds": 20}
        label = f"Algorithm 1, width {flags['width']}"
        return {
            f"d = {d}": {label: self._cell("ct_ac_linearized", data_dim=d, **flags, **problem)}
            for d in dimensions
        }

    def _two_clocks(self) -> Cell:
        """To the gradient time 10."""
        flags = (
            {"width": 256, "episodes": 1280} if self.quick else {"width": 4096, "episodes": 5120}
        )
        return self._cell(
            "ct_ac_gradient", env_id="ModulatedGain-v0", alpha_actor=10, snapshots=21, **flags
        )

    def _mirrored(self) -> Layout:
        flags = {"width": 1024, "num_seeds": 20, "episodes": 640}
        if self.quick:
            flags = {"width": 128, "num_seeds": 3, "episodes": 240}
        return {
            f"The paper's problem with {mirror}": {
                label: self._cell(agent, env_kwargs=keywords, **flags)
                for agent, label in AGENTS.items()
            }
            for mirror, keywords in MIRRORS.items()
        }

    def _ticks(self) -> Layout:
        """By agent, then by dt. An episode is the same simulated time at every dt."""
        if not (has_peers := find_spec("stable_baselines3") is not None):
            say("PPO and SAC are left out: they need the peers extra.")
        steps, seeds = ((0.05, 0.02), 1) if self.quick else (TIME_STEPS, 3)
        flags: dict[str, Any] = {"noise_dt": min(TIME_STEPS), "num_seeds": seeds}
        flags |= {"integrator": "euler"}  # the paper's step at every dt
        return {
            f"{agent}, {episodes} episodes": {
                str(dt): self._cell(agent, dt=dt, episodes=episodes, **flags, **_in_time(agent, dt))
                for dt in steps
            }
            for agent, episodes in (
                TICK_EPISODES | (PEER_TICK_EPISODES if has_peers else {})
            ).items()
        }

    def _cell(self, agent: str, **flags: Any) -> Cell:
        combination = {"eval_episodes": 100, **flags}
        return make_cells(load_agent(agent), [combination], self.out / "runs", list(flags))[0]

    def _compute(self, cells: Sequence[Cell]) -> list[str]:
        """Train the cells and draw the theory's figures, longest first. Returns the failures."""
        due, failures = [cell for cell in cells if cell.state() != "done"], []
        for cell in due:
            cell.prepare()
        jobs: list[Callable[[], None]] = [*due]
        jobs[1:1] = [
            functools.partial(draw, self.out, self.quick)
            for draw in (_errors, _theory_curve, _lazy)
        ]
        for job, ending in run_parts(jobs, self.workers):
            if isinstance(job, Cell) and job.state() != "done":
                failures.append(f"{job.folder}: {job.error() or ending}")
            elif ending:
                failures.append(f"a figure of the theory: {ending}")
        return failures


def _in_time(agent: str, dt: float) -> dict[str, Any]:
    """PPO counts in steps. It gets its settings for few episodes, with the same lengths in time."""
    if agent != "ppo":
        return {}
    settings = FOR_FEW_EPISODES[agent]
    steps = PAPERS_DT / dt
    minibatch = round(settings["minibatch"] * steps)
    return settings | {
        "minibatch": minibatch,
        "rollout_steps": minibatch * settings["rollout_steps"] // settings["minibatch"],
        "gae_lambda": load_agent(agent).Args.gae_lambda ** (1 / steps),
    }


def _cells(layout: Layout) -> list[Cell]:
    return [cell for curves in layout.values() for cell in curves.values()]


def _errors(out: Path, quick: bool) -> None:
    from ct_studies.theory_checks.findings import Plan
    from ct_studies.theory_checks.one_step import error_against_width

    plan = Plan(max_width=4096, num_seeds=4) if quick else Plan(num_seeds=16)
    with thread_limit(1):
        finding, _ = error_against_width(plan, "untrained" if quick else "trained")
    output.save(out, finding.series, finding.figures)


def _theory_curve(out: Path, quick: bool) -> None:
    from ct_studies.theory_checks.curves import mean_curves
    from ct_studies.theory_checks.findings import Plan

    with thread_limit(1):
        finding = mean_curves(Plan(max_width=256, curve_seeds=20) if quick else Plan())
    output.save(out, finding.series, finding.figures)


def _lazy(out: Path, quick: bool) -> None:
    from ct_studies.theory_checks.findings import Plan
    from ct_studies.theory_checks.networks import lazy

    with thread_limit(1):
        finding = lazy(Plan(max_width=1024, num_seeds=2) if quick else Plan())
    output.save(out, finding.tables, finding.figures)
