"""The time and the memory that training takes. The first row of each table is its header."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import ct_ac_infinite_width
import ct_ac_martingale
from benchmarks import floor
from benchmarks.measurement import (
    Measurement,
    fastest,
    in_fresh_process,
    measure,
    measure_jax,
)
from ct_ac_linearized import Args
from ct_core import CommonArgs
from ct_core.envs import make_problem
from ct_core.support import say
from ct_studies.output import Rows


def speed(usual: Args, repeats: int) -> Rows:
    if not (with_jax := find_spec("jax") is not None):
        say("JAX is left out: it needs the jax extra.")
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


def memory(usual: ct_ac_martingale.Args, episodes: int) -> Rows:
    yield "updates", "peak MB", "memory ratio"
    runs = [replace(usual, episodes=factor * episodes, batch_size=4) for factor in (1, 10, 100)]
    peaks = [measure(args).megabytes for args in runs]
    for args, peak in zip(runs, peaks, strict=True):
        yield f"{args.updates:,}", f"{peak:.0f}", f"{peak / peaks[0]:.2f}"
