"""The table that closes a run, and what its reader must know."""

import shlex
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.box import SIMPLE_HEAD

from ct_core.result import Result
from ct_core.storage import TITLES, YARDSTICKS
from ct_core.support import print_table, say

_COLUMNS = "return", "optimal_return", "zero_policy_return", "score", "cost_ratio"
_COLUMNS_OF_OTHER_LIBRARIES = "undiscounted_return", "zero_policy_undiscounted", "return"


def print_results(results: Sequence[Result], problem: str, if_worse_than_zero: str) -> None:
    """The closing table, then whatever the reader must know about it."""
    summaries: list[Mapping[str, Any]] = [result.summary for result in results]
    finished = [summary for summary in summaries if summary["status"] == "finished"]
    kind = next((summary["oracle_kind"] for summary in summaries if summary["oracle_kind"]), "")
    titles = TITLES | {"optimal_return": YARDSTICKS.get(kind, "optimum")}
    columns: Sequence[str] = _COLUMNS
    ours, zeros = "return", "zero_policy_return"
    if any(summary["undiscounted_return"] is not None for summary in summaries):
        columns = _COLUMNS_OF_OTHER_LIBRARIES
        ours, zeros, _ = columns
        titles |= {zeros: "zero policy", "return": "discounted return"}
    if any(summary["breach_share"] is not None for summary in summaries):
        columns = *columns, "breach_share"
    rows = [["seed", "status", "episodes", *(titles[key] for key in columns)]]
    for summary in summaries:
        labels = summary["seed"], summary["status"], summary["episodes"]
        rows.append([*labels, *_cells([summary], columns)])
    if len(finished) > 1:
        rows.append(["median", f"of {len(finished)}", "", *_cells(finished, columns)])
    print_table(None, rows, box=SIMPLE_HEAD)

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
