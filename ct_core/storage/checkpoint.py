"""What checkpoint.pt holds: one seed's networks, all else that it keeps, and a probe.

The probe is the actor's and the critic's outputs at a few states. It shows whether an agent file
that loads the weights still computes the same function with them.

Under --keep-best, "best" has the nominee. If the run hands back another policy than its last,
"chosen" is a checkpoint of that actor alone, or has only the "action" that it holds.
"""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ct_core.flags import Sizes
from ct_core.nets import Network, reader
from ct_core.storage.states import load_state, state_of
from ct_core.support import BadInputError, torch_seeded

Checkpoint = dict[str, Any]
Networks = Mapping[str, Any]  # one seed's modules, by name

ROLES = ("actor", "critic")

_TYPES = {"agent": str, "update": int, "state_dim": int, "action_dim": int}
_TYPES |= {"roles": list, "kept": dict, "probe": dict}


def make_checkpoint(
    agent: str, sizes: Sizes, update: int, networks: Networks, kept: Mapping[str, Any]
) -> Checkpoint:
    """The checkpoint of one seed: only tensors, numbers and strings."""
    # Before the probe, as a hook may bring a module up to date when its state is asked for.
    stored = {name: state_of(name, thing) for name, thing in {**networks, **kept}.items()}
    directions = np.random.default_rng(0).standard_normal((1, 6, sizes.state_dim))
    states = directions * np.geomspace(0.1, 10, 6)[:, None]
    probe = {
        "states": torch.tensor(states, dtype=torch.float32, device="cpu"),
        "times": torch.linspace(0, 1, 6, dtype=torch.float32, device="cpu"),
    }
    for role in (role for role in ROLES if role in networks):
        if (outputs := _outputs(networks[role], role, probe, sizes.action_dim)) is not None:
            probe[role] = outputs
    roles = {role: stored.pop(role) for role in ROLES if role in probe}
    for role in (role for role in roles if isinstance(networks[role], Network)):
        # As an attribute, it goes wherever the weights are passed, and is no key among them.
        roles[role] = OrderedDict(roles[role])
        inputs = networks[role].inputs(probe["states"], probe["times"][None])
        roles[role].probe = inputs.detach(), probe[role]
    head = {"agent": agent, "update": update, **sizes._asdict(), "roles": list(roles)}
    return head | roles | {"kept": stored, "probe": probe}


def checked(checkpoint: Checkpoint) -> Checkpoint:
    """Raises a ValueError if a part is missing."""
    roles = [role for role in ROLES if role in str(checkpoint.get("roles"))]
    for key, kind in (_TYPES | dict.fromkeys(roles, dict)).items():
        if not isinstance(checkpoint.get(key), kind):
            raise ValueError(f"it has no {key!r}")
    states, times, *outputs = parts = [
        checkpoint["probe"].get(k) for k in ("states", "times", *roles)
    ]
    if not (
        roles == checkpoint["roles"]
        and all(isinstance(tensor, Tensor) and tensor.is_floating_point() for tensor in parts)
        and min(checkpoint["update"], checkpoint["action_dim"] - 1, times.numel() - 1) >= 0
        and (states.shape, times.ndim) == ((1, times.numel(), checkpoint["state_dim"]), 1)
        and all(output.shape[:2] == states.shape[:2] and output.numel() for output in outputs)
    ):
        raise ValueError("it is damaged: a network, or its probe, is incomplete")
    return checkpoint


def states_in(checkpoint: Checkpoint) -> dict[str, Any]:
    """The stored state of each network, and of all else that was kept, by name."""
    return {role: checkpoint[role] for role in checkpoint["roles"]} | dict(checkpoint["kept"])


def restore(checkpoint: Checkpoint, things: Mapping[str, Any], folder: Path) -> None:
    """Load one seed's `things`, and refuse unless they are what the stored ones were."""
    states, probe = states_in(checkpoint), checkpoint["probe"]
    for name, thing in things.items():
        try:
            if name not in states:
                raise ValueError("the checkpoint has none")
            load_state(thing, states[name])
            if name in checkpoint["roles"]:
                outputs, stored = (
                    _outputs(thing, name, probe, checkpoint["action_dim"]),
                    probe[name],
                )
                tolerance = 1e-4 * float(stored.nan_to_num().abs().max())
                if (
                    outputs is None
                    or outputs.shape != stored.shape
                    or not torch.allclose(
                        outputs.to(stored), stored, rtol=0, atol=tolerance, equal_nan=True
                    )
                ):
                    raise ValueError("the same weights give other outputs")
        except (RuntimeError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadInputError(
                f"{folder}: the {name} that this agent file builds from config.json differs from "
                f"the stored one ({' '.join(str(error).split()):.120}); use the "
                f"{checkpoint['agent']}.py that trained it, unless checkpoint.pt is damaged"
            ) from error


def output_count(role: str, action_dim: int) -> int:
    return action_dim if role == "actor" else 1


def _outputs(
    network: nn.Module, role: str, probe: Mapping[str, Tensor], action_dim: int
) -> Tensor | None:
    """None for a module that is no function of the state and the time, such as a Q(s, a)."""
    try:
        read = reader(network, probe["states"].shape[-1], output_count(role, action_dim))
    except ValueError:
        return None
    with torch_seeded(0):
        return read(probe["states"][0], probe["times"])[None]
