"""What the commands save: CSV files and figures."""

import contextlib
import csv
import io
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro
from gymnasium.error import DependencyNotInstalled

from ct_core import BadInputError
from ct_core.storage import replace_file
from ct_core.support import printable, writing
from custom_envs.rendering import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Folders = Annotated[tyro.conf.Positional[list[Path]], tyro.conf.arg(metavar="FOLDER...")]
Rows = Iterable[Sequence[object]]  # the first is the header


def save(
    folder: Path,
    tables: Mapping[str, Rows],
    figures: Mapping[str, "Figure"],
) -> None:
    """A figure's label is its caption, which goes beside it as text."""
    for name, rows in tables.items():
        write_csv(folder / f"{name}.csv", rows)
    for name, figure in figures.items():
        from ct_studies import legends  # which needs Matplotlib, as a table does not

        legends.uncover(figure)
        for suffix in ("png", "pdf"):
            save_figure(folder / f"{name}.{suffix}", figure)
        if caption := figure.get_label():
            save_bytes(folder / f"{name}.txt", f"{caption}\n".encode())


def save_figure(file: Path, figure: "Figure") -> None:
    import matplotlib

    picture = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType: many venues reject Type 3
        figure.savefig(picture, format=file.suffix.removeprefix("."))
    save_bytes(file, picture.getvalue())


def write_csv(file: Path, rows: Rows) -> None:
    text = io.StringIO(newline="")
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    save_bytes(file, text.getvalue().encode())


def save_bytes(file: Path, data: bytes) -> None:
    """If the write fails, an earlier file stays. A pipe or a device has nothing to keep."""
    if file.exists() and not file.is_file():
        with writing(file):
            file.write_bytes(data)
    else:
        replace_file(file.resolve() if file.is_symlink() else file, data)


def _inert(cell: object) -> object:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    if not isinstance(cell, str | Path):
        return cell
    return "'" * str(cell).lstrip().startswith(tuple("=+-@")) + printable(cell)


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
def without_a_trace() -> Iterator[Path]:
    """Swallow what is printed, and give a folder for runs that is deleted afterwards."""
    quiet = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(quiet),
        contextlib.redirect_stderr(quiet),
    ):
        yield Path(folder)
