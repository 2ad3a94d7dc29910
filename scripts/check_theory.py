"""The same as `ticks check-theory`."""

import sys

from ct_studies.command import main

if __name__ == "__main__":
    main(["check-theory", *sys.argv[1:]])
