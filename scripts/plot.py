"""The same as `ticks plot`."""

import sys

from ct_experiments.command import main

if __name__ == "__main__":
    main(["plot", *sys.argv[1:]])
