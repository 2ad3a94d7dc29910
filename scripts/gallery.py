"""The same as `ticks gallery`."""

import sys

from ct_experiments.command import main

if __name__ == "__main__":
    main(["gallery", *sys.argv[1:]])
