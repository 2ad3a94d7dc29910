"""The figures of docs/figures.md. Needs the `render` extra."""

import sys

import ct_core
from ct_experiments.reproduce import Reproduce

if __name__ == "__main__":
    with ct_core.exit_status_for_errors():
        sys.exit(0 if ct_core.parse_flags(Reproduce).run() else 1)
