"""The table that closes a run, and what its reader must know."""

import shlex
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ct_core.result import Result
from ct_core.storage import YARDSTICKS
from ct_core.support import say

_COLUMNS = {
    "return": "return",
    "optimal_return": "optimum",
    "zero_policy_return": "zero policy",
    "score": "score",
    "cost_ratio": "cost ratio",
}
_COLUMNS_OF_OTHER_LIBRARIES = {
    "undiscounted_return": "undiscounted return",
    "zero_policy_undiscounted": "zero policy",
    "return": "discounted return",
}


def print_results(results: Sequence[Result], problem: str, if_worse_than_zero: str) -> None:
    """The closing table, then whatever the reader must know about it."""
    summaries: list[Mapping[str, Any]] = [result.summary for result in results]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    kind = next((summary["oracle_kind"] for summary in summaries if summary["oracle_kind"]), "")
    titles = _COLUMNS | {"optimal_return": YARDSTICKS.get(kind, "optimum")}
    ours, zeros = "return", "zero_policy_return"
    if any(summary["undiscounted_return"] is not None for summary in summaries):
        titles = _COLUMNS_OF_OTHER_LIBRARIES
        ours, zeros, _ = titles
    for title in ("seed", "status", "episodes", *titles.values()):
        table.add_column(title, justify="left" if title == "status" else "right")
    for summary in summaries:
        table.add_row(
            str(summary["seed"]),
            summary["status"],
            str(summary["episodes"]),
            *_cells([summary], titles),
        )
    finished = [summary for summary in summaries if summary["status"] == "finished"]
    if len(finished) > 1:
        table.add_section()
        table.add_row("median", f"of {len(finished)}", "", *_cells(finished, titles))
    Console(width=200).print(table)  # at its own width: a narrow terminal must not cut digits

    say(f"The problem: {problem}.")
    for note in dict.fromkeys(note for summary in summaries for note in summary["notes"]):
        say(note)
    worse = [
        str(summary["seed"])
        for summary in finished
        if summary[ours] is not None
        and summary[zeros] is not None
        and summary[ours] < summary[zeros]
    ]
    if worse:
        seeds = f"Seed{'s' * (len(worse) > 1)} {', '.join(worse)}"
        say(f"{seeds} ended worse than the zero policy. {if_worse_than_zero}")
    unfinished = [str(r.folder) for r in results if r.summary["status"] == "interrupted"]
    if unfinished:
        say(f"Interrupted after a checkpoint. Continue with: --resume {shlex.join(unfinished)}")
    else:
        more = f" and {len(results) - 1} more" if len(results) > 1 else ""
        say(f"Saved in {results[0].folder}{more}")


def _cells(summaries: Sequence[Mapping[str, Any]], keys: Iterable[str]) -> list[str]:
    """The median of each column."""
    cells = []
    for key in keys:
        values = [summary[key] for summary in summaries if summary[key] is not None]
        cells.append(f"{statistics.median(values):#.5g}".rstrip(".") if values else "-")
    return cells
