"""The named columns of a log file or a DataFrame, as numbers."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from custom_envs import checks
from custom_envs.checks import Array
from custom_envs.fitting import clock
from custom_envs.fitting.header import columns_of
from custom_envs.fitting.text_file import MAX_ROWS, Row, rows_of

CELLS_AT_ONCE = 2**18  # text takes many times the memory of its numbers
SAMPLED_ROWS = 2000  # that tell which decimal mark is in use
GROUPING = {".": ",", ",": "."}  # the thousands' mark that goes with each decimal mark
EMPTY = {"", "nan", "-nan", "na", "n/a", "#n/a", "#na", "<na>", "nat", "null", "none"}
SWITCHES = {"true": "1", "false": "0"}


class Table(NamedTuple):
    times: Array  # (rows,); this and the next are NaN where a cell is empty
    readings: Array  # (rows, columns)
    rows: NDArray[np.intp]  # their numbers, as the user sees them


def read_file(file: Path, time: str | float, names: Sequence[str], decimal: str | None) -> Table:
    """`time` is a column's name or a period, and `names` are the other columns."""
    wanted = _with_the_time(time, names)
    stamps = []
    readings = []
    try:
        rows = rows_of(file, wanted)
        _, (title, *_), _ = next(rows)
        for block, separator in _blocks(rows, len(wanted)):
            decimal = decimal or _decimal_mark(block, wanted, separator)
            stamps.append(block[0].copy())
            readings.append(_readings(block.iloc[:, -len(names) :], names, decimal or "."))
    except OSError as error:
        raise ValueError(error.strerror) from error
    except csv.Error as error:
        raise ValueError(f"its cells cannot be told apart: {error}") from error
    if not readings:
        raise ValueError("it has no number below its header")
    return _table(time, pd.concat(stamps), title, pd.concat(readings), decimal or ".")


def read_frame(frame: Any, time: str | float, names: Sequence[str], decimal: str | None) -> Table:
    """The index counts as a column, and the rows are counted from 0."""
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"it must be a file's path or a DataFrame, got {checks.brief(frame)}")
    check_length(len(frame))
    if isinstance(time, int) and time in frame.columns:
        raise ValueError(f'time={time} may be a column or a period: pass "{time}" or {time}.0')
    # An index that repeats a column goes without its name.
    levels = ["" if name is None or name in frame.columns else name for name in frame.index.names]
    frame = frame.reset_index(names=levels, allow_duplicates=True)
    header = list(map(str, frame.columns))
    columns = columns_of(header, _with_the_time(time, names))
    readings = _readings(frame.iloc[:, columns[-len(names) :]], names, decimal or ".")
    return _table(time, frame.iloc[:, columns[0]], header[columns[0]], readings, decimal or ".")


def check_length(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"its {rows:,} rows are above the limit of {MAX_ROWS:,}")


