"""The flags of scripts/benchmark.py, and the suite that each name stands for."""

import platform
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import ct_ac_martingale
import ct_ac_model_based
from benchmarks import (
    ablation_suite,
    env_suites,
    linearized_suites,
    log_suite,
    martingale_suites,
    peer_search,
    race_suite,
    research_suite,
    unseen_suite,
    whole_commands,
)
from benchmarks.targets import TARGETS
from ct_ac_linearized import Args
from ct_core.support import as_bad_input, print_table, say, waiting
from ct_studies.output import Rows, require_extra
from custom_envs import checks

Suite = Literal[
    "commands",
    "speed",
    "scaling",
    "infinite",
    "envs",
    "oracles",
    "figure5",
    "limits",
    "solve",
    "research",
    "model",
    "unseen",
    "ablation",
    "memory",
    "overhead",
    "search",
    "race",
    "logs",
    "log_size",
]


@dataclass
class Benchmark:
    """Measure the agents and the envs, and print Markdown tables."""

    suites: tuple[Suite, ...] = ("speed", "scaling", "infinite", "envs", "oracles")
    """commands: whole commands, from the start of the process to its exit;
    speed: both backends, the baseline, JAX and the floor;
    scaling: ten times the width, seeds and steps;
    infinite: the infinite-width agent and a network of 16 times the width;
    envs: the native vector env and SyncVectorEnv; oracles: each built-in env's;
    figure5: scores for d = 1, 2, 8, 32; limits: where the printed rule fails, and its readings;
    solve: the martingale agent on each problem; memory: its peak against the number of updates;
    research: the same agent on published plants and on wider systems;
    overhead: what our handling adds to a step of another library's env;
    search: the candidates for each peer's defaults; race: TD3 on Gymnasium's envs, and its peers;
    model: the model-based agent, in a few episodes of each problem;
    unseen: three agents on problems that their defaults were not tuned on;
    logs: policies from systems that are fitted to logs; log_size: a fit's time and memory;
    ablation: those agents without each of their safeguards"""
    width: int | None = None
    """the usual width; None means 4096 for Algorithm 1, and else 256"""
    num_seeds: int | None = None
    """the usual seed count; None means 20 for Algorithm 1, 3 for race, 1 for ablation, or 5"""
    problems: tuple[str, ...] = ()
    """a suite's rows, by name, or for ablation and search their agents; none means all"""
    rivals: bool = True
    """for race: run the peers too"""
    episodes: int = 200
    """episodes per seed in a timed run"""
    num_envs: int = 1024
    """copies in a timed vector env"""
    repeats: int = 3
    """timed runs of each case, taken in turns; the fastest counts"""
    plants: Path | None = None
    """for research, model and ablation: a folder of .mat files with A, B2 or B, C1 and D12"""
    against: Path | None = None
    """for commands: another checkout of this project, which runs each command too"""

    def run(self) -> None:
        with as_bad_input():
            self._validate()
        say(f"{platform.platform()}, Python {platform.python_version()}")
        for name in self.suites:
            suite: Callable[[], Rows] = getattr(self, name)
            with waiting(f"Measuring {name}"):
                rows = list(suite())
            print_table(name, rows)

    def commands(self) -> Rows:
        return whole_commands.commands(self.problems, self.repeats, self.against)

    def speed(self) -> Rows:
        if not (with_jax := find_spec("jax") is not None):
            say("JAX is left out: it needs the jax extra.")
        return linearized_suites.speed(self._timed_args(), self.repeats, with_jax)

    def scaling(self) -> Rows:
        return linearized_suites.scaling(self._timed_args(), self.repeats)

    def infinite(self) -> Rows:
        return linearized_suites.infinite(self._timed_args(), self.repeats)

    def envs(self) -> Rows:
        return env_suites.envs(self.num_envs, self.repeats)

    def oracles(self) -> Rows:
        return env_suites.oracles(self.repeats)

    def figure5(self) -> Rows:
        return linearized_suites.figure5(Args(**self._sizes(4096, 20)))

    def limits(self) -> Rows:
        return linearized_suites.limits(Args(**self._sizes(4096, 20)))

    def solve(self) -> Rows:
        return martingale_suites.solve(self._martingale_args(256, 5), self.problems)

    def research(self) -> Rows:
        known = research_suite.cases(self.plants)
        chosen = {name: known[name] for name in self.problems or known}
        return research_suite.research(
            self._martingale_args(256, 5), chosen, research_suite.EPISODES
        )

    def model(self) -> Rows:
        known = research_suite.cases(self.plants, research_suite.FEW_EPISODES)
        chosen = {name: known[name] for name in self.problems or known}
        return research_suite.research(ct_ac_model_based.Args(**self._sizes(256, 5)), chosen, 10)

    def unseen(self) -> Rows:
        return unseen_suite.unseen(self.problems, self.num_seeds or 5)

    def ablation(self) -> Rows:
        return ablation_suite.ablation(self.problems, self.plants, self._sizes(None, 1))

    def memory(self) -> Rows:
        return martingale_suites.memory(self._martingale_args(256, 5), self.episodes)

    def overhead(self) -> Rows:
        return env_suites.overhead(self.repeats)

    def search(self) -> Rows:
        return peer_search.search(self.problems)

    def race(self) -> Rows:
        return race_suite.race(self.problems, self.num_seeds or 3, self.rivals)

    def logs(self) -> Rows:
        return log_suite.logs(self.problems)

    def log_size(self) -> Rows:
        return log_suite.log_size(self.repeats)

    def _sizes(self, width: int | None, num_seeds: int) -> dict[str, Any]:
        """A suite's usual sizes, unless the flags give others."""
        width = width if self.width is None else self.width
        sizes = {"num_seeds": num_seeds if self.num_seeds is None else self.num_seeds}
        return sizes if width is None else sizes | {"width": width}

    def _martingale_args(self, width: int, num_seeds: int) -> ct_ac_martingale.Args:
        return ct_ac_martingale.Args(**self._sizes(width, num_seeds))

    def _timed_args(self) -> Args:
        sizes = self._sizes(4096, 20)
        return Args(**sizes, episodes=self.episodes, threads=1, backend="fused", eval_episodes=2)

    def _validate(self) -> None:
        self._timed_args().validate()
        checks.integer("--repeats", self.repeats, 1)
        checks.integer("--num-envs", self.num_envs, 1, 2**16)
        rows: dict[str, Collection[str]] = {
            "commands": whole_commands.COMMANDS,
            "solve": TARGETS,
            "search": peer_search.CANDIDATES,
            "race": race_suite.ROWS,
            "logs": log_suite.PROBLEMS,
            "unseen": unseen_suite.ROWS,
            "ablation": ablation_suite.STUDIES,
            "research": research_suite.cases(self.plants),
            "model": research_suite.cases(self.plants, research_suite.FEW_EPISODES),
        }
        for known in [rows[suite] for suite in self.suites if suite in rows] or [TARGETS]:
            if unknown := [name for name in self.problems if name not in known]:
                raise ValueError(f"--problems: {unknown[0]!r} is not one of {' '.join(known)}")
        if self.against and not (self.against / "agents/ct_ac_linearized.py").is_file():
            raise ValueError(f"--against {self.against}: it has no agents/ct_ac_linearized.py")
        if "commands" in self.suites and sys.platform == "win32":
            raise ValueError("--suites commands cannot measure a process on Windows")
        if {"search", "race"} & {*self.suites}:
            require_extra("This suite", "sb3_contrib", extra="peers")
        if {"logs", "log_size"} & {*self.suites}:
            require_extra("This suite", "pandas", extra="logs")
        if {"overhead", "race"} & {*self.suites}:
            require_extra("This suite", "mujoco", extra="mujoco")
