"""The fused backend: kernels for the linearized tanh layer, and the check that admits them."""

from ct_core.nets.fused.choice import attach_kernels, choose_backend

__all__ = ["attach_kernels", "choose_backend"]
