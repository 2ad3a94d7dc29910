"""What the scripts print and save: Markdown tables, CSV files and figures."""

import contextlib
import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gymnasium.error import DependencyNotInstalled
from rich import box
from rich.console import Console
from rich.table import Table

from ct_core import BadInputError, StorageError
from custom_envs.rendering import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Rows = Iterable[Sequence[object]]  # the first is the header


def print_table(title: str, rows: Rows) -> None:
    """Floats get three digits. No cell is read as markup."""
    header, *body = ([f"{x:.3g}" if isinstance(x, float) else str(x) for x in row] for row in rows)
    table = Table(*header, box=box.MARKDOWN, title=title)
    for row in body:
        table.add_row(*row)
    Console(width=200, markup=False, emoji=False, highlight=False).print(table)


def save(folder: Path, tables: Mapping[str, Rows], figures: Mapping[str, "Figure"]) -> None:
    for name, rows in tables.items():
        write_csv(folder / f"{name}.csv", rows)
    for name, figure in figures.items():
        with writing(file := folder / f"{name}.png"):
            figure.savefig(file)


def write_csv(file: Path, rows: Rows) -> None:
    with writing(file), file.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows(rows)


def make_folder(flag: str, folder: Path) -> None:
    """Call this before the work, so that none is lost to a bad path."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInputError(f"{flag} {folder}: {error.strerror}") from error


def require_extra(purpose: str, *modules: str, extra: str) -> None:
    try:
        require(purpose, *modules, extra=extra)
    except DependencyNotInstalled as error:
        raise BadInputError(str(error)) from error


@contextlib.contextmanager
def writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {file}: {error.strerror}") from error
