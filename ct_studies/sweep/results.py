"""The tables that end a sweep: a row for each cell, and a row for each seed."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ct_core import Summary
from ct_core.support import flag
from ct_studies.intervals import interquartile_mean
from ct_studies.sweep.cell import Cell

Table = list[Sequence[object]]
_STATISTICS = ("return", "95% low", "95% high", "optimum", "score", "cost ratio", "yardstick")


def labels(cell: Cell, axes: Sequence[str]) -> list[object]:
    values = map(cell.value, axes)
    return [json.dumps(value) if isinstance(value, dict) else value for value in values]


def by_cell(cells: Sequence[Cell], axes: Sequence[str], failures: Mapping[Path, str]) -> Table:
    """Interquartile means over the seeds, among which a diverged one is the worst."""
    rows: Table = [(*_names(axes), "status", "finished", "diverged", *_STATISTICS)]
    for cell in cells:
        summaries = _summaries(cell)
        counts = [sum(s["status"] == kind for s in summaries) for kind in ("finished", "diverged")]
        status = "failed" if cell.folder in failures else cell.state()
        figures: list[object] = [None] * len(_STATISTICS)
        if status == "done":
            score, ratio = _over_seeds(summaries, "score"), _over_seeds(summaries, "cost_ratio", -1)
            finished = [summary for summary in summaries if summary["status"] == "finished"]
            optimum = summaries[0]["optimal_return"]
            if summaries[0]["oracle_kind"] == "best_known":  # each seed has it on its own episodes
                optimum = _over_seeds(finished, "optimal_return")[0]
            figures = [*_over_seeds(summaries, "return"), optimum]
            figures += [score[0], ratio[0], summaries[0]["oracle_kind"]]
        rows.append((*labels(cell, axes), status, *counts, *figures))
    return rows


def by_seed(cells: Sequence[Cell], axes: Sequence[str]) -> Table:
    keys = [key for key in Summary.__annotations__ if key not in (*axes, "notes")]
    rows: Table = [(*_names(axes), *keys, "folder", "notes")]
    for cell in (cell for cell in cells if cell.state() != "damaged"):
        for run in cell.runs():
            summary: Mapping[str, Any] = run.summary
            where, remarks = str(run.folder), " ".join(summary["notes"])
            rows.append((*labels(cell, axes), *map(summary.get, keys), where, remarks))
    return rows


def notes(cells: Sequence[Cell], axes: Sequence[str]) -> list[str]:
    """What the runs say about their numbers, each remark once, with the cells that make it."""
    makers: dict[str, list[str]] = {}
    for cell in cells:
        for note in dict.fromkeys(note for s in _summaries(cell) for note in s["notes"]):
            makers.setdefault(note, []).append(title(cell, axes))
    return [
        note if len(titles) == len(cells) else f"{'; '.join(titles)}: {note}"
        for note, titles in makers.items()
    ]


def title(cell: Cell, axes: Sequence[str]) -> str:
    values = zip(map(flag, axes), labels(cell, axes), strict=True)
    return " ".join(f"{name} {x}" for name, x in values if x is not None) or str(cell.folder)


def _names(axes: Sequence[str]) -> list[str]:
    return [flag(name).removeprefix("--") for name in axes]


def _summaries(cell: Cell) -> list[Summary]:
    return [] if cell.state() == "damaged" else [run.summary for run in cell.runs()]


def _over_seeds(
    summaries: Sequence[Mapping[str, Any]], key: str, sign: int = 1
) -> list[float | None]:
    """The centre and the interval. `sign` is -1 where less is better."""
    finished = [summary[key] for summary in summaries if summary["status"] == "finished"]
    if not finished or None in finished:
        return [None] * 3
    values = [sign * x for x in finished] + [-np.inf] * (len(summaries) - len(finished))
    return [None if np.isnan(x) else sign * float(x) for x in interquartile_mean(values)]
