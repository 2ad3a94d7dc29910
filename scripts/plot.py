"""Figures from run folders. Needs the `render` extra. See docs/studies.md."""

import ct_core
from ct_experiments.plots.command import Plot

if __name__ == "__main__":
    with ct_core.exit_status_for_errors():
        ct_core.parse_flags(Plot).run()
