"""Networks for a batch of seeds: the linearized layer's interface, and any other module."""

from ct_core.nets.least_squares import Weights, centred, least_squares, ratio, rms, size_by_step
from ct_core.nets.modules import Builder, StateFunction, as_function, build, reader
from ct_core.nets.network import Network, State, share_seed
from ct_core.nets.per_seed import PerSeed

__all__ = [
    "Builder",
    "Network",
    "PerSeed",
    "State",
    "StateFunction",
    "Weights",
    "as_function",
    "build",
    "centred",
    "least_squares",
    "ratio",
    "reader",
    "rms",
    "share_seed",
    "size_by_step",
]
