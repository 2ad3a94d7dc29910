"""A grid of runs, on this machine or on Slurm. See docs/studies.md."""

import sys

import ct_core
from ct_experiments.sweep.command import Sweep

if __name__ == "__main__":
    with ct_core.exit_status_for_errors():
        sys.exit(0 if Sweep.from_command_line(sys.argv[1:]).run() else 1)
