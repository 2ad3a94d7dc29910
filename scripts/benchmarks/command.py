"""The flags of scripts/benchmark.py, and the suite that each name stands for."""

import platform
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import ct_ac_martingale
from benchmarks import env_suites, learning_suites, log_suite, speed_suites, trials, whole_commands
from benchmarks.real_logs import real_logs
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
    "q_learning",
    "model",
    "solver",
    "backprop",
    "sensors",
    "unseen",
    "ablation",
    "memory",
    "overhead",
    "search",
    "race",
    "logs",
    "hidden_logs",
    "real_logs",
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
    search: the candidates for each peer's defaults; race: TD3 on Gymnasium's envs, and PPO;
    q_learning: that agent, on the problems of its page;
    model: the model-based agent, in a few episodes of each problem;
    solver: ticks solve on each problem; backprop: its time beside that of training in JAX;
    sensors: the solver and the martingale agent on plants that hide their state;
    unseen: three agents on problems that their defaults were not tuned on;
    logs: policies from systems that are fitted to logs; log_size: a fit's time and memory;
    hidden_logs: the same for plants that hide states; real_logs: fits beside ARX and SIPPY;
    ablation: those agents without each of their safeguards"""
    width: int | None = None
    """the width, in place of a suite's own"""
    num_seeds: int | None = None
    """the seeds of each run, in place of a suite's own number"""
    problems: tuple[str, ...] = ()
    """a suite's rows, by their names or by the part before the first /; none means all"""
    episodes: int = 200
    """episodes per seed in a timed run"""
    num_envs: int = 1024
    """copies in a timed vector env"""
    repeats: int = 3
    """timed runs of each case, taken in turns; the fastest counts"""
    plants: Path | None = None
    """for research, model and ablation: a folder of .mat files with A, B2 or B, C1 and D12"""
    logs: Path = Path("logs")
    """for real_logs: the folder of the four published logs"""
    against: Path | None = None
    """for commands: another checkout of this project, which runs each command too"""

    def run(self) -> None:
        with as_bad_input():
            self._validate()
        say(f"{platform.platform()}, Python {platform.python_version()}")
        for name in self.suites:
            if name in (learning := self._learning()):
                rows = list(trials.tabulate(self._chosen(learning[name]), self._sizes()))
            else:
                with waiting(f"Measuring {name}"):
                    rows = list(self._timing()[name])
            print_table(name, rows)

    def _learning(self) -> dict[str, learning_suites.Trials]:
        return {
            "figure5": learning_suites.figure5(),
            "limits": learning_suites.limits(),
            "solve": learning_suites.solve(),
            "research": learning_suites.research(self.plants),
            "q_learning": learning_suites.q_learning(),
            "model": learning_suites.model(self.plants),
            "solver": learning_suites.solver(),
            "sensors": learning_suites.sensors(),
            "unseen": learning_suites.unseen(),
            "ablation": learning_suites.ablation(self.plants),
            "search": learning_suites.search(),
            "race": learning_suites.race(),
        }

    def _timing(self) -> dict[str, Rows]:
        """Generators, which measure nothing until they are read."""
        timed = self._timed_args()
        martingale = ct_ac_martingale.Args(**self._sizes(width=256, num_seeds=5))
        return {
            "commands": whole_commands.commands(self.problems, self.repeats, self.against),
            "speed": speed_suites.speed(timed, self.repeats),
            "scaling": speed_suites.scaling(timed, self.repeats),
            "infinite": speed_suites.infinite(timed, self.repeats),
            "memory": speed_suites.memory(martingale, self.episodes),
            "envs": env_suites.envs(self.num_envs, self.repeats),
            "oracles": env_suites.oracles(self.repeats),
            "overhead": env_suites.overhead(self.repeats),
            "backprop": _beside_backprop(),
            "logs": log_suite.logs(self.problems),
            "hidden_logs": log_suite.hidden_logs(),
            "real_logs": real_logs(self.logs),
            "log_size": log_suite.log_size(self.repeats),
        }

    def _chosen(self, suite: learning_suites.Trials) -> learning_suites.Trials:
        """A row comes with the rows that it is compared with."""
        names = [row for row in suite if not self.problems or _names_of(row) & {*self.problems}]
        rivals = [row for name in names for target in suite[name].targets for row in target.rivals]
        return {row: suite[row] for row in suite if row in names + rivals}

    def _sizes(self, **usual: int) -> dict[str, Any]:
        sizes = {"width": self.width, "num_seeds": self.num_seeds}
        return usual | {name: size for name, size in sizes.items() if size is not None}

    def _timed_args(self) -> Args:
        sizes = self._sizes(width=4096, num_seeds=20)
        return Args(**sizes, episodes=self.episodes, threads=1, backend="fused", eval_episodes=2)

    def _validate(self) -> None:
        self._timed_args().validate()
        checks.integer("--repeats", self.repeats, 1)
        checks.integer("--num-envs", self.num_envs, 1, 2**16)
        rows: dict[str, Collection[str]] = {"commands": whole_commands.COMMANDS}
        rows |= {"logs": log_suite.PROBLEMS} | self._learning()
        for known in [rows[suite] for suite in self.suites if suite in rows] or [()]:
            for name in set(self.problems).difference(*map(_names_of, known)):
                firsts = dict.fromkeys(row.partition("/")[0] for row in known)
                raise ValueError(f"--problems: {name!r} is not one of {' '.join(firsts)}")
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


def _beside_backprop() -> Rows:
    require_extra("This suite", "jax", extra="jax")
    from benchmarks import backprop

    yield from backprop.race(learning_suites.UNSEEN_BY_THE_SOLVER)


def _names_of(row: str) -> set[str]:
    return {row, row.partition("/")[0]}
