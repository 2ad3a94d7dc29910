"""The same as `ticks plot`."""

import sys

from ct_studies.command import main

if __name__ == "__main__":
    main(["plot", *sys.argv[1:]])
