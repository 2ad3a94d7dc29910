"""The same as `ticks trust`."""

import sys

from ct_studies.command import main

if __name__ == "__main__":
    main(["trust", *sys.argv[1:]])
