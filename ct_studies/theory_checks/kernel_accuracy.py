"""The kernels against adaptive quadrature, and the infinite-width agent's rule against them."""

import math
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.integrate import cubature

import ct_ac_infinite_width as limit
import ct_core
import ct_theory
from ct_studies.output import without_a_trace
from ct_studies.theory_checks.findings import Finding, Plan
from ct_theory.networks import tanh_derivative
from custom_envs.checks import Array

KERNELS: dict[str, Callable[[Array, Array, float], Array]] = {
    "N": ct_theory.nngp_kernel,
    "K": ct_theory.tangent_kernel,
    "dN/dx0": ct_theory.nngp_kernel_derivative,
    "dK/dx0": ct_theory.tangent_kernel_derivative,
}


def by_adaptive_quadrature(x: Array, y: Array, weight_variance: float) -> Array:
    """The four `KERNELS` of one pair from their definitions, over the plane of x and y.

    In polar coordinates, with the angles cut where W.x or W.y is 0: tanh' has its ridges there.
    """
    plane = np.linalg.qr(np.pad(np.column_stack([x, y]), ((0, 1), (0, 0))))[0][:-1]
    plane *= math.sqrt(weight_variance)

    def integrand(polar: Array) -> Array:
        radius, angle = polar.T
        W = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)]) @ plane.T
        (h, slope, curve), (h_y, slope_y) = (
            [tanh_derivative(W @ point, order) for order in range(count)]
            for point, count in ((x, 3), (y, 2))
        )
        change_of_K = (y[0] * slope + x @ y * W[:, 0] * curve) * slope_y
        terms = h * h_y, x @ y * slope * slope_y, W[:, 0] * slope * h_y, change_of_K
        return np.asarray(np.transpose(terms * (radius * np.exp(-(radius**2) / 2) / (3 * np.pi))))

    # Each term is even in W, so half a turn is enough.
    first, second = sorted(
        (math.atan2(*(point @ plane)[::-1]) + np.pi / 2) % np.pi for point in (x, y)
    )
    sectors = [(first, second), (second, first + np.pi)]
    return np.asarray(
        sum(
            cubature(integrand, [inner, low], [outer, high], rtol=1e-10, atol=1e-11).estimate
            for low, high in sectors
            for inner, outer in ((0, 0.1), (0.1, 8.5))
            if high > low
        )
    )


def errors_on_random_pairs(count: int, seed: int = 0) -> Array:
    """The (count, 4) errors, relative for values above 1, at norms from 0.1 to 100 and d <= 8."""
    rng, errors = np.random.default_rng(seed), []
    for _ in range(count):
        d = int(rng.choice([1, 2, 3, 8]))
        x, y = rng.normal(size=(2, d))
        if rng.random() < 0.3:  # nearly parallel, the hardest case
            y = x + 10 ** rng.uniform(-6, -1) * y
        x, y = (v / np.linalg.norm(v) * min(100, 10 ** rng.uniform(-1, 2.5)) for v in (x, y))
        expected = by_adaptive_quadrature(x, y, 1 / d)
        actual = [kernel(x[None], y[None], 1 / d).item() for kernel in KERNELS.values()]
        errors.append(np.abs(actual - expected) / np.maximum(1, np.abs(expected)))
    return np.array(errors)


