"""The named columns of a log file or a DataFrame, as numbers. Only this module needs pandas."""

import csv
import io
import json
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.sde import ProblemWarning

MAX_BYTES = 2**31
MAX_ROWS = 10**7
MOST_LINES_ABOVE = 1000  # the header
SAMPLED_LINES = 2000  # that tell which decimal mark is in use
MOST_MIDNIGHTS = 0.25  # as a share of the rows, for dates that do not show their order
SPREADSHEET_DAYS = 36_526, 54_789  # the years 2000 to 2049, as it stores them
SEPARATORS = ",;\t| "
GROUPING = {".": ",", ",": "."}  # the thousands' mark that goes with each decimal mark


class Table(NamedTuple):
    values: Array  # (rows, columns), the time first; NaN where a cell is empty
    rows: NDArray[np.intp]  # their numbers, as the user sees them


def read_file(file: Path, names: Sequence[str], decimal: str | None) -> Table:
    """The header is the first line that has all the `names`, under any of the separators."""
    try:
        if (size := file.stat().st_size) > MAX_BYTES:
            raise ValueError(f"its {size:,} bytes are above the limit of {MAX_BYTES:,}")
        data = file.read_bytes()
    except OSError as error:
        raise ValueError(error.strerror) from error
    text = data.decode(json.detect_encoding(data), errors="replace")
    lines = io.StringIO(text, newline=None).readlines()
    del data, text
    above, separator, header = _find_header(lines, names)
    columns = _columns_of(header, names)
    del lines[: above + 1]
    check_length(len(lines))
    sample = _cells(lines, separator, columns, first_row=above + 2)
    decimal = decimal or _decimal_mark(sample, names, separator)

    # One column more than the header has, to see a row with too many cells.
    lines.insert(0, separator.join(map(str, range(len(header) + 1))) + "\n")
    frame = pd.read_csv(
        io.BytesIO("".join(lines).encode()),
        sep=separator,
        decimal=decimal,
        usecols=[*columns, len(header)],
        index_col=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
    )
    frame.index += above + 2
    if (surplus := frame[str(len(header))].first_valid_index()) is not None:
        raise ValueError(
            f"row {surplus!s} has more cells than the header's {len(header)}. If it has decimal "
            "commas, save it with semicolons between the cells"
        )
    return _table([frame[str(column)] for column in columns], names, decimal)


def read_frame(frame: Any, names: Sequence[str], decimal: str | None) -> Table:
    """A named index counts as a column, and the rows are counted from 0."""
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"it must be a file's path or a DataFrame, got {checks.brief(frame)}")
    check_length(len(frame))
    has_named_index = any(name not in (None, *frame.columns) for name in frame.index.names)
    frame = frame.reset_index(drop=not has_named_index, allow_duplicates=True)
    columns = _columns_of(list(map(str, frame.columns)), names)
    return _table([frame.iloc[:, column] for column in columns], names, decimal or ".")


def check_length(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"its {rows:,} rows are above the limit of {MAX_ROWS:,}")


def _plain(name: str) -> str:
    """Without case, spaces and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def _without_unit(name: str) -> str:
    return _plain(re.sub(r"[(\[].*[)\]]\s*$", "", unicodedata.normalize("NFKC", name)))


def _matches(header: Sequence[str], name: str) -> list[int]:
    """The columns that have the name as it is, or else loosely, or else but for a unit."""
    for of_cell, wanted in (
        (str.strip, name.strip()),
        (_plain, _plain(name)),
        (_without_unit, _plain(name)),
    ):
        if found := [index for index, cell in enumerate(header) if of_cell(cell) == wanted != ""]:
            return found
    return []


def _columns_of(header: Sequence[str], names: Sequence[str]) -> list[int]:
    columns: list[int] = []
    for name in names:
        if len(found := _matches(header, name)) != 1:
            amount = f"{len(found)} columns" if found else "no column"
            listed = checks.brief([cell.strip() for cell in header], 300)
            raise ValueError(f"it has {amount} called {name!r}; its header is {listed}")
        if found[0] in columns:
            raise ValueError(f"{names[columns.index(found[0])]!r} and {name!r} are one column")
        columns += found
    return columns


def _split(line: str, separator: str) -> list[str]:
    short = line[: csv.field_size_limit() - 1].rstrip("\n")
    return next(csv.reader([short], delimiter=separator, skipinitialspace=True))


def _find_header(lines: Sequence[str], names: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line's number, its separator and its cells: the first that has the most of `names`."""
    best = (0, ",", _split(lines[0], ",") if lines else [])
    most = 0
    for number, line in enumerate(lines[:MOST_LINES_ABOVE]):
        for separator in (own for own in SEPARATORS if own in line):
            cells = _split(line, separator)
            if (count := sum(bool(_matches(cells, name)) for name in names)) > most:
                best = number, separator, cells
                most = count
        if most == len(names):
            break
    return best


