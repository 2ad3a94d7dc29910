"""The `ticks` command: sweeps, figures, evaluation, benchmarks and the checks of the theory."""

from custom_envs import old_paths

old_paths.serve(__name__)
