"""The Numba interface of an earlier release, for programs that import it. We do not use it."""
