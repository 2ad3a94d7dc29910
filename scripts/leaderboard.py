"""The same as `ticks leaderboard`."""

import sys

from ct_studies.command import main

if __name__ == "__main__":
    main(["leaderboard", *sys.argv[1:]])
