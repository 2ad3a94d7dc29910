"""Networks for a batch of seeds: the linearized layer's interface, and any other module."""

from ct_core.nets.modules import Builder, StateFunction, as_function, build, reader
from ct_core.nets.network import Network, State, share_seed
from ct_core.nets.per_seed import PerSeed

__all__ = [
    "Builder",
    "Network",
    "PerSeed",
    "State",
    "StateFunction",
    "as_function",
    "build",
    "reader",
    "share_seed",
]
