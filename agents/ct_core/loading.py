"""A stored actor or critic as a NumPy function."""

import importlib.util
import sys
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from numpy.typing import ArrayLike

from ct_core.checkpoint import restore
from ct_core.config import stored_args
from ct_core.errors import BadInputError
from ct_core.network import Network, Sizes
from ct_core.run_folder import RunFolder
from custom_envs import checks
from custom_envs.checks import Array

StateFunction = Callable[[ArrayLike, ArrayLike], Array]

BUILT_IN_AGENTS = ("ct_ac_linearized", "ct_ac_martingale", "ct_ac_infinite_width")


def load_policy(
    run_folder: str | PathLike[str], agent_file: str | PathLike[str] | None = None
) -> StateFunction:
    """The checkpoint's actor as policy(s, t): (N, d) -> (N, m), before the env's clip.

    `t` is one time or (N,), and `policy.beta` is the run's discount rate. Pass `agent_file` if a
    copy of an agent trained the run: that file is imported. Nothing that the run folder names is,
    except a built-in agent.
    """
    return _load("actor", Path(run_folder), agent_file)


def load_critic(
    run_folder: str | PathLike[str], agent_file: str | PathLike[str] | None = None
) -> StateFunction:
    """The checkpoint's critic as critic(s, t): (N, d) -> (N,). See `load_policy`."""
    values = _load("critic", Path(run_folder), agent_file)
    return lambda s, t: values(s, t)[:, 0]


def as_function(network: Network, state_dim: int, device: torch.device) -> StateFunction:
    """A one-seed `network` as f(s, t): (N, d) -> (N, outputs), NumPy in and out."""

    def function(s: ArrayLike, t: ArrayLike) -> Array:
        states, times = (
            torch.tensor(array[None], dtype=torch.float32, device=device)
            for array in checks.states_and_times(s, t, state_dim)
        )
        return network.output(network.inputs(states, times))[0].numpy(force=True).astype(np.float64)

    return function


def _load(role: str, path: Path, agent_file: str | PathLike[str] | None) -> StateFunction:
    folder = RunFolder(path)
    checkpoint = folder.read_checkpoint()
    if agent_file is None and checkpoint["agent"] not in BUILT_IN_AGENTS:
        raise BadInputError(
            f"{path} was trained by {checkpoint['agent']!r}, which is not a built-in agent: "
            "pass that file as agent_file (--agent-file)"
        )
    agent = import_agent(checkpoint["agent"] if agent_file is None else Path(agent_file))
    args = stored_args(agent.Args, folder)
    sizes = Sizes(checkpoint["state_dim"], checkpoint["action_dim"])
    network = getattr(agent, role.capitalize())(args.with_defaults(sizes), sizes, [args.seed])
    restore(checkpoint, {role: network}, path)
    function = as_function(network, sizes.state_dim, torch.device("cpu"))
    vars(function)["beta"] = args.beta
    return function


def import_agent(name_or_file: str | Path) -> ModuleType:
    """A built-in agent by its name, or the agent in a file."""
    file = Path(name_or_file)
    if name_or_file in BUILT_IN_AGENTS:
        # By path: an import by name could find another file in the working directory.
        file = Path(__file__).parents[1] / f"{name_or_file}.py"
    spec = importlib.util.spec_from_file_location(f"_loaded_agent_{file.stem}", file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise BadInputError(f"agent_file {file} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # dataclasses look here
    spec.loader.exec_module(module)
    if not all(hasattr(module, name) for name in ("Args", "Actor", "Critic")):
        raise BadInputError(f"agent_file {file} does not define Args, Actor and Critic")
    return module
