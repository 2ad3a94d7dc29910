"""The same as `ticks leaderboard`."""

import sys

from ct_experiments.command import main

if __name__ == "__main__":
    main(["leaderboard", *sys.argv[1:]])
