"""The same as `ticks solve`."""

import sys

from ct_studies.command import main

if __name__ == "__main__":
    main(["solve", *sys.argv[1:]])
