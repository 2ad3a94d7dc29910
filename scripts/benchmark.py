"""Measure speed, memory and results, and print the tables that the docs quote."""

import ct_core
from benchmarks.command import Benchmark

if __name__ == "__main__":
    with ct_core.exit_status_for_errors():
        ct_core.parse_flags(Benchmark).run()
