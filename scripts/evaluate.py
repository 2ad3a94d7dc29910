"""Stored policies' returns, beside the optimum. See docs/studies.md."""

import sys

import ct_core
from ct_experiments.evaluate import Evaluate

if __name__ == "__main__":
    with ct_core.exit_status_for_errors():
        sys.exit(0 if ct_core.parse_flags(Evaluate).run() else 1)
