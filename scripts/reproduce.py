"""The same as `ticks reproduce`."""

import sys

from ct_studies.command import main

if __name__ == "__main__":
    main(["reproduce", *sys.argv[1:]])
