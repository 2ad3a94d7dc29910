"""This CPU's vector registers, for which the kernels arrange their arithmetic."""

from llvmlite import binding

FEATURES = binding.get_host_cpu_features()

# The floats in a register, and the number of registers.
if FEATURES.get("avx512f"):
    LANES, REGISTERS = 16, 32
elif FEATURES.get("avx"):
    LANES, REGISTERS = 8, 16
elif FEATURES.get("sse2"):
    LANES, REGISTERS = 4, 16
else:  # as in Arm's NEON
    LANES, REGISTERS = 4, 32