def _cells(
    lines: Sequence[str], separator: str, columns: Sequence[int], first_row: int
) -> list[tuple[int, int, str]]:
    """The row, the place among `columns` and the text of some cells that look like numbers."""
    found = []
    for index in range(0, len(lines), 1 + len(lines) // SAMPLED_LINES):
        cells = _split(lines[index], separator)
        for place, text in enumerate(cells[own].strip() for own in columns if own < len(cells)):
            if re.fullmatch(r"[-+]?\d*([.,]\d+)+([eE][-+]?\d+)?", text):
                found.append((first_row + index, place, text))
    return found


def _number_pattern(decimal: str) -> str:
    groups = rf"[1-9]\d{{0,2}}(?:[{GROUPING[decimal]} ]\d{{3}})+"
    return rf"[-+]?(?:{groups}|\d*)(?:[{decimal}]\d*)?(?:[eE][-+]?\d+)?"


def _decimal_mark(sample: list[tuple[int, int, str]], names: Sequence[str], separator: str) -> str:
    with_commas = [cell for cell in sample if "," in cell[2]]
    if not with_commas:
        return "."
    fits = {
        mark: sum(bool(re.fullmatch(_number_pattern(mark), text)) for *_, text in sample)
        for mark in GROUPING
    }
    if fits[","] != fits["."]:
        return max(fits, key=fits.__getitem__)
    if separator == ";":  # which is used where the comma is the decimal mark
        return ","
    row, place, text = with_commas[0]
    raise ValueError(
        f"in column {names[place]!r}, row {row}, the comma of {text} may be a decimal mark or mark "
        'thousands: pass decimal="," or decimal="."'
    )


def _table(columns: Sequence["pd.Series[Any]"], names: Sequence[str], decimal: str) -> Table:
    """A row without any number, such as one of units or a repeated header, is left out."""
    readings = pd.concat([_numbers(column, decimal) for column in columns[1:]], axis=1)
    has_a_number = readings.notna().any(axis=1)
    if not has_a_number.any():
        raise ValueError(f"it has no number in column {names[1]!r}, or in the others")
    columns = [column[has_a_number] for column in columns]
    values = np.column_stack([_times(columns[0], names[0], decimal), readings[has_a_number]])
    for name, column, numbers in zip(names, columns, values.T, strict=True):
        suspects = column[~np.isfinite(numbers)].dropna()
        if len(faulty := suspects[suspects.astype(str).str.strip() != ""]):
            raise ValueError(
                f"in column {name!r}, row {faulty.index[0]}, {checks.brief(str(faulty.iloc[0]))} "
                f"is not a {'time' if name == names[0] else 'finite number'}"
            )
    return Table(values, np.asarray(columns[0].index, np.intp))


def _numbers(column: "pd.Series[Any]", decimal: str) -> "pd.Series[float]":
    """NaN for what is no number."""
    if pd.api.types.is_numeric_dtype(column):
        return column.astype(float)
    text = column.astype(str).str.normalize("NFKC").str.strip().str.replace("\N{MINUS SIGN}", "-")
    text = text.where(text.str.fullmatch(_number_pattern(decimal)))
    text = text.str.replace(f"[{GROUPING[decimal]} ]", "", regex=True).str.replace(decimal, ".")
    return pd.to_numeric(text, errors="coerce").astype(float)


def _times(column: "pd.Series[Any]", name: str, decimal: str) -> Array:
    """Numbers as they are, and timestamps or times of the day as seconds since the first."""
    if pd.api.types.is_datetime64_any_dtype(column) or pd.api.types.is_timedelta64_dtype(column):
        return _seconds(column)
    known = column.dropna()
    if not len(known) or _numbers(known.iloc[:9], decimal).notna().any():
        numbers = _numbers(column, decimal)
        if numbers.dropna().between(*SPREADSHEET_DAYS).all() and numbers.diff().median() < 0.1:
            doubt = f"if {name!r} holds a spreadsheet's dates, the model's unit of time is a day"
            warnings.warn(doubt, ProblemWarning, stacklevel=6)
        return np.asarray(numbers, float)
    text = column.astype(str).str.strip().str.replace(r"(?<=:\d\d),", ".", regex=True)
    first = str(known.iloc[0]).strip()
    if re.fullmatch(r"\d+:\d\d:\d\d([.,]\d+)?", first):
        return _seconds(pd.to_timedelta(text, errors="coerce"))
    if re.match(r"\d{4}\D", first):
        return _seconds(pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce"))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of the day's place
        day_first, month_first = (
            _seconds(pd.to_datetime(text, dayfirst=choice, utc=True, errors="coerce"))
            for choice in (True, False)
        )
    misses = np.isnan(day_first).sum(), np.isnan(month_first).sum()
    if misses[0] != misses[1] or misses[0] == len(text):
        return day_first if misses[0] < misses[1] else month_first
    # Where only a few intervals depend on it, the wrong order makes a month out of midnight.
    differs = np.abs(np.diff(day_first - month_first, prepend=0)) > 1
    if differs.mean() > MOST_MIDNIGHTS:
        raise ValueError(
            f"in column {name!r}, row {text[differs].index[0]}, {text[differs].iloc[0]!r} may have "
            "the day or the month first: write the dates as year-month-day"
        )
    return day_first if np.nanmax(day_first) <= np.nanmax(month_first) else month_first


def _seconds(moments: "pd.Series[Any]") -> Array:
    return np.asarray((moments - moments.min()).dt.total_seconds(), float)
