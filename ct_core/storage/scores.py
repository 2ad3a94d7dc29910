"""scores.csv: a seed's effort and its policy's score, at some of its updates.

It is apart from metrics.csv, which has every update and is the same in every run of a seed.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ct_core.storage import migrations
from ct_core.storage.run_folder import RunFolder, reading, replace_file
from ct_core.storage.tables import read_table

SCORE_COLUMNS = ("update", "episode", "step", "cpu_seconds", "return", "score", "cost_ratio")


class Point(NamedTuple):
    """A row. One that only marks a checkpoint has none of the last three."""

    update: int
    episode: int
    step: int
    cpu_seconds: float
    discounted_return: float | None = None
    score: float | None = None
    cost_ratio: float | None = None


def write_scores(folder: RunFolder, points: Sequence[Point]) -> None:
    rows = (["" if cell is None else str(cell) for cell in row] for row in (SCORE_COLUMNS, *points))
    replace_file(folder.scores, "".join(",".join(row) + "\n" for row in rows).encode(), sync=False)


def read_scores(folder: RunFolder, episodes: int = 0) -> list[Point]:
    """The rows in the order of their updates. They must reach `episodes`, if there is a file."""
    if not folder.scores.exists():
        return []
    with reading(folder.scores):
        if not (lines := read_table(folder.scores, SCORE_COLUMNS[:-1])):
            raise ValueError("it is empty; remove it to go on without the scores")
        header, *rows = migrations.scores(lines)
        if any(len(row) != len(header) for row in rows):
            raise ValueError(f"each row must have the {len(header)} cells of its header")
        points = sorted(
            (_point(dict(zip(header, row, strict=True))) for row in rows),
            key=lambda point: point.update,
        )
        if len({point.update for point in points}) < len(points):
            raise ValueError("it has two rows for one update")
        if (last := points[-1].episode if points else 0) < episodes:
            raise ValueError(
                f"it ends at episode {last}, and the run at {episodes}; remove it to go on without "
                "the scores"
            )
        return points


def _point(row: Mapping[str, str]) -> Point:
    update, episode, step, seconds, *figures = (row[name] for name in SCORE_COLUMNS)
    results = (float(cell) if cell else None for cell in figures)
    return Point(int(update), int(episode), int(step), float(seconds), *results)