def _blocks(rows: Iterator[Row], width: int) -> Iterator[tuple[pd.DataFrame, str]]:
    """Some rows at a time, with their separator."""
    for first, cells, separator in rows:
        numbers = [first]
        for number, own, _ in itertools.islice(rows, CELLS_AT_ONCE // width):
            numbers.append(number)
            cells += own
        yield (
            pd.DataFrame(np.array(cells, object).reshape(-1, width), numbers, dtype=object),
            separator,
        )


def _with_the_time(time: str | float, names: Sequence[str]) -> list[str]:
    return [time, *names] if isinstance(time, str) else list(names)


def _table(
    time: str | float, stamps: "pd.Series[Any]", title: str, readings: pd.DataFrame, decimal: str
) -> Table:
    """With a clock, a row without any reading is left out. With a period, its time has passed."""
    has_a_reading = readings.notna().any(axis=1)
    for name in readings.columns[readings.isna().all()]:
        raise ValueError(f"it has no number in column {name!r}")
    if isinstance(time, str):
        readings = readings[has_a_reading]
        times = _times(stamps[has_a_reading], time, f"{title} {time}", decimal)
    else:
        times = np.arange(len(readings), dtype=np.float64) * float(time)
    return Table(times, readings.to_numpy(float), readings.index.to_numpy(np.intp))


def _readings(cells: pd.DataFrame, names: Sequence[str], decimal: str) -> pd.DataFrame:
    """A row of words alone, such as one of units, counts as empty."""
    columns = [column for _, column in cells.items()]
    numbers = pd.concat([_numbers(own, decimal) for own in columns], axis=1, keys=names)
    has_a_number = numbers.notna().any(axis=1).to_numpy()
    for name, column in zip(names, columns, strict=True):
        is_faulty = has_a_number & ~np.isfinite(numbers[name].to_numpy())
        _refuse_unless_empty(column[is_faulty], name, "finite number")
    return numbers


def _times(column: "pd.Series[Any]", name: str, title: str, decimal: str) -> Array:
    """Numbers as they are, and all else in seconds. The `title` may say how they are written."""
    if column.dtype.kind in "mM":
        return clock.of_moments(column)
    first = column[:100][~_is_empty(column[:100])]
    try:
        if _numbers(first, decimal).notna().any() or not len(first):
            times = clock.of_numbers(np.asarray(_numbers(column, decimal), float), title)
        else:
            times = clock.of_text(column.astype(str).where(~_is_empty(column), ""), title)
    except clock.AmbiguousTimeError as doubt:
        cell = f"row {column.index[doubt.place]}, {checks.brief(str(column.iloc[doubt.place]))}"
        raise ValueError(f"in column {name!r}, {cell} {doubt.advice(name)}") from None
    _refuse_unless_empty(column[~np.isfinite(times)], name, "time")
    return times


def _is_empty(cells: "pd.Series[Any]") -> "pd.Series[bool]":
    return cells.isna() | cells.astype(str).str.strip().str.casefold().isin(EMPTY)


def _refuse_unless_empty(cells: "pd.Series[Any]", name: str, kind: str) -> None:
    for row, cell in cells[~_is_empty(cells)].items():
        raise ValueError(
            f"in column {name!r}, row {row}, {checks.brief(str(cell))} is not a {kind}"
        )


def _number_pattern(decimal: str) -> str:
    groups = rf"[1-9]\d{{0,2}}(?:[{GROUPING[decimal]} ]\d{{3}})+"
    return rf"[-+]?(?:{groups}|\d*)(?:[{decimal}]\d*)?(?:[eE][-+]?\d+)?"


def _decimal_mark(block: pd.DataFrame, names: Sequence[str], separator: str) -> str | None:
    """None if no number has a comma."""
    sample = [
        (row, name, text)
        for row, *cells in block.iloc[:: 1 + len(block) // SAMPLED_ROWS].itertuples()
        for name, text in zip(names, map(str.strip, cells), strict=True)
        if re.fullmatch(r"[-+\N{MINUS SIGN}]?[\d\s]*([.,]\d+)+([eE][-+]?\d+)?", text)
    ]
    with_commas = [cell for cell in sample if "," in cell[2]]
    if not with_commas:
        return None
    texts = pd.Series([text for *_, text in sample])
    fits = {mark: _numbers(texts, mark).count() for mark in GROUPING}
    if fits[","] != fits["."]:
        return max(fits, key=fits.__getitem__)
    if separator == ";":  # which is used where the comma is the decimal mark
        return ","
    row, name, text = with_commas[0]
    raise ValueError(
        f"in column {name!r}, row {row}, the comma of {text} may be a decimal mark or mark "
        'thousands: pass decimal="," or decimal="."'
    )


def _numbers(column: "pd.Series[Any]", decimal: str) -> "pd.Series[float]":
    """NaN for what is no number."""
    if pd.api.types.is_numeric_dtype(column):
        return column.astype(float)
    text = column.astype(str)
    with_points = text if decimal == "." else text.str.translate(str.maketrans(",.", ".,"))
    numbers = pd.to_numeric(with_points, errors="coerce").astype(float)

    rest = text[numbers.isna()].str.normalize("NFKC").str.strip().str.casefold()
    rest = rest.str.replace("\N{MINUS SIGN}", "-").replace(SWITCHES)
    rest = rest[rest.str.fullmatch(_number_pattern(decimal), na=False)]
    rest = rest.str.replace(f"[{GROUPING[decimal]} ]", "", regex=True).str.replace(decimal, ".")
    return numbers.fillna(pd.to_numeric(rest, errors="coerce").astype(float))
