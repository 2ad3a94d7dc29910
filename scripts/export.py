"""The same as `ticks export`."""

import sys

from ct_studies.command import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
