"""The fused backend: kernels for the linearized tanh layer, and the check that admits them."""

from ct_core.nets.fused.choice import choose_backend
from ct_core.nets.fused.lanes import LANES, load, total, zeros
from ct_core.nets.fused.layer import FusedLayer, compile_for
from ct_core.nets.fused.tanh_layer import Floats, tanh

__all__ = [
    "LANES",
    "Floats",
    "FusedLayer",
    "choose_backend",
    "compile_for",
    "load",
    "tanh",
    "total",
    "zeros",
]
