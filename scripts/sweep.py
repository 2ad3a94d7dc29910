"""The same as `ticks sweep`."""

import sys

from ct_studies.command import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
