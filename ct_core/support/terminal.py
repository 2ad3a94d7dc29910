"""Notices and signs of progress, in a terminal or a log. No text is ever read as markup."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

from rich.box import MARKDOWN, Box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from ct_core.support.text import printable

FIRST_SIGN, BETWEEN_SIGNS = 10.0, 60.0  # seconds, in a log


def say(text: str) -> None:
    """Print `text` as it is: a folder's name is neither markup nor to be wrapped."""
    Console().out(printable(text), highlight=False)


def print_table(
    title: str | None, rows: Iterable[Sequence[object]], digits: int = 3, box: Box = MARKDOWN
) -> None:
    """The first row is the header. No cell is cut to fit the terminal."""

    def text(cell: object) -> str:
        if isinstance(cell, float):
            return f"{cell:.{digits}g}"
        return "-" if cell is None else printable(cell)

    header, *body = rows
    table = Table(
        box=box, title=title, pad_edge=box is MARKDOWN, collapse_padding=box is not MARKDOWN
    )
    for name in header:
        table.add_column(text(name), justify="left" if box is MARKDOWN else "right")
    for row in body:
        table.add_row(*map(text, row))
    Console(width=10_000, markup=False, emoji=False, highlight=False).print(table)


def warn(text: str) -> None:
    Console(stderr=True).out(f"warning: {printable(text)}", highlight=False)


class Heartbeat:
    """Where standard error is no terminal, long work writes a line now and then, with `detail`."""

    def __init__(self, text: str, first: float | None = None) -> None:
        self.detail, self._text, self._stream = "", printable(text), sys.stderr
        self._pause, self._stopped = first or FIRST_SIGN, threading.Event()

    def __enter__(self) -> Self:
        if not Console(stderr=True).is_terminal:
            threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._stopped.set()

    def __rich__(self) -> Text:
        return Text(f"{self._text}: {self.detail}" if self.detail else self._text)

    def _beat(self) -> None:
        began = time.monotonic()
        while not self._stopped.wait(self._pause):
            with contextlib.suppress(OSError):  # a full disk is reported where it matters
                seconds = time.monotonic() - began
                print(f"{self.__rich__()} ({seconds:.0f} s)", file=self._stream, flush=True)
            self._pause = BETWEEN_SIGNS


@contextlib.contextmanager
def waiting(text: str) -> Iterator[Callable[[str], None]]:
    """A spinner that leaves no trace, or a `Heartbeat`. Gives a function that adds a detail."""
    with Heartbeat(text) as sign, Console(stderr=True).status(sign):
        yield lambda detail: setattr(sign, "detail", detail)


def progress_bar(auto_refresh: bool = False) -> Progress:
    """On standard error. A run refreshes it itself, as a thread would contend with the training."""
    description, bar, _, remaining = Progress.get_default_columns()
    note = TextColumn("{task.fields[note]}", markup=False)
    return Progress(
        *(description, bar, MofNCompleteColumn(), remaining, note),
        console=Console(stderr=True),
        auto_refresh=auto_refresh,
        redirect_stdout=False,
    )
