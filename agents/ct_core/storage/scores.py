"""scores.csv: a seed's effort and its policy's score, at some of its updates.

It is apart from metrics.csv, which has every update and is the same in every run of a seed.
"""

import csv
from collections.abc import Sequence
from typing import NamedTuple

from ct_core.storage.run_folder import RunFolder, reading, replace_file

SCORE_COLUMNS = ("update", "episode", "step", "cpu_seconds", "return", "score")


class Point(NamedTuple):
    """A row. One that only marks a checkpoint has no return and no score."""

    update: int
    episode: int
    step: int
    cpu_seconds: float
    discounted_return: float | None = None
    score: float | None = None


def write_scores(folder: RunFolder, points: Sequence[Point]) -> None:
    rows = (["" if cell is None else str(cell) for cell in row] for row in (SCORE_COLUMNS, *points))
    replace_file(folder.scores, "".join(",".join(row) + "\n" for row in rows).encode(), sync=False)


def read_scores(folder: RunFolder) -> list[Point]:
    """A folder of format 1 has none."""
    if not folder.scores.exists():
        return []
    with reading(folder.scores), folder.scores.open(encoding="utf-8-sig", newline="") as stream:
        header, *rows = [
            cells for row in csv.reader(stream) if any(cells := [cell.strip() for cell in row])
        ] or [list(SCORE_COLUMNS)]
        if header != list(SCORE_COLUMNS) or any(len(row) != len(SCORE_COLUMNS) for row in rows):
            raise ValueError(
                f"its header and each row must have the cells {','.join(SCORE_COLUMNS)}"
            )
        return [
            Point(
                int(update),
                int(episode),
                int(step),
                float(seconds),
                *(float(cell) if cell else None for cell in figures),
            )
            for update, episode, step, seconds, *figures in rows
        ]
