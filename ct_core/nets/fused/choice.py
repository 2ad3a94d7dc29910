"""--backend: attach the kernels to a run's networks, if they are all the kernels' layer."""

from collections.abc import Mapping

import torch

from ct_core.flags import CommonArgs
from ct_core.nets.fused.layer_check import difference_from_kernels
from ct_core.nets.network import Network
from ct_core.support import BadInputError, say


def choose_backend(args: CommonArgs, networks: Mapping[str, Network], state_dim: int) -> str:
    """The backend of one-seed CPU `networks`, "fused" or "torch"."""
    if args.cuda or args.backend == "torch" or (args.backend == "auto" and not networks):
        return "torch"
    difference = _difference(networks, state_dim) if networks else "no network is a ct_core.Network"
    if difference and args.backend == "fused":
        raise BadInputError(f"--backend fused: {difference}; use --backend torch")
    if difference:
        say(f"Using the torch backend: {difference}.")
        return "torch"
    for network in networks.values():
        _attach(network)
    return "fused"


def attach_kernels(name: str, network: Network, state_dim: int) -> None:
    """Give a CPU `network` the kernels if it is their layer, without a word if not."""
    if _difference({name: network}, state_dim) is None:
        _attach(network)


def _attach(network: Network) -> None:
    from ct_core.nets.fused.layer import layer_for  # this loads LLVM, which nothing else needs

    network.fused = layer_for(network)


def _difference(networks: Mapping[str, Network], state_dim: int) -> str | None:
    state = torch.zeros(1, 1, state_dim, device="cpu")
    for name, network in networks.items():
        if name in ("actor", "critic"):  # only these need be functions of the state and the time
            inputs = network.inputs(state, state[..., 0]).shape[-1:]
        else:
            inputs = getattr(network, "first_layer", state).shape[1:2]
        if difference := difference_from_kernels(network, torch.Size([1, 1, *inputs])):
            return difference
    return None
