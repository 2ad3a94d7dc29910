"""Measure and draw the claims of docs/theory.md. Needs the `render` extra."""

import sys

import ct_core
from ct_experiments.theory.check import CheckTheory

if __name__ == "__main__":
    with ct_core.exit_status_for_errors():
        sys.exit(0 if ct_core.parse_flags(CheckTheory).run() else 1)
