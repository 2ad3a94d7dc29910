"""The tables of docs/ct_ac_martingale.md. The first row of each is its header."""

from collections.abc import Sequence
from dataclasses import replace

from ct_ac_martingale import Args
from ct_core.envs import make_problem
from ct_experiments.benchmark import race
from ct_experiments.benchmark.measurement import in_fresh_process, measure
from ct_experiments.benchmark.targets import TARGETS
from ct_experiments.output import Rows

RACES = ("paper", "d=8", "d=32", "dt=0.002")


def solve(usual: Args, problems: Sequence[str]) -> Rows:
    yield "problem", "episodes", "bound", "median", "worst", "below zero", "met", "s", "peak MB"
    for name in problems or TARGETS:
        target = TARGETS[name]
        result = measure(replace(_posed(name, usual), episodes=target.episodes))
        verdict = target.judge(result.summaries)
        yield (
            name,
            f"{target.episodes:,}",
            f"{target.figure.replace('_', ' ')} {target.bound:.2f}",
            f"{verdict.median:.3f}",
            f"{verdict.worst:.3f}",
            str(verdict.worse_than_zero),
            "yes" if verdict.met else "NO",
            f"{max(summary['train_seconds'] for summary in result.summaries):.0f}",
            f"{result.megabytes:.0f}",
        )


def memory(usual: Args, episodes: int) -> Rows:
    yield "updates", "peak MB", "memory ratio"
    runs = [replace(usual, episodes=factor * episodes, batch_size=4) for factor in (1, 10, 100)]
    peaks = [measure(args).megabytes for args in runs]
    for args, peak in zip(runs, peaks, strict=True):
        yield f"{args.updates:,}", f"{peak:.0f}", f"{peak / peaks[0]:.2f}"


def peers(usual: Args, problems: Sequence[str], cpu_cap: float) -> Rows:
    """The median seed of each. If it did not reach the goal, its effort is a lower bound."""
    from ct_experiments.benchmark.peers import ppo, sac

    yield "problem", "agent", "reached", "episodes", "CPU s", "speed-up on PPO", "best cost ratio"
    for name in problems or RACES:
        args = _posed(name, usual)
        # Our step is annealed over the budget, so a smaller budget is also a bolder start.
        budget = args.with_defaults(make_problem(args).sizes).episodes or 0
        entrants: dict[str, tuple[race.Entrant, Args]] = {
            "PPO": (ppo, args),
            "SAC": (sac, args),
            "ours": (race.martingale, args),
            f"ours, --episodes {budget // 10}": (
                race.martingale,
                replace(args, episodes=budget // 10),
            ),
        }
        results = {
            agent: in_fresh_process(_race_each_seed, *entrant, cpu_cap)
            for agent, entrant in entrants.items()
        }
        ppo_median = race.median(results["PPO"])
        for agent, finishes in results.items():
            median = race.median(finishes)
            over = "" if median.reached else "> "
            speed_up = f"{ppo_median.cpu_seconds / median.cpu_seconds:.1f}"
            yield (
                name,
                agent,
                f"{sum(finish.reached for finish in finishes)} of {len(finishes)}",
                f"{over}{median.episodes:,}",
                f"{over}{median.cpu_seconds:.3g}",
                ("" if ppo_median.reached else "> ") + speed_up if median.reached else "-",
                f"{median.best_cost_ratio:.2f}",
            )


def _race_each_seed(learner: race.Entrant, args: Args, cpu_cap: float) -> list[race.Finish]:
    seeds = range(args.seed, args.seed + args.num_seeds)
    return [race.race(learner, replace(args, seed=seed, num_seeds=1), cpu_cap) for seed in seeds]


def _posed(problem: str, args: Args) -> Args:
    return replace(args, env_id=TARGETS[problem].env_id, env_kwargs=TARGETS[problem].env_kwargs)
