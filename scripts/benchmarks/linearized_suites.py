"""Algorithm 1's tables, in docs/performance.md and on its own page. The first row is the header."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import ct_ac_infinite_width
from benchmarks import floor
from benchmarks.measurement import (
    Measurement,
    fastest,
    in_fresh_process,
    measure,
    measure_jax,
)
from ct_ac_linearized import Args
from ct_core import CommonArgs, Summary
from ct_core.envs import make_problem
from ct_studies.output import Rows


def speed(usual: Args, repeats: int, with_jax: bool) -> Rows:
    yield (
        *("d", "implementation", "seeds", "threads", "ms / seed-episode"),
        *("speed-up on baseline", "on the quicker JAX", "times the floor", "peak MB"),
    )
    rates = in_fresh_process(floor.measure_rates)
    for d in (1, 32):
        # The slow cases get fewer episodes, so that each takes a few seconds.
        long = replace(usual, data_dim=d)
        brief = replace(long, episodes=max(1, usual.updates // 10))
        batch = long if d == 1 else brief
        two_threads, alone = replace(batch, threads=2), replace(long, num_seeds=1)
        cases: list[tuple[str, Callable[[Args], Measurement], Args]] = [
            ("baseline", partial(measure, baseline=True), alone),
            *(("fused", measure, args) for args in (batch, two_threads, alone)),
            ("torch", measure, replace(brief, backend="torch")),
        ]
        if with_jax:
            together = partial(measure_jax, vmap=True)
            cases += [("JAX, vmap", together, args) for args in (batch, two_threads, alone)]
            cases += [("JAX, seed by seed", partial(measure_jax, vmap=False), batch)]
        results = fastest([partial(run, args) for _, run, args in cases], repeats)
        rows = list(zip(cases, results, strict=True))
        least = rates.floor_milliseconds(d, usual.width, make_problem(long).steps)
        for (name, _, args), (time, megabytes, _) in rows:
            rivals = [
                result.milliseconds / time
                for (other, _, its), result in rows
                if "JAX" in other and (its.num_seeds, its.threads) == (args.num_seeds, args.threads)
            ]
            ratios = results[0].milliseconds / time, min(rivals, default=None)
            floors = time * (args.threads or 1) / least
            yield d, name, args.num_seeds, args.threads, time, *ratios, floors, round(megabytes)
        name = f"floor: {rates.tanh:.2g} ns a tanh, {rates.multiply_add:.2g} ns a multiply-add"
        yield d, name, None, 1, least, results[0].milliseconds / least, None, 1, None


def scaling(usual: Args, repeats: int) -> Rows:
    yield "case", "ms / update", "time ratio", "peak MB", "memory ratio"
    usual = replace(usual, episodes=max(1, usual.updates // 4))
    cases = {
        "usual": usual,
        "10 x width": replace(usual, width=10 * usual.width),
        "10 x seeds": replace(usual, num_seeds=10 * usual.num_seeds),
        "10 x steps": replace(usual, dt=0.002),
        "256 x width, one seed": replace(usual, width=256 * usual.width, num_seeds=1),
    }
    results = fastest([partial(measure, args) for args in cases.values()], repeats)
    for (name, args), (time, megabytes, _) in zip(cases.items(), results, strict=True):
        ratio = time * args.num_seeds / (results[0].milliseconds * usual.num_seeds)
        yield name, time * args.num_seeds, ratio, round(megabytes), megabytes / results[0].megabytes


def infinite(usual: Args, repeats: int) -> Rows:
    yield "agent", "seeds", "episodes", "ms / seed-episode", "speed-up"
    wide = replace(usual, width=16 * usual.width, episodes=max(1, usual.updates // 10))
    limit = ct_ac_infinite_width.Args(width=wide.width, threads=1, eval_episodes=2)
    for seeds in (usual.num_seeds, 1):
        cases: list[tuple[str, CommonArgs]] = [
            (f"width {wide.width}", replace(wide, num_seeds=seeds)),
            ("limit", replace(limit, num_seeds=seeds, episodes=usual.updates)),
            ("limit", replace(limit, num_seeds=seeds, episodes=10 * usual.updates)),
        ]
        results = fastest([partial(measure, args) for _, args in cases], repeats)
        for (name, args), (time, _, _) in zip(cases, results, strict=True):
            yield name, seeds, args.episodes, time, results[0].milliseconds / time


def figure5(usual: Args) -> Rows:
    return _outcomes(usual, {f"d = {d}": {"data_dim": d} for d in (1, 2, 8, 32)})


def limits(usual: Args) -> Rows:
    cases: dict[str, dict[str, Any]] = {
        "defaults": {},
        "B = -1": {"env_kwargs": {"B": -1}},
        "s0 = -1": {"env_kwargs": {"x0_mean": -1}},
        "4 x the episodes": {"episodes": 4 * round(20 * usual.width**0.5)},
        "d = 32, width / 4": {"data_dim": 32, "width": max(1, usual.width // 4)},
        "d = 32, width / 16": {"data_dim": 32, "width": max(1, usual.width // 16)},
        "--alpha-critic 0": {"alpha_critic": 0.0},
        "--time-derivative path": {"time_derivative": "path"},
        "--scaling listing2": {"scaling": "listing2"},
        "--network canonical": {"network": "canonical"},
    }
    return _outcomes(usual, cases)


def _outcomes(usual: Args, cases: dict[str, dict[str, Any]]) -> Rows:
    """Train to the end with the default rule, and summarise the seeds that finish."""
    yield "case", "finished", "median return", "optimum", "median score", "lowest score"
    for name, flags in cases.items():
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


def _statistic(
    reduce: Callable[[list[Any]], float],
    summaries: Sequence[Summary],
    key: Literal["return", "optimal_return", "score"],
) -> str:
    return f"{reduce([summary[key] for summary in summaries]):.5g}" if summaries else "-"
