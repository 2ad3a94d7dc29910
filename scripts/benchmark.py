"""Speed, memory and results of the agents, beside baselines and peers. See docs/performance.md."""

import ct_core
from ct_experiments.benchmark import Benchmark

if __name__ == "__main__":
    with ct_core.exit_status_for_errors():
        ct_core.parse_flags(Benchmark).run()
