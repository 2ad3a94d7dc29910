"""`ticks`: the installed command. Each subcommand is imported only when it is asked for."""

import difflib
import gc
import importlib
import sys
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

# The class of each subcommand's flags, and its line in `ticks --help`.
SUBCOMMANDS = {
    "solve": ("solve:Args", "find the best policy from an env's equations"),
    "sweep": ("sweep.command:Sweep", "train a grid of runs, on this machine or on Slurm"),
    "plot": ("plots.command:Plot", "draw learning curves or policies, with intervals"),
    "evaluate": ("evaluate:Evaluate", "score stored policies, on their own env or a changed one"),
    "export": ("export:Export", "write a policy as ONNX or as a torch.export program"),
    "trust": ("trust:Trust", "let run folders run the Python file or module of their env"),
    "leaderboard": (
        "leaderboard.command:Leaderboard",
        "compare agents on a fixed suite of problems",
    ),
    "reproduce": ("reproduce:Reproduce", "draw the paper's figures"),
    "check-theory": ("theory_checks.check:CheckTheory", "measure the claims of the theory"),
}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the subcommand that `argv` (default: the command line) names, and exit."""
    name, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        lines = (f"  {key:<14}{summary}" for key, (_, summary) in SUBCOMMANDS.items())
        print("usage: ticks COMMAND [FLAGS]\n", *lines, sep="\n")
        print("\n`ticks COMMAND --help` lists a command's flags.")
        sys.exit(0)
    import ct_core  # it takes seconds, which the help above need not

    with ct_core.exit_status_for_errors():
        if name not in SUBCOMMANDS:
            guess = difflib.get_close_matches(name, SUBCOMMANDS, 1) or SUBCOMMANDS
            raise ct_core.BadInputError(f"there is no command {name!r}; try {', '.join(guess)}")
        module, _, title = SUBCOMMANDS[name][0].partition(":")
        command = getattr(importlib.import_module(f"ct_studies.{module}"), title)
        parse = getattr(command, "from_command_line", partial(ct_core.parse_flags, command))
        if argv is None:
            sys.argv[0] = f"ticks {name}"  # for the usage line
            gc.freeze()  # or each full collection would walk all the libraries again
        sys.exit(1 if parse(words).run() is False else 0)
