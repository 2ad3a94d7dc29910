"""Ways to solve a system for its optimal control. `custom_envs.optimal_control` picks one."""

from custom_envs.oracles.oracle import Kind, NoOracleError, Oracle

__all__ = ["Kind", "NoOracleError", "Oracle"]