def rule_error(d: int, norm: float, critic: bool, nodes: int | None = None) -> float:
    """The largest error of the agent's K on states of up to `norm`, over the largest K there."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(64, d))
    x *= np.linspace(0, norm, 64)[:, None] / np.linalg.norm(x, axis=1, keepdims=True)
    x = np.column_stack([x, rng.random(64)]) if critic else x
    W, weights = ct_theory.gaussian_rule(x.shape[1], nodes)
    network = ct_theory.LinearizedNetwork.from_weights(
        W / math.sqrt(d), np.sqrt(len(weights) * weights / 3)
    )
    exact = ct_theory.tangent_kernel(x, x, 1 / d)
    return float(np.abs(network.tangent_kernel(x, x) - exact).max() / exact.max())


def kernels(plan: Plan) -> Finding:
    finding, errors = Finding(), errors_on_random_pairs(4 * plan.num_seeds)
    points, peaks = np.random.default_rng(0).normal(size=(min(1000, plan.max_width // 4), 32)), []
    for kernel in KERNELS.values():
        tracemalloc.start()
        kernel(points, points, 1 / 32)
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    size = f"{len(points):,} x {len(points):,}"
    finding.tables["kernels"] = [
        ("kernel", f"largest error on {len(errors)} pairs", f"MB for {size}"),
        *zip(KERNELS, errors.max(axis=0), peaks, strict=True),
    ]
    finding.at_most("kernels: error against adaptive quadrature", errors.max(), 1e-8)
    finding.at_most(f"kernels: MB allocated for {size}", max(peaks), 1000)

    cases = [(role, factor) for role in ("actor", "critic") for factor in (1, 10)]
    finding.tables["quadrature_rule"] = [
        ("d", *(f"{role}, norm {factor} sqrt(d)" for role, factor in cases)),
        *(
            (d, *(rule_error(d, factor * d**0.5, role == "critic") for role, factor in cases))
            for d in (1, 2, 8, 32)
        ),
    ]
    return finding


def errors_along_a_run(**flags: Any) -> tuple[Array, Array]:
    """At some episodes of the limit's run: their numbers, and the actor's and the critic's error.

    That is the largest error of K, between that episode's inputs and those of it and the first, as
    a share of the largest K there.
    """
    episodes: dict[int, Array] = {}

    def note(run: ct_core.Run[Any]) -> None:
        if run.episodes in (1, 8, 64, run.args.episodes):
            episodes[run.episodes] = run.envs.play(run.actor)[0, 0].double().numpy()

    with without_a_trace() as folder, ct_core.observing(note):
        (run,) = limit.train(
            limit.Args(runs_dir=folder, eval_episodes=2, score_episodes=0, **flags)
        )
        stored, dt, errors = run.state, run.config["env_keywords"]["dt"], []
    for role in ("actor", "critic"):
        W, C = (stored[role][name][0].double().numpy() for name in ("first_layer", "head"))
        network, (steps, d) = ct_theory.LinearizedNetwork.from_weights(W, C[0]), episodes[1].shape
        times = np.arange(steps) * dt
        inputs = [np.column_stack([s, times])[:, : len(W)] for s in episodes.values()]
        for x in inputs:
            exact = ct_theory.tangent_kernel(x, y := np.vstack([x, inputs[0]]), 1 / d)
            errors.append(np.abs(network.tangent_kernel(x, y) - exact).max() / exact.max())
    return np.array(list(episodes)), np.reshape(errors, (2, -1))


def visited_kernel(plan: Plan) -> Finding:
    finding, seeds = Finding(), range(1, min(plan.num_seeds, 3) + 1)
    ((axes,),) = finding.panels("visited_kernel", 1, 1)
    rows = finding.tables["visited_kernel"] = [("d", "start", "actor", "critic")]
    for d, spread in ((8, 0), (32, 0), (8, 1)):
        flags = {"data_dim": d, "env_kwargs": {"x0_std": spread}}
        episodes, errors = zip(*(errors_along_a_run(seed=s, **flags) for s in seeds), strict=True)
        worst, start = np.max(errors, axis=0), "random" if spread else "fixed"
        rows.append((d, start, *worst.max(axis=1)))
        axes.loglog(episodes[0], worst.max(axis=0), "o-", label=f"d = {d}, {start} start")
        if not spread:
            finding.at_most(f"the limit's kernel on visited states, d = {d}", worst.max(), 0.001)
    axes.set(title="The limit's kernel along a run", xlabel="episode", ylabel="largest error")
    axes.legend(fontsize=8)
    return finding
