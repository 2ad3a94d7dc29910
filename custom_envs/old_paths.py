"""Import paths of earlier releases, for all our packages. New code does not use them."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An old module: the module that stands for it now, then any others that hold some of its names.
MOVED = {
    "ct_core": "ct_core ct_coupling",
    "ct_core.args": "ct_core.flags.args",
    "ct_core.checkpoint": "ct_core.storage.checkpoint",
    "ct_core.config": "ct_core.storage.config",
    "ct_core.coupling": "ct_coupling",
    "ct_core.dashboards": "ct_core.record.dashboards",
    "ct_core.env_batch": "ct_core.envs.env_batch",
    "ct_core.errors": "ct_core.support.errors",
    "ct_core.fused": "ct_core.nets.fused.layer ct_core.nets.fused.layer_check",
    "ct_core.gym_lockstep": "ct_core.envs.gym_lockstep",
    "ct_core.kernels": "ct_core.released.kernels",
    "ct_core.lanes": "ct_core.released.lanes",
    "ct_core.loading": "ct_core.storage.loading ct_core.nets",
    "ct_core.network": "ct_core.nets.network ct_core.flags",
    "ct_core.problem": "ct_core.envs.problem",
    "ct_core.process": "ct_core.support.process",
    "ct_core.report": "ct_core.record.report ct_core.support",
    "ct_core.run_folder": "ct_core.storage.run_folder",
    "ct_core.scoring": "ct_core.record.scoring ct_core.result ct_core.storage",
    "ct_core.seed_log": "ct_core.record.seed_log ct_core.storage",
    "ct_core.seeding": "ct_core.support.seeding",
    "ct_core.startup": "ct_core.record.startup",
    "ct_core.threads": "ct_core.nets.fused.threads",
    "ct_core.video": "ct_core.record.video",
    "ct_experiments": "ct_experiments",
    "ct_experiments.baseline": "ct_experiments.benchmark.baseline",
    "ct_experiments.benchmark": "ct_experiments.benchmark ct_experiments.benchmark.command",
    "ct_experiments.env_timing": "ct_experiments.benchmark.env_suites",
    "ct_experiments.floor": "ct_experiments.benchmark.floor",
    "ct_experiments.jax_peer": "ct_experiments.benchmark.jax_peer",
    "ct_experiments.linearized_suites": "ct_experiments.benchmark.linearized_suites",
    "ct_experiments.martingale_suites": "ct_experiments.benchmark.martingale_suites",
    "ct_experiments.measurement": "ct_experiments.benchmark.measurement",
    "ct_experiments.peers": "ct_experiments.benchmark.peers",
    "ct_experiments.race": "ct_experiments.benchmark.race",
    "ct_experiments.targets": "ct_experiments.benchmark.targets",
    "ct_experiments.theory": "ct_experiments.theory_checks",
    "ct_experiments.theory.check": "ct_experiments.theory_checks.check",
    "ct_experiments.theory.curves": "ct_experiments.theory_checks.curves",
    "ct_experiments.theory.findings": "ct_experiments.theory_checks.findings",
    "ct_experiments.theory.gaussian": "ct_experiments.theory_checks.gaussian",
    "ct_experiments.theory.kernel_accuracy": "ct_experiments.theory_checks.kernel_accuracy",
    "ct_experiments.theory.one_step": "ct_experiments.theory_checks.one_step",
    "ct_experiments.theory.orders": "ct_experiments.theory_checks.orders",
    "ct_experiments.theory.real_step": "ct_experiments.theory_checks.real_step",
    "custom_envs": "custom_envs",
    "custom_envs.coefficients": "custom_envs.sde.coefficients",
    "custom_envs.control_affine": "custom_envs.sde.system custom_envs.sde.integrators",
    "custom_envs.evaluation": "custom_envs.interfaces.evaluation",
    "custom_envs.lockstep": "custom_envs.sde.lockstep",
    "custom_envs.oracles": "custom_envs.oracles custom_envs.optimum",
    "custom_envs.oracles.grid.episodes": "custom_envs.sde.simulation",
    "custom_envs.paths": "custom_envs.sde.paths custom_envs.sde.episode",
    "custom_envs.single_env": "custom_envs.interfaces.single_env",
    "custom_envs.unwrapping": "custom_envs.interfaces.unwrapping",
    "custom_envs.vector_env": "custom_envs.interfaces.vector_env",
}
RENAMED = {"euler_maruyama_step": "transition"}


def serve(old: str) -> None:
    """Let the module that stands for `old` give out the names and modules that have left it."""
    first, *others = MOVED[old].split()

    def old_attribute(name: str) -> Any:
        if f"{old}.{name}" in MOVED:
            return importlib.import_module(f"{old}.{name}")
        for path in () if name.startswith("__") else others:
            if (new := RENAMED.get(name, name)) in vars(module := importlib.import_module(path)):
                return vars(module)[new]
        raise AttributeError(f"module {first!r} has no attribute {name!r}")

    vars(importlib.import_module(first))["__getattr__"] = old_attribute


class _Finder(MetaPathFinder, Loader):
    """Makes an old path another name of the module itself, so that a patch still takes effect."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if MOVED.get(name, name).split()[0] != name else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__].split()[0])
        serve(module.__name__)


sys.meta_path.insert(0, _Finder())
