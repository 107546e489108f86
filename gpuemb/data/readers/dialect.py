"""Finds a delimited file's separator and header, from the columns that it is expected to have."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from gpuemb.data.errors import DataError
from gpuemb.data.layout import Layout
from gpuemb.data.readers.base import loose

_SEPARATORS = ["\t", ",", ";", "::", "|"]
_LINES_SEARCHED = 50
_NUMBER = re.compile(r"-?[\d.]+")


@dataclass(frozen=True)
class Dialect:
    separator: str
    names: list[str]
    lines_above_data: int


def detect_dialect(path: Path, layout: Layout, head: str) -> Dialect:
    """The header is the line that names most of the wanted columns; titles and notes above it are skipped."""
    wanted = {loose(name) for name in layout.used_columns}
    lines = head.split("\n")[:_LINES_SEARCHED]
    readings = [
        Dialect(separator, split_cells(line, separator), number)
        for number, line in enumerate(lines, 1)
        for separator in _SEPARATORS
        if line.strip()
    ]
    if not readings:
        raise DataError(f"{path} has nothing in its first {_LINES_SEARCHED} lines")

    def matches(reading: Dialect) -> int:
        return len(wanted.intersection(map(loose, reading.names)))

    header = max(readings, key=lambda reading: (matches(reading), len(reading.names) > 1))
    is_words = not any(_NUMBER.fullmatch(name.strip()) for name in header.names)
    if matches(header) == len(wanted) or (matches(header) and is_words):
        return header
    if columns := layout.columns:
        # Nothing is skipped here: a title cannot be told from a broken first line, which must be reported.
        def fit(separator: str) -> tuple[int, int]:
            widths = [len(reading.names) for reading in readings if reading.separator == separator]
            return widths.count(len(columns)), sum(widths)

        separator = max(_SEPARATORS, key=fit)
        rows = [reading.names for reading in readings if reading.separator == separator]
        ends_in_separator = all(row[len(columns) :] == [""] for row in rows)
        return Dialect(separator, columns + [""] * ends_in_separator, 0)
    if not matches(header):
        first_line = lines[readings[0].lines_above_data - 1]
        raise DataError(
            f"{path} has no column {layout.used_columns[0]!r}: its first line is {first_line[:200]!r}. "
            "If it has no header, name its columns with --columns"
        )
    return header


def split_cells(line: str, separator: str) -> list[str]:
    if len(separator) > 1 or len(line) > csv.field_size_limit():
        return line.split(separator)
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
