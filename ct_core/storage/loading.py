"""A stored network, built again by the agent that trained it."""

import copy
import importlib.util
import re
import sys
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from ct_core.flags import CommonArgs, Sizes
from ct_core.nets import Builder, Held, Network, StateFunction, as_function, build, tangent_kernel
from ct_core.nets.fused import attach_kernels
from ct_core.storage.checkpoint import Checkpoint, output_count, restore, states_in
from ct_core.storage.config import Config, stored_args
from ct_core.storage.run_folder import RunFolder
from ct_core.support import BadInputError, as_bad_input
from ct_theory.kernels import MAX_ENTRIES, checked_points
from custom_envs import checks
from custom_envs.checks import Array

# A checkout has the agents in agents/, and the wheel has them beside this package.
_ROOT = Path(__file__).parents[2]
AGENTS_FOLDER = _ROOT / "agents" if (_ROOT / "agents" / "ct_peers").is_dir() else _ROOT

BUILT_IN_AGENTS = {  # and each one's file in that folder
    "ct_ac_linearized": "ct_ac_linearized.py",
    "ct_ac_gradient": "ct_ac_gradient.py",
    "ct_ac_martingale": "ct_ac_martingale.py",
    "ct_ac_model_based": "ct_ac_model_based.py",
    "ct_ac_infinite_width": "ct_ac_infinite_width.py",
    "ct_q_learning": "ct_q_learning.py",
    "ct_td3": "ct_td3.py",
    "ppo": "ct_peers/ppo.py",
    "sac": "ct_peers/sac.py",
    "crossq": "ct_peers/crossq.py",
}
_WRITERS = BUILT_IN_AGENTS | {"solver": str(_ROOT / "ct_studies" / "solve.py")}  # of run folders
_OF_THE_PEERS = "stable_baselines3", "sb3_contrib"


class Blueprint(NamedTuple):
    """What it takes to build a run's networks again."""

    args_class: type[CommonArgs]
    builders: Mapping[str, Builder]


AgentSource = str | PathLike[str] | Blueprint | None  # an agent file, or None for a built-in one


def load_policy(
    run_folder: str | PathLike[str], agent_file: str | PathLike[str] | None = None
) -> StateFunction:
    """The checkpoint's actor as policy(s, t): (N, d) -> (N, m), before the env's clip.

    `t` is one time or (N,), and `policy.beta` is the run's discount rate. Pass `agent_file` if a
    copy of an agent trained the run: that file is imported. Nothing that the run folder names is,
    except a built-in agent.
    """
    return load_function("actor", Path(run_folder), agent_file)


def load_critic(
    run_folder: str | PathLike[str], agent_file: str | PathLike[str] | None = None
) -> StateFunction:
    """The checkpoint's critic as critic(s, t): (N, d) -> (N,). See `load_policy`."""
    return load_function("critic", Path(run_folder), agent_file)


def load_function(
    role: str, path: Path, agent: AgentSource, snapshot: int | None = None
) -> StateFunction:
    """The actor or the critic in the folder `path`, or in a `snapshot`, as a NumPy function."""
    return _StoredFunction(role, _Stored.read(path, role, snapshot), agent)


def own_tangent_kernel(
    path: Path,
    agent: AgentSource,
    snapshot: int | None,
    x: ArrayLike,
    y: ArrayLike,
    t: float,
    by_action: bool,
) -> Array:
    """See `Result.tangent_kernel`."""
    actor, _, (d, m) = _build("actor", _Stored.read(path, "actor", snapshot), agent)
    with as_bad_input(f"{path}: the actor's kernel"):
        x, y = (checks.states_and_times(points, t, d)[0] for points in checked_points(x, y))
        if len(x) * len(y) * m**2 > MAX_ENTRIES:
            raise ValueError(f"with {m} actions it is above the limit of {MAX_ENTRIES:,} entries")
        left, right = (torch.from_numpy(points.astype(np.float32)) for points in (x, y))
        kernel: Array = tangent_kernel(actor, m, left, right, checks.number("t", t)).numpy()
    return kernel if by_action else kernel.trace(axis1=2, axis2=3) / m


def load_network(name: str, path: Path, agent: AgentSource) -> tuple[nn.Module, CommonArgs, Sizes]:
    """One seed's module on the CPU, with the run's flags and sizes."""
    return _build(name, _Stored.read(path, name), agent)


