"""A grid of runs, on a pool of processes or on Slurm. Start at `command.py`."""
