"""What checkpoint.pt holds: one seed's networks, and the outputs that identify their layer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ct_core.errors import BadInputError
from ct_core.network import Network, Sizes

Checkpoint = dict[str, Any]
Networks = Mapping[str, Network]  # by role: "actor" and "critic"


def snapshot(agent: str, sizes: Sizes, update: int, networks: Networks) -> Checkpoint:
    """The checkpoint of one-seed CPU `networks`: only tensors, numbers and strings."""
    directions = np.random.default_rng(0).standard_normal((1, 6, sizes.state_dim))
    states = directions * np.geomspace(0.1, 10, 6)[:, None]
    probe = {
        "states": torch.tensor(states, dtype=torch.float32, device="cpu"),
        "times": torch.linspace(0, 1, 6, dtype=torch.float32, device="cpu"),
    }
    return {
        "agent": agent,
        "update": update,
        **sizes._asdict(),
        **{role: network.seed_state(0) for role, network in networks.items()},
        "probe": probe | {role: _outputs(network, probe) for role, network in networks.items()},
    }


def is_whole(checkpoint: Checkpoint) -> bool:
    """Whether the parts of a stored checkpoint hold what `snapshot` puts there."""
    probe, roles = checkpoint["probe"], ("actor", "critic")
    weights = [tensor for role in roles for tensor in checkpoint[role].values()]
    states, times, *outputs = parts = [probe.get(key) for key in ("states", "times", *roles)]
    return (
        all(isinstance(tensor, Tensor) for tensor in (*weights, *parts))
        and all(tensor.is_floating_point() for tensor in parts)
        and all(checkpoint[role] for role in roles)
        and min(checkpoint["update"], checkpoint["action_dim"] - 1, times.numel() - 1) >= 0
        and (states.shape, times.ndim) == ((1, times.numel(), checkpoint["state_dim"]), 1)
        and all(output.shape[:2] == states.shape[:2] and output.numel() for output in outputs)
    )


def restore(checkpoint: Checkpoint, networks: Networks, folder: Path) -> None:
    """Load one-seed CPU `networks`, and refuse unless they compute what the stored ones did."""
    for role, network in networks.items():
        stored = checkpoint["probe"][role]
        try:
            network.load_seed(checkpoint[role])
        except RuntimeError:
            same = False
        else:
            outputs = _outputs(network, checkpoint["probe"])
            tolerance = 1e-4 * float(stored.nan_to_num().abs().max())
            same = outputs.shape == stored.shape and torch.allclose(
                outputs, stored, rtol=0, atol=tolerance, equal_nan=True
            )
        if not same:
            raise BadInputError(
                f"{folder}: the {role} that this agent file builds from config.json differs from "
                f"the stored one; use the {checkpoint['agent']}.py that trained it"
            )


def _outputs(network: Network, probe: Mapping[str, Tensor]) -> Tensor:
    return network.output(network.inputs(probe["states"], probe["times"]))
