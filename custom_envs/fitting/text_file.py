"""The rows of a log that is a text file: the cells under the user's names, as text."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self, TextIO

import charset_normalizer

from custom_envs.fitting.header import columns_of, matches, mentions

MAX_BYTES = 2**31
MAX_ROWS = 10**7
MOST_LINES_ABOVE = 1000  # the header
SAMPLED_BYTES = 2**16
# A log has too few letters to tell one code page from another, so only the usual one is tried.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
SEPARATORS = "\t;|, "  # the later ones also occur within names and numbers

_NOT_ASCII = bytes(range(128, 256))
_COMMENT = re.compile(r"[\s\N{BYTE ORDER MARK}]*(#+|%+|//)( |$|(?=\t))")
_BEGINS_AS_A_NUMBER = re.compile(r"\s*[-+\N{MINUS SIGN}]?[.,]?\d")


Row = tuple[int, list[str], str]
"""Its number, its cells under the names, and their separator."""


class _Header(NamedTuple):
    cells: list[str]
    separator: str
    is_a_comment: bool = False

    @classmethod
    def of(cls, line: str) -> Self:
        if mark := _COMMENT.match(line):
            line = line[mark.end() :]
        separator = _separator_of(line)
        cells: list[str] = []
        for cell in _split(line, separator):
            is_a_unit = separator == " " and cell.startswith(("(", "["))
            if cells and (is_a_unit or re.search(r"[(\[][^)\]]*$", cells[-1])):
                cells[-1] += separator + cell
            else:
                cells.append(cell)
        return cls(cells, separator, bool(mark))

    def matched(self, names: Sequence[str]) -> int:
        return sum(bool(matches(self.cells, name)) for name in names)


class _Layout(NamedTuple):
    """Where the rows under one header have the named cells."""

    separator: str
    width: int
    columns: list[int]

    @classmethod
    def of(cls, header: _Header, first_row: str, names: Sequence[str]) -> Self:
        cells, separator, is_a_comment = header
        # A header in a comment, as NumPy writes it, was typed apart from the rows.
        is_as_wide = len(_split(first_row, separator)) == len(cells)
        if (is_a_comment and not is_as_wide) or separator not in first_row:
            separator = _separator_of(first_row)
        if is_a_comment and not cells[0] and len(_split(first_row, separator)) < len(cells):
            cells = cells[1:]  # a separator follows the comment's mark
        return cls(separator, len(cells), columns_of(cells, names))

    def named(self, cells: list[str]) -> list[str]:
        return [cells[column] if column < len(cells) else "" for column in self.columns]


def rows_of(file: Path, names: Sequence[str]) -> Iterator[Row]:
    """The header's row, and then the others. One that holds no number has empty cells.

    The header is the first line that has all the `names`. It may come again, in another order.
    """
    if (size := file.stat().st_size) > MAX_BYTES:
        raise ValueError(f"its {size:,} bytes are above the limit of {MAX_BYTES:,}")
    with file.open(encoding=_encoding_of(file), errors="replace") as stream:
        count = sum(not line.isspace() for line in stream)
        if count > MAX_ROWS + MOST_LINES_ABOVE:
            raise ValueError(f"its {count:,} lines are above the limit of {MAX_ROWS:,} rows")
        stream.seek(0)
        number, header = _first_header(stream, names)
        titles = [header.cells[column] for column in columns_of(header.cells, names)]
        yield number, titles, header.separator
        yield from _rows_below(header, number, stream, names)


def _encoding_of(file: Path) -> str:
    with file.open("rb") as stream:
        sample = stream.read(SAMPLED_BYTES).rstrip(_NOT_ASCII)  # it may end within a letter
    match = charset_normalizer.from_bytes(sample, cp_isolation=ENCODINGS, threshold=1).best()
    if match is None:
        raise ValueError("it is no text in Unicode or Windows-1252: save it as CSV in UTF-8")
    return match.encoding


def _separator_of(line: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        return sniffer.sniff(line[:SAMPLED_BYTES].strip("\n "), SEPARATORS).delimiter
    except csv.Error:  # it has a single cell
        return ","


def _split(line: str, separator: str, later_lines: TextIO | None = None) -> list[str]:
    """A quoted cell may go on in the `later_lines`."""
    own = line.lstrip("\N{BYTE ORDER MARK}")  # which each appended export may bring
    if '"' not in own:  # which is several times as quick
        return own.split() if separator == " " else own.rstrip("\n").split(separator)
    lines = itertools.chain([own.strip() if separator == " " else own], later_lines or ())
    return next(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _first_header(stream: TextIO, names: Sequence[str]) -> tuple[int, _Header]:
    """With its row. If no line has all the names, it is the first that has the most."""
    best = 1, _Header([], ",")
    most = -1
    for number, line in enumerate(itertools.islice(stream, MOST_LINES_ABOVE), start=1):
        if most < sum(mentions(line, name) for name in names):
            header = _Header.of(line[:SAMPLED_BYTES])
            if (count := header.matched(names)) > most:
                best = number, header
                most = count
        if most == len(names):
            break
    return best


def _rows_below(header: _Header, above: int, stream: TextIO, names: Sequence[str]) -> Iterator[Row]:
    layout = None
    # Other lines count only if numbers follow, and not if they are a footer or the next title.
    wordy: list[int] = []
    fault = None
    for number, line in enumerate(stream, start=above + 1):
        if layout is None:
            if (again := _whole_header(line, names)) is not None:
                header = again
            if again is not None or not _may_be_the_first_row(line):
                continue
            layout = _Layout.of(header, line, names)
        cells = _split(line, layout.separator, stream)
        named = layout.named(cells)
        if _COMMENT.match(line) or not any(map(_BEGINS_AS_A_NUMBER.match, named)):
            if (again := _whole_header(line, names)) is not None:
                header, layout, wordy, fault = again, None, [], None
            elif not line.isspace():
                wordy.append(number)
                fault = fault or _as_another_header(number, cells, layout, names)
            continue

        if fault is not None:
            raise ValueError(fault)
        for empty_row in wordy:
            yield empty_row, [""] * len(names), layout.separator
        wordy.clear()
        if len(cells) > layout.width and any(map(str.strip, cells[layout.width :])):
            raise ValueError(
                f"row {number} has more cells than the header's {layout.width}. If it has decimal "
                "commas or a space within a cell, save it with semicolons between the cells"
            )
        if len(cells) < layout.width and layout.separator == " ":
            fault = (  # unless it is the last row, which a logger may have broken off
                f"row {number} has fewer cells than the header's {layout.width}, and spaces do not "
                "show which are missing: save it with semicolons between the cells"
            )
            continue
        yield number, named, layout.separator


def _may_be_the_first_row(line: str) -> bool:
    """A row of units is none."""
    cells = _split(line, _separator_of(line))
    return not _COMMENT.match(line) and any(map(_BEGINS_AS_A_NUMBER.match, cells))


def _whole_header(line: str, names: Sequence[str]) -> _Header | None:
    if not all(mentions(line, name) for name in names):
        return None
    header = _Header.of(line)
    return header if header.matched(names) == len(names) else None


def _as_another_header(
    number: int, cells: list[str], layout: _Layout, names: Sequence[str]
) -> str | None:
    """Why no row can be read below these cells, if they are the header of other columns."""
    missing = [name for name in names if not matches(cells, name)]
    words = set(filter(None, map(str.strip, cells)))
    has_a_name = len(missing) < len(names) and len(words) > 1
    is_as_wide = len(words) == layout.width and not _COMMENT.match(layout.separator.join(cells))
    if missing and (has_a_name or is_as_wide):
        return f"row {number} is another header, and has no column called {missing[0]!r}"
    return None
