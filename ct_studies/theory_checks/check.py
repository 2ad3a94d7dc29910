"""The command that measures the theory's claims, prints them and draws them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from ct_core.support import as_bad_input, print_table, say, waiting
from ct_studies import output
from custom_envs import checks

Check = Literal[
    "kernels",
    "same_noise",
    "own_kernel",
    "fresh_noise",
    "gaussian",
    "coupled",
    "mean_curves",
    "orders",
    "one_path",
    "many_dimensions",
    "visited_kernel",
    "scores_against_dt",
    "flow",
    "flow_speed",
    "deep_kernels",
    "deep_flow",
    "lazy",
    "gradient_scores",
]


@dataclass
class CheckTheory:
    """Measure the claims of docs/theory.md on real networks. Exits with 1 if one is not met."""

    checks: tuple[Check, ...] = get_args(Check)
    """kernels: against adaptive quadrature; same_noise, own_kernel, fresh_noise: the one-step law;
    gaussian: an untrained network's output; coupled, mean_curves: learning at finite and infinite
    width; orders: the Ito-Taylor schemes and Lemma 4.2; one_path: the error in dt on one Brownian
    path; many_dimensions: the one-step law there; visited_kernel: the limit's on a run's states;
    scores_against_dt: three agents';
    flow, deep_flow: the flow against networks; flow_speed: its time against theirs; deep_kernels:
    the limit's against networks' own; lazy: how far those move; gradient_scores: that agent's"""
    out: Path = Path("runs/theory")
    """the folder for the figures (PNG) and the tables (CSV)"""
    max_width: int = 2**16
    """the widths are 64, 256, ... up to this; below 65536, error bounds grow as n^(-1/2)"""
    num_seeds: int = 32
    """networks at each width; with few seeds or widths, a slope may miss its range by chance"""
    curve_seeds: int = 100
    """seeds in the mean curves from independent starts"""
    step: float = 0.1
    """the one-step law's eta, as a multiple of the agent's default 1 / sqrt(width)"""

    def run(self) -> bool:
        """Whether every claim is met."""
        with as_bad_input():
            checks.integer("--max-width", self.max_width, 1024, 2**18)
            checks.integer("--num-seeds", self.num_seeds, 2, 256)
            checks.integer("--curve-seeds", self.curve_seeds, 2, 4096)
            if not 1e-6 <= self.step <= 1:
                raise ValueError(f"--step must be from 1e-6 to 1, got {self.step}")
        output.require_extra("ticks check-theory", "matplotlib", extra="render")
        output.make_folder("--out", self.out)
        from ct_studies.theory_checks import (
            curves,
            flow,
            gaussian,
            kernel_accuracy,
            many_dimensions,
            networks,
            one_step,
            orders,
            small_ticks,
        )
        from ct_studies.theory_checks.findings import Plan

        measure = {
            "kernels": kernel_accuracy.kernels,
            "same_noise": one_step.same_noise,
            "own_kernel": one_step.own_kernel,
            "fresh_noise": one_step.fresh_noise,
            "gaussian": gaussian.gaussian,
            "coupled": curves.coupled,
            "mean_curves": curves.mean_curves,
            "orders": orders.orders,
            "one_path": small_ticks.one_path,
            "many_dimensions": many_dimensions.many_dimensions,
            "visited_kernel": kernel_accuracy.visited_kernel,
            "scores_against_dt": small_ticks.scores_against_dt,
            "flow": flow.flow,
            "flow_speed": flow.flow_speed,
            "deep_kernels": networks.deep_kernels,
            "deep_flow": flow.deep_flow,
            "lazy": networks.lazy,
            "gradient_scores": networks.gradient_scores,
        }
        plan, claims = Plan(self.max_width, self.num_seeds, self.curve_seeds, self.step), []
        for name in self.checks:
            with waiting(f"Measuring {name}"):
                finding = measure[name](plan)
            for title, rows in finding.tables.items():
                print_table(title, rows)
            output.save(self.out, finding.tables | finding.series, finding.figures)
            claims += finding.claims
        verdicts = [(text, measured, "yes" if met else "NO") for text, measured, met in claims]
        print_table("claims", [("claim", "measured", "met"), *verdicts])
        say(f"Saved in {self.out}")
        return all(claim.met for claim in claims)
