"""The command that measures the theory's claims, prints them and draws them."""

import functools
import pickle
import pkgutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ct_core.support import as_bad_input, print_table, say, thread_limit
from ct_studies import output
from ct_studies.parts import check_workers, run_parts
from custom_envs import checks

if TYPE_CHECKING:
    from ct_studies.theory_checks.findings import Plan

# Each check is a function in this module. The longest come first, so that the workers end together.
MODULES = {
    "flow": "flow",
    "band": "band",
    "same_noise": "one_step",
    "coupled": "curves",
    "many_dimensions": "many_dimensions",
    "deep_flow": "flow",
    "lazy": "networks",
    "fresh_noise": "one_step",
    "mean_curves": "curves",
    "own_kernel": "one_step",
    "orders": "orders",
    "deep_kernels": "networks",
    "visited_kernel": "kernel_accuracy",
    "kernels": "kernel_accuracy",
    "gaussian": "gaussian",
    "one_path": "small_ticks",
}
if TYPE_CHECKING:
    Check = str
else:
    Check = Literal[*MODULES]


@dataclass
class CheckTheory:
    """Measure the claims of docs/theory.md on real networks. Exits with 1 if one is not met."""

    checks: tuple[Check, ...] = tuple(MODULES)
    """kernels: against adaptive quadrature; same_noise, own_kernel, fresh_noise: the one-step law;
    gaussian: an untrained network's output; coupled, mean_curves: learning at finite and infinite
    width; orders: the Ito-Taylor schemes and Lemma 4.2; one_path: the error in dt on one Brownian
    path; many_dimensions: the one-step law there; visited_kernel: the limit's on a run's states;
    flow, deep_flow: the flow against networks; band: its spread of seeds against theirs;
    deep_kernels: the limit's against networks' own; lazy: how far those move"""
    out: Path = Path("runs/theory")
    """the folder for the figures (PNG) and the tables (CSV)"""
    max_width: int = 2**16
    """the widths are 64, 256, ... up to this; below 65536, error bounds grow as n^(-1/2)"""
    num_seeds: int = 32
    """networks at each width; with few seeds or widths, a slope may miss its range by chance"""
    curve_seeds: int = 100
    """seeds in the mean curves from independent starts, and in the band"""
    step: float = 0.1
    """the one-step law's eta, as a multiple of the agent's default 1 / sqrt(width)"""
    workers: int | None = None
    """processes; None means one per core"""

    def run(self) -> bool:
        """Whether every claim is met."""
        with as_bad_input():
            checks.integer("--max-width", self.max_width, 1024, 2**18)
            checks.integer("--num-seeds", self.num_seeds, 2, 256)
            checks.integer("--curve-seeds", self.curve_seeds, 2, 4096)
            if not 1e-6 <= self.step <= 1:
                raise ValueError(f"--step must be from 1e-6 to 1, got {self.step}")
        check_workers(self.workers)
        output.require_extra("ticks check-theory", "matplotlib", extra="render")
        output.make_folder("--out", self.out)
        from ct_studies.theory_checks.findings import Plan

        plan = Plan(self.max_width, self.num_seeds, self.curve_seeds, self.step)
        claims = []
        with tempfile.TemporaryDirectory() as folder:
            files = {name: Path(folder, name) for name in MODULES if name in self.checks}
            jobs = [functools.partial(_measure, file, plan, self.out) for file in files.values()]
            for job, ending in run_parts(jobs, self.workers):
                file, *_ = job.args
                if ending:
                    claims.append((file.name, ending, False))
                    continue
                tables, found = pickle.loads(file.read_bytes())
                for title, rows in tables.items():
                    print_table(title, rows)
                claims += found
        verdicts = [(text, measured, "yes" if met else "NO") for text, measured, met in claims]
        print_table("claims", [("claim", "measured", "met"), *verdicts])
        say(f"Saved in {self.out}")
        return all(met for *_, met in claims)


def _measure(file: Path, plan: "Plan", out: Path) -> None:
    """Run the check that `file` is named for, and leave there what is to be printed."""
    check = pkgutil.resolve_name(f"{__package__}.{MODULES[file.name]}:{file.name}")
    with thread_limit(1):
        finding = check(plan)
    output.save(out, finding.tables | finding.series, finding.figures)
    file.write_bytes(pickle.dumps((finding.tables, finding.claims)))
