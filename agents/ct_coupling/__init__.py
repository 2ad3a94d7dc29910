"""--init-from: give an infinitely wide run the initial functions and the flags of a finite one."""

import math
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

import torch
import tyro

from ct_core import BadInputError, CommonArgs
from ct_core.envs import make_problem, stored_problem, with_a_fresh_step
from ct_core.flags import check_weight_count
from ct_core.nets import State
from ct_core.storage import ADJUSTABLE, ROLES, Checkpoint, Networks, RunFolder, stored_args
from ct_core.support import as_bad_input, flag, say

__all__ = ["CoupledArgs"]

# The flags that say where and how a run is carried out. The others say what it computes.
_NOT_TAKEN = {*ADJUSTABLE, "exp_name", "runs_dir", "resume", "env_file", "init_from"}
_NOT_TAKEN |= {"env_keys", "env_fingerprint", "seed_loop"}
_NOT_TAKEN -= {"episodes"}


@dataclass
class CoupledArgs(CommonArgs):
    """The flags of an agent whose networks have the buffers `initial_layer` and `initial_head`."""

    init_from: Annotated[list[Path] | None, tyro.conf.arg(metavar="FOLDER...")] = None
    """seed folders of ct_ac_linearized.py: start from their initial functions, and take their
    seeds and other flags wherever these are left out; one folder may serve many seeds"""

    def __post_init__(self) -> None:
        given: object = self.init_from
        if isinstance(given, str | PathLike):
            given = [given]
        if isinstance(given, list | tuple):
            self.init_from = [Path(str(path)) for path in given]

    def validate(self) -> None:
        super().validate()
        if self.init_from is not None and not (isinstance(self.init_from, list) and self.init_from):
            raise ValueError("--init-from needs at least one seed folder")

    def coupled(self) -> Self:
        """These flags, completed from the `init_from` runs once those are shown to fit."""
        with as_bad_input():
            self.validate()
        if self.init_from is None or self.resume is not None:
            return self
        with as_bad_input("--init-from"):
            paths = {path.resolve(): path for path in self.init_from}.values()
            runs = [(stored_args(type(self), RunFolder(path)), path) for path in paths]
            runs.sort(key=lambda run: run[0].seed)
        taken = self._flags_to_take([args for args, _ in runs], [path for _, path in runs])
        args = replace(self, **taken, init_from=[path for _, path in runs])

        if "env_id" not in self.requested():
            stored_problem(runs[0][0], runs[0][1]).env.close()  # its code may be a stranger's
        problem = make_problem(with_a_fresh_step(args))
        problem.env.close()
        for _, path in runs:
            with as_bad_input(f"--init-from {path}"):
                stored = _finite_checkpoint(RunFolder(path))
                if (sizes := (stored["state_dim"], stored["action_dim"])) != problem.sizes:
                    raise ValueError(
                        f"its (d, m) is {sizes}, and this env's {tuple(problem.sizes)}"
                    )
                count = sum(stored[role][key].numel() for role in ROLES for key in stored[role])
                check_weight_count(args, "its width", count)
        if names := ", ".join(
            flag(n.removesuffix("_keywords")) for n in taken if n not in ("env_source", "env_step")
        ):
            say(f"Taking from {runs[0][1]}: {names}.")
        return args

    def copy_initial_functions(self, seed: int, networks: Networks) -> None:
        """Make one seed's `networks` start from its finite run's, if there is one."""
        if self.init_from is None:
            return
        folder = RunFolder(self.init_from[0])
        if len(self.init_from) > 1:
            folder = RunFolder(self.init_from[seed - folder.read_json(folder.config)["seed"]])
        stored = folder.read_checkpoint()
        for role, network in networks.items():
            network.get_buffer("initial_layer").data = stored[role]["first_layer"]
            network.get_buffer("initial_head").data = stored[role]["head"]

    def _flags_to_take(self, runs: list[Self], paths: list[Path]) -> dict[str, Any]:
        defaults, first = type(self)(), replace(runs[0], num_seeds=len(runs))
        names = [item.name for item in fields(self) if item.name not in _NOT_TAKEN]
        if "width" in (requested := self.requested()) and self.width != first.width:
            # Then --width is meant to set these.
            names = [name for name in names if name not in ("learning_rate", "episodes")]
        for offset, (run, path) in enumerate(zip(runs, paths, strict=True)):
            expected = replace(runs[0], seed=first.seed + offset, num_seeds=run.num_seeds)
            if any(getattr(run, name) != getattr(expected, name) for name in names):
                raise BadInputError(
                    f"--init-from: {paths[0]} and {path} are not of one batch, which has "
                    "consecutive seeds and the same flags"
                )
        taken = {
            name: getattr(first, name)
            for name in names
            if name not in requested and getattr(defaults, name) != getattr(first, name)
        }
        seeds = taken.get("seed", self.seed), taken.get("num_seeds", self.num_seeds)
        if len(runs) > 1 and seeds != (first.seed, len(runs)):
            raise BadInputError("--init-from with several folders sets --seed and --num-seeds")
        if self.env_file is not None:
            taken.pop("env_file_keywords", None)
        return taken


def _finite_checkpoint(folder: RunFolder) -> Checkpoint:
    """A checkpoint of section 5's tanh networks, whichever agent file trained them."""
    stored, flags = folder.read_checkpoint(), folder.read_json(folder.config)
    if flags.get("scaling", "section5") != "section5":
        raise ValueError(f"the limit is that of --scaling section5, not {flags['scaling']}")
    if stored["roles"] != list(ROLES):
        raise ValueError("it has no actor and critic of ct_ac_linearized.py")
    states, times = stored["probe"]["states"], stored["probe"]["times"]
    inputs = states, torch.cat([states, times[None, :, None]], dim=-1)
    for role, x in zip(ROLES, inputs, strict=True):
        if not _computes(stored[role], x, stored["probe"][role], flags.get("network")):
            raise ValueError(f"its {role} is not a finite tanh network of ct_ac_linearized.py")
    return stored


def _computes(state: State, x: torch.Tensor, outputs: torch.Tensor, network: object) -> bool:
    if state.keys() != {"first_layer", "head", "displacement"}:
        return False
    W, D, C = state["first_layer"], state["displacement"], state["head"]
    if W.shape[1] != x.shape[-1]:
        return False
    hidden = torch.tanh(x @ (W + D if network == "canonical" else W))
    if network != "canonical":
        hidden = hidden + (1 - hidden**2) * (x @ D)
    error = hidden @ C.mT / math.sqrt(W.shape[2]) - outputs
    return not error.abs().max() > 1e-3 * outputs.abs().max()
