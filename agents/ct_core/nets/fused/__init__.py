"""The fused backend: kernels for the linearized tanh layer, and the check that admits them."""

from ct_core.nets.fused.choice import attach_kernels, choose_backend
from ct_core.nets.fused.codegen import Floats, Index, Variable, compiling_seconds, kernel, span
from ct_core.nets.fused.layer import FusedLayer, Operands, Scaled
from ct_core.nets.fused.tiles import UNITS, tanh

__all__ = [
    "UNITS",
    "Floats",
    "FusedLayer",
    "Index",
    "Operands",
    "Scaled",
    "Variable",
    "attach_kernels",
    "choose_backend",
    "compiling_seconds",
    "kernel",
    "span",
    "tanh",
]
