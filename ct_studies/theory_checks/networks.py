"""The gradient agent's networks: their kernels, and how far those move."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

import ct_ac_gradient as agent
import ct_core
import ct_theory
from ct_studies.output import without_a_trace
from ct_studies.plots import style
from ct_studies.problems import Flags
from ct_studies.theory_checks.findings import Finding, Plan, Rate, relative_error
from ct_theory.activations import ActivationName
from custom_envs.checks import Array

ACTIVATIONS: tuple[ActivationName, ...] = "relu", "erf", "tanh"
DEPTHS = 1, 2, 3
KERNEL_WIDTHS = 16, 64, 256, 1024
KERNEL_POINTS = np.random.default_rng(0).normal(size=(6, 3))

LAZY_WIDEST = 4096
# Every width takes the same steps, to the gradient time 5.
LAZY_FLAGS: Flags = {"alpha_actor": 10, "learning_rate": 1 / 16, "episodes": 640}


def kernel_errors(activation: ActivationName, depth: int, width: int, seeds: int) -> Array:
    """The relative error of each new network's own kernel, as a matrix on a few points."""
    d = KERNEL_POINTS.shape[1]
    limit = ct_theory.tangent_kernel(KERNEL_POINTS, KERNEL_POINTS, 1 / d, activation, depth)
    args = agent.Args(activation=activation, depth=depth, width=width, network="canonical")
    x = torch.tensor(KERNEL_POINTS[None], dtype=torch.float32)
    actors = (agent.Actor(args, ct_core.Sizes(d, 1), [seed]) for seed in range(seeds))
    own = [agent.tangent_kernel(actor, x).ravel() for actor in actors]
    return relative_error(own, limit.ravel())


def deep_kernels(plan: Plan) -> Finding:
    finding = Finding()
    rows = finding.tables["deep_kernels"] = [
        ("activation", "depth", *(f"error at width {width}" for width in KERNEL_WIDTHS), "slope")
    ]
    (panels,) = finding.panels("deep_kernels", 1, len(ACTIVATIONS), sharey=True)
    for activation, axes in zip(ACTIVATIONS, panels, strict=True):
        slopes = []
        for depth in DEPTHS:
            errors = [kernel_errors(activation, depth, n, plan.num_seeds) for n in KERNEL_WIDTHS]
            rate = Rate(KERNEL_WIDTHS, np.transpose(errors))
            rate.draw(axes, f"depth {depth}")
            rows.append((activation, depth, *rate.typical, rate))
            slopes.append(rate.slope)
        finding.between(f"{activation} kernels: slopes of the error in n", slopes, -0.65, -0.35)
        axes.set(xlabel="width n", ylabel="relative error of the kernel")
        style.finish(axes, activation)
    return finding


def real_runs(scaling: Any, width: int, seeds: int) -> tuple[Array, Array]:
    """Each seed's last `kernel_change`, and the (seeds, updates) returns."""
    args = agent.Args(env_id="ModulatedGain-v0", network="canonical", **LAZY_FLAGS)
    args = replace(args, scaling=scaling, width=width, num_seeds=seeds)
    with without_a_trace() as folder:
        runs = agent.train(replace(args, runs_dir=folder, eval_episodes=2, score_episodes=0))
        curves = [run.curves for run in runs]
    changes = [curve["kernel_change"][-1] for curve in curves]
    return np.array(changes), np.array([curve["discounted_return"] for curve in curves])


def lazy(plan: Plan) -> Finding:
    finding = Finding()
    widths = [width for width in plan.widths if width <= LAZY_WIDEST]
    seeds = min(plan.num_seeds, 6)
    rows = finding.tables["lazy"] = [
        ("scaling", *(f"kernel change at width {width}" for width in widths), "slope")
    ]
    ((left, right),) = finding.panels("lazy", 1, 2)
    for scaling, low, high in (("ntk", -1.3, -0.4), ("mean-field", -0.2, 0.2)):
        changes, returns = zip(*(real_runs(scaling, n, seeds) for n in widths), strict=True)
        rate = Rate(widths, np.transpose(changes))
        rate.draw(left, f"{scaling}, slope")
        rows.append((scaling, *rate.typical, rate))
        finding.between(f"{scaling}: slope of the kernel's change in n", [rate.slope], low, high)
        times = LAZY_FLAGS["learning_rate"] * np.arange(returns[-1].shape[1])
        right.plot(times, returns[-1].mean(axis=0), label=scaling)
    left.set(xlabel="width n", ylabel="relative change of the kernel")
    right.set(xlabel="gradient time", ylabel="return J")
    style.finish(left, "How far a real network's kernel moves")
    style.finish(right, f"Learning at width {widths[-1]}")
    return finding
