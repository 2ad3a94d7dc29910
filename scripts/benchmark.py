"""The same as `ticks benchmark`."""

import sys

from ct_experiments.command import main

if __name__ == "__main__":
    main(["benchmark", *sys.argv[1:]])
