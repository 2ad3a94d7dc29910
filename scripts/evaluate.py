"""The same as `ticks evaluate`."""

import sys

from ct_studies.command import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
