"""Methods that offer a policy for a system, and the referee that makes a yardstick of them."""

from custom_envs.oracles.offer import NoOracleError
from custom_envs.oracles.oracle import Kind, Oracle

__all__ = ["Kind", "NoOracleError", "Oracle"]
