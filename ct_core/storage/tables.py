"""A run's CSV files, also as a spreadsheet saves them again."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path

DELIMITERS = ",;\t"


def read_table(file: Path, first_columns: Sequence[str]) -> list[list[str]]:
    """The header and the rows, with `first_columns` in front. An empty file has neither.

    A row of another length than the header is left as it is, for the caller to judge.
    """
    data = file.read_bytes()
    text = data.decode(json.detect_encoding(data)).lstrip()
    delimiter = max(DELIMITERS, key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = [cells for row in reader if any(cells := [cell.strip() for cell in row])]
    if not lines:
        return []
    while not any(row[-1] for row in lines):  # a spreadsheet keeps a column that was once used
        lines = [row[:-1] for row in lines]
    header, *rows = lines
    if header.count(first_columns[0]) == 0:  # the case of all the names has been changed
        header = [name.lower() for name in header]
    header = [name.lower() if name.lower() in first_columns else name for name in header]
    for name in first_columns:
        if header.count(name) != 1:
            raise ValueError(
                f"its header must have one column {name}, and has {header.count(name)}"
            )
    if not all(header):
        raise ValueError("its header has a column without a name")

    # Where the comma is no delimiter it may be the decimal mark, unless the point is in use.
    if delimiter != "," and not any("." in cell for row in rows for cell in row):
        rows = [[cell.replace(",", ".") for cell in row] for row in rows]
    order = [header.index(name) for name in first_columns]
    order += [column for column in range(len(header)) if column not in order]
    return [[row[i] for i in order] if len(row) == len(order) else row for row in (header, *rows)]
