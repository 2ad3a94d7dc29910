"""The measurements that the docs quote."""

import platform
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from gymnasium import VectorizeMode

import ct_ac_infinite_width
import ct_ac_martingale
from ct_ac_linearized import Args
from ct_core import Summary
from ct_core.errors import as_bad_input
from ct_core.report import say, waiting
from ct_experiments import martingale_suites
from ct_experiments.env_timing import steps_per_second, timed_oracle
from ct_experiments.martingale_suites import RACES, Rows
from ct_experiments.measurement import AgentArgs, Measurement, measure
from ct_experiments.output import print_table, require_extra
from ct_experiments.targets import TARGETS
from custom_envs import BUILT_IN_SYSTEMS, checks

Suite = Literal[
    "speed",
    "scaling",
    "infinite",
    "envs",
    "oracles",
    "figure5",
    "limits",
    "solve",
    "memory",
    "peers",
]


@dataclass
class Benchmark:
    """Measure the agents and the envs, and print Markdown tables."""

    suites: tuple[Suite, ...] = ("speed", "scaling", "infinite", "envs", "oracles")
    """speed: both backends and the baseline; scaling: ten times the width, seeds and steps;
    infinite: the infinite-width agent and a network of 16 times the width;
    envs: the native vector env and SyncVectorEnv; oracles: each built-in env's;
    figure5: scores for d = 1, 2, 8, 32; limits: where the printed rule fails, and its readings;
    solve: the martingale agent on each problem; memory: its peak against the number of updates;
    peers: its effort to reach a cost ratio of 1.1, beside PPO's and SAC's"""
    width: int | None = None
    """the usual width; None means 4096 for Algorithm 1, 1024 for solve and memory, 128 for peers"""
    num_seeds: int | None = None
    """the usual seed count; None means 20 for Algorithm 1, 5 for solve and memory, 3 for peers"""
    problems: tuple[str, ...] = ()
    """the rows of solve and peers to measure, by name; none means all"""
    cpu_cap: float = 120.0
    """the CPU seconds after which a seed in peers gives up"""
    episodes: int = 200
    """episodes per seed in a timed run"""
    num_envs: int = 1024
    """copies in a timed vector env"""
    repeats: int = 3
    """timed runs of each case, taken in turns; the fastest counts"""

    def run(self) -> None:
        with as_bad_input():
            self._validate()
        say(f"{platform.platform()}, Python {platform.python_version()}")
        for name in self.suites:
            suite: Callable[[], Rows] = getattr(self, name)
            with waiting(f"Measuring {name}"):
                rows = list(suite())
            print_table(name, rows)

    def speed(self) -> Rows:
        yield "d", "implementation", "seeds", "threads", "ms / seed-episode", "speed-up", "peak MB"
        for d in (1, 32):
            usual = replace(self._timed_args(), data_dim=d)
            # The slow cases get fewer episodes, so that each takes a few seconds.
            brief = replace(usual, episodes=max(1, self.episodes // 10))
            fused = usual if d == 1 else brief
            cases = [
                ("baseline", replace(usual, num_seeds=1)),
                ("fused", fused),
                ("fused", replace(fused, threads=2)),
                ("fused", replace(usual, num_seeds=1)),
                ("torch", replace(brief, backend="torch")),
            ]
            results = self._fastest(cases)
            for (name, args), result in zip(cases, results, strict=True):
                yield (
                    *map(str, (d, name, args.num_seeds, args.threads)),
                    f"{result.milliseconds:.3g}",
                    f"{results[0].milliseconds / result.milliseconds:.1f}",
                    f"{result.megabytes:.0f}",
                )

    def scaling(self) -> Rows:
        yield "case", "ms / update", "time ratio", "peak MB", "memory ratio"
        usual = replace(self._timed_args(), episodes=max(1, self.episodes // 4))
        cases = {
            "usual": usual,
            "10 x width": replace(usual, width=10 * self._width),
            "10 x seeds": replace(usual, num_seeds=10 * self._num_seeds),
            "10 x steps": replace(usual, dt=0.002),
            "256 x width, one seed": replace(usual, width=256 * self._width, num_seeds=1),
        }
        results = self._fastest([("fused", args) for args in cases.values()])
        first = results[0]
        for (name, args), result in zip(cases.items(), results, strict=True):
            per_update = result.milliseconds * args.num_seeds
            yield (
                name,
                f"{per_update:.3g}",
                f"{per_update / (first.milliseconds * usual.num_seeds):.2f}",
                f"{result.megabytes:.0f}",
                f"{result.megabytes / first.megabytes:.2f}",
            )

    def infinite(self) -> Rows:
        yield "agent", "seeds", "episodes", "ms / seed-episode", "speed-up"
        wide = replace(
            self._timed_args(), width=16 * self._width, episodes=max(1, self.episodes // 4)
        )
        names = "width", "num_seeds", "episodes", "threads", "eval_episodes"
        limit = ct_ac_infinite_width.Args(**{name: getattr(wide, name) for name in names})
        groups: list[list[tuple[str, AgentArgs]]] = [
            [
                (f"width {wide.width}", replace(wide, num_seeds=seeds)),
                ("limit", replace(limit, num_seeds=seeds, episodes=self.episodes)),
                ("limit", replace(limit, num_seeds=seeds, episodes=10 * self.episodes)),
            ]
            for seeds in (self._num_seeds, 1)
        ]
        for cases in groups:
            results = self._fastest(cases)
            for (name, args), result in zip(cases, results, strict=True):
                yield (
                    *map(str, (name, args.num_seeds, args.episodes)),
                    f"{result.milliseconds:.3g}",
                    f"{results[0].milliseconds / result.milliseconds:.1f}",
                )

    def envs(self) -> Rows:
        yield "env", "native steps / s", "SyncVectorEnv steps / s", "speed-up"
        modes = VectorizeMode.VECTOR_ENTRY_POINT, VectorizeMode.SYNC
        for env_id in BUILT_IN_SYSTEMS:
            rounds = [
                [steps_per_second(env_id, self.num_envs, mode) for mode in modes]
                for _ in range(self.repeats)
            ]
            native, sync = map(max, zip(*rounds, strict=True))
            yield env_id, f"{native:,.0f}", f"{sync:,.0f}", f"{native / sync:.1f}"

    def oracles(self) -> Rows:
        yield "env", "seconds", "optimum", "grid error"
        for env_id in BUILT_IN_SYSTEMS:
            runs = (timed_oracle(env_id) for _ in range(self.repeats))
            seconds, oracle = min(runs, key=lambda run: run[0])
            figures = f"{oracle.expected_return:.5g}", f"{oracle.grid_error:.1g}"
            yield env_id, f"{seconds:.2g}", *figures

    def figure5(self) -> Rows:
        yield from self._outcomes({f"d = {d}": {"data_dim": d} for d in (1, 2, 8, 32)})

    def limits(self) -> Rows:
        default_episodes = round(20 * self._width**0.5)
        yield from self._outcomes(
            {
                "defaults": {},
                "B = -1": {"env_kwargs": {"B": -1}},
                "s0 = -1": {"env_kwargs": {"x0_mean": -1}},
                "4 x the episodes": {"episodes": 4 * default_episodes},
                "d = 32, width / 4": {"data_dim": 32, "width": max(1, self._width // 4)},
                "d = 32, width / 16": {"data_dim": 32, "width": max(1, self._width // 16)},
                "--alpha-critic 0": {"alpha_critic": 0.0},
                "--time-derivative path": {"time_derivative": "path"},
                "--scaling listing2": {"scaling": "listing2"},
                "--network canonical": {"network": "canonical"},
            }
        )

    def solve(self) -> Rows:
        return martingale_suites.solve(self._martingale_args(1024, 5), self.problems)

    def memory(self) -> Rows:
        return martingale_suites.memory(self._martingale_args(1024, 5), self.episodes)

    def peers(self) -> Rows:
        return martingale_suites.peers(self._martingale_args(128, 3), self.problems, self.cpu_cap)

    @property
    def _width(self) -> int:
        return 4096 if self.width is None else self.width

    @property
    def _num_seeds(self) -> int:
        return 20 if self.num_seeds is None else self.num_seeds

    def _martingale_args(self, width: int, num_seeds: int) -> ct_ac_martingale.Args:
        return ct_ac_martingale.Args(
            width=self.width or width, num_seeds=self.num_seeds or num_seeds
        )

    def _validate(self) -> None:
        self._timed_args().validate()
        checks.integer("--repeats", self.repeats, 1)
        checks.integer("--num-envs", self.num_envs, 1, 2**16)
        checks.number("--cpu-cap", self.cpu_cap, positive=True)
        known = RACES if "peers" in self.suites else TARGETS
        if unknown := [name for name in self.problems if name not in known]:
            raise ValueError(f"--problems: {unknown[0]!r} is not one of {' '.join(known)}")
        if "peers" in self.suites:
            require_extra("--suites peers", "stable_baselines3", extra="peers")

    def _outcomes(self, cases: dict[str, dict[str, Any]]) -> Rows:
        """Train to the end with the default rule, and summarise the seeds that finish."""
        yield "case", "finished", "median return", "optimum", "median score", "lowest score"
        for name, flags in cases.items():
            usual = Args(width=self._width, num_seeds=self._num_seeds)
            summaries = measure(replace(usual, **flags)).summaries
            done = [summary for summary in summaries if summary["status"] == "finished"]
            yield (
                name,
                f"{len(done)} of {len(summaries)}",
                _statistic(statistics.median, done, "return"),
                _statistic(statistics.median, summaries, "optimal_return"),
                _statistic(statistics.median, done, "score"),
                _statistic(min, done, "score"),
            )

    def _timed_args(self) -> Args:
        return Args(
            width=self._width,
            num_seeds=self._num_seeds,
            episodes=self.episodes,
            threads=1,
            backend="fused",
            eval_episodes=2,
        )

    def _fastest(self, cases: Sequence[tuple[str, AgentArgs]]) -> list[Measurement]:
        """Other load only ever adds time, and taking turns spreads its changes over all cases."""
        rounds = [
            [measure(args, baseline=name == "baseline") for name, args in cases]
            for _ in range(self.repeats)
        ]
        return [
            Measurement(
                min(run.milliseconds for run in runs),
                max(run.megabytes for run in runs),
                runs[0].summaries,
            )
            for runs in zip(*rounds, strict=True)
        ]


def _statistic(
    reduce: Callable[[list[Any]], float],
    summaries: Sequence[Summary],
    key: Literal["return", "optimal_return", "score"],
) -> str:
    return f"{reduce([summary[key] for summary in summaries]):.5g}" if summaries else "-"
