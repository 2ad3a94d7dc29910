"""From the logs of a real plant to a system."""

from custom_envs.fitting.evidence import UninformativeLogError
from custom_envs.fitting.fit import fit_system
from custom_envs.fitting.fitted import FittedSystem, Logged, load_fit

__all__ = ["FittedSystem", "Logged", "UninformativeLogError", "fit_system", "load_fit"]
