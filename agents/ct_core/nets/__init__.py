"""Networks for a batch of seeds: the linearized layer's interface, and any other module."""

from ct_core.nets.array_module import ArrayModule, KernelNetwork, embedded, size_of
from ct_core.nets.evidence import regress
from ct_core.nets.least_squares import Weights, centred, least_squares, ratio, rms, size_by_step
from ct_core.nets.modules import Builder, StateFunction, as_function, build, reader
from ct_core.nets.network import Network, State, share_seed
from ct_core.nets.per_seed import PerSeed

__all__ = [
    "ArrayModule",
    "Builder",
    "KernelNetwork",
    "Network",
    "PerSeed",
    "State",
    "StateFunction",
    "Weights",
    "as_function",
    "build",
    "centred",
    "embedded",
    "least_squares",
    "ratio",
    "reader",
    "regress",
    "rms",
    "share_seed",
    "size_by_step",
    "size_of",
]