class _Stored(NamedTuple):
    folder: RunFolder
    checkpoint: Checkpoint
    config: Config

    @classmethod
    def read(cls, path: Path, name: str, snapshot: int | None = None) -> Self:
        """For the network `name`. What else the run kept, such as a replay buffer, may be large."""
        folder = RunFolder(path)
        checkpoint = folder.read_checkpoint(snapshot, of_kept=[name])
        if name == "actor" and "chosen" in checkpoint:
            checkpoint |= checkpoint["chosen"]
        return cls(folder, checkpoint, folder.read_json(folder.config))


class _StoredFunction:
    """It pickles as its weights and flags, so a worker process needs no access to the folder."""

    def __init__(self, role: str, stored: _Stored, agent: AgentSource) -> None:
        network, args, sizes = _build(role, stored, agent)
        with as_bad_input(f"{stored.folder.path}: the {role}"):
            if isinstance(network, Network) and args.backend != "torch":
                attach_kernels(role, network, sizes.state_dim)
            outputs = output_count(role, sizes.action_dim)
            self._function = as_function(network, sizes.state_dim, torch.device("cpu"), outputs)
        self.beta = args.beta
        self._columns = 0 if role == "critic" else slice(None)
        agent = Path(agent).resolve() if isinstance(agent, str | PathLike) else agent
        self._recipe = role, stored, agent

    def __call__(self, s: ArrayLike, t: ArrayLike) -> Array:
        return self._function(s, t)[:, self._columns]

    def __reduce__(self) -> tuple[type, tuple[str, _Stored, AgentSource]]:
        return _StoredFunction, self._recipe


def _build(name: str, run: _Stored, agent: AgentSource) -> tuple[nn.Module, CommonArgs, Sizes]:
    folder, checkpoint, config = run
    path = folder.path
    if name not in (stored := states_in(checkpoint)):
        raise BadInputError(f"{path} holds no {name}; it holds {', '.join(stored) or 'no state'}")
    if not isinstance(agent, Blueprint):
        module = module_of(path, checkpoint["agent"], agent)
        agent = Blueprint(module.Args, getattr(module, "NETWORKS", {}))
    if name not in agent.builders:
        raise BadInputError(
            f"the agent does not define how its {name} is built: add it to NETWORKS"
        )
    args, builder = stored_args(agent.args_class, folder, config), agent.builders[name]
    sizes = Sizes(checkpoint["state_dim"], checkpoint["action_dim"])
    if "action" in checkpoint:
        return Held(checkpoint["action"]), args, sizes
    builder = copy.deepcopy(builder) if isinstance(builder, nn.Module) else builder
    network = build(name, builder, args.with_defaults(sizes), sizes, args.seed).cpu()
    restore(checkpoint, {name: network}, path)
    return network, args, sizes


def module_of(path: Path, name: str, agent: AgentSource) -> ModuleType:
    """The agent file of the run in `path`, which an agent of this `name` trained."""
    if isinstance(agent, Blueprint):
        return sys.modules[agent.args_class.__module__]
    if agent is None and name not in _WRITERS:
        raise BadInputError(
            f"{path} was trained by {name!r}, which is not a built-in agent: "
            "pass that file as agent_file (--agent-file)"
        )
    return import_agent(name if agent is None else Path(agent))


def import_agent(name_or_file: str | Path) -> ModuleType:
    """A built-in agent by its name, in full or as in "q-learning", or the agent in a file."""
    file = Path(name_or_file)
    built_in = {_short_name(name): own for name, own in _WRITERS.items()}
    built_in["algorithm1"] = built_in["linearized"]
    if isinstance(name_or_file, str) and _short_name(name_or_file) in built_in:
        # By path: an import by name could find another file in the working directory.
        file = AGENTS_FOLDER / built_in[_short_name(name_or_file)]
    spec = importlib.util.spec_from_file_location(f"_loaded_agent_{file.stem}", file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise BadInputError(
            f"agent_file {file} is not a Python file, nor one of {', '.join(_WRITERS)}"
        )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # dataclasses look here
    try:
        spec.loader.exec_module(module)
    except ModuleNotFoundError as error:
        extra = ': install "ticks-to-flows[peers]"' * (error.name in _OF_THE_PEERS)
        raise BadInputError(f"{file.name} needs {error.name}, which is missing{extra}") from error
    if not hasattr(module, "Args"):
        raise BadInputError(f"agent_file {file} does not define Args")
    return module


def _short_name(agent: str) -> str:
    return re.sub(r"^ct_(ac_)?|[-_ ]", "", agent.casefold())
