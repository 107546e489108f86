"""CSV, TSV and their relatives. Arrow parses the chunks; this file cuts them and explains what is wrong."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from gpuemb.data.errors import DataError
from gpuemb.data.layout import Layout
from gpuemb.data.readers import totals
from gpuemb.data.readers.base import Chunk, Columns, find_columns
from gpuemb.data.readers.dialect import detect_dialect, split_cells
from gpuemb.data.readers.text import LONGEST_RECORD, TextFile

_UNIT_SEPARATOR = "\x1f"  # stands in for `::`, since Arrow splits on one character
_FEWEST_SIGNS = 5


class DelimitedReader:
    def __init__(self, path: Path, layout: Layout, head: str) -> None:
        self.path = path
        self.list_columns: set[str] = set()
        self._features, self._dense = layout.features, layout.dense
        self._dialect = detect_dialect(path, layout, head)
        self.wanted = layout.columns_to_read(self._dialect.names)
        self._positions = find_columns(path, self.wanted, self._dialect.names)
        self._has_quoting = self._dialect.separator != "::"
        # A quote opens a cell only at the cell's start, and is plain text anywhere else.
        inside_cell = rf"[^{re.escape(self._dialect.separator)}\n]"
        opened = rf'(?<!{inside_cell})"(?:[^"]++|"")*+'
        closed = rf'{opened}"\ *+(?!{inside_cell})'
        self._unfinished_cell = re.compile(opened + r"\Z")
        self._quoted_cell = re.compile(closed)
        self._well_quoted = re.compile(rf'(?:[^"]++|{closed}|(?<={inside_cell})")*+')

    def chunks(self) -> Iterator[Chunk]:
        last = None
        for first_line, text, chunk in self._chunks():
            yield chunk
            if end := len(text.rstrip(f'{self._dialect.separator}" \t\n')):
                last = first_line, text, end
        if last:
            self._refuse_totals(*last)

    def _refuse_subtotals(self, first_line: int, text: str) -> None:
        id_columns = [self._positions[name] for name in self._features]
        for start, end in totals.lines_that_mention_totals(text):
            if (cells := self._cells(text[start:end])) and totals.is_subtotal(cells, id_columns):
                raise self._totals_error(first_line, text, start, "remove it, and any others like it")

    def _refuse_totals(self, first_line: int, text: str, end: int) -> None:
        """Judges the last row that is not blank, whose last filled cell ends at `end`."""
        start = text.rfind("\n", 0, end) + 1
        if not (cells := self._cells(text[start : text.index("\n", end)])):
            return
        row = {name: cells[index] for name, index in self._positions.items()}
        has_ids = any(row[name] for name in self._features)
        if totals.has_caption(cells) or (not has_ids and totals.holds_a_sum(row, (c for *_, c in self._chunks()))):
            advice = "remove it and any subtotals, or if it is data, move it up a line"
            raise self._totals_error(first_line, text, start, advice)

    def _cells(self, line: str) -> list[str]:
        """Empty for a line that is only part of a row."""
        cells = [cell.strip() for cell in split_cells(line, self._dialect.separator)]
        return cells if len(cells) == len(self._dialect.names) and not line.count('"') % 2 else []

    def _totals_error(self, first_line: int, text: str, start: int, advice: str) -> DataError:
        line, record = first_line + text.count("\n", 0, start), text[start : text.index("\n", start)]
        return DataError(f"{self.path}, line {line}: {record[:80]!r} looks like a row of totals: {advice}")

    def _chunks(self) -> Iterator[tuple[int, str, Chunk]]:
        with TextFile(self.path) as file:
            for _ in range(self._dialect.lines_above_data):
                file.read_lines()
            for first_line, text in file.chunks():
                if self._has_quoting and '"' in text:
                    text = self._finish_quoted_cell(text, first_line, file)
                parse = partial(self._parse, text, first_line)
                yield first_line, text, Chunk(parse, partial(self._locate, text, first_line), file.take_progress())

    def _finish_quoted_cell(self, text: str, first_line: int, file: TextFile) -> str:
        """Reads on while `text` ends inside quotes. Arrow would take all after a stray quote for one cell."""
        checked = 0
        while (checked := self._well_quoted.match(text, checked).end()) < len(text):  # type: ignore[union-attr]
            may_close = self._unfinished_cell.match(text, checked) and len(text) - checked < LONGEST_RECORD
            # Doubling the cell each time keeps the rereading linear.
            lines = file.read_lines(len(text) - checked) if may_close else ""
            if not lines:
                line = first_line + text.count("\n", 0, checked)
                raise DataError(f"{self.path}, line {line}: a cell starts with a quote but does not end with one")
            text += lines
        return text

    def _parse(self, text: str, first_line: int) -> Columns:
        separator, data = self._dialect.separator, text
        if not self._has_quoting:
            separator, data = _UNIT_SEPARATOR, text.replace(separator, _UNIT_SEPARATOR)
        names = [str(index) for index in range(len(self._dialect.names))]
        used = [names[index] for index in {*self._positions.values()}]
        encoded = data.encode()
        try:
            table = csv.read_csv(
                pa.BufferReader(encoded),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(encoded) + 1),
                csv.ParseOptions(
                    delimiter=separator,
                    quote_char=self._has_quoting and '"' in text and '"',
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: "skip" if _is_blank(row.text, separator) else "error",
                ),
                csv.ConvertOptions(
                    include_columns=used,
                    column_types=dict.fromkeys(used, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid as error:
            self._row_lines(text, first_line)
            raise DataError(f"{self.path}, after line {first_line}: {error}") from None
        columns = {name: table[names[index]].combine_chunks() for name, index in self._positions.items()}
        if first_line == self._dialect.lines_above_data + 1:
            self._refuse_thousands_points(columns)
        if " " in text:
            columns = {name: _trim(cells) for name, cells in columns.items()}
        if totals.may_hold_subtotals([columns[name] for name in self._features]):
            self._refuse_subtotals(first_line, text)
        return columns

    def _refuse_thousands_points(self, columns: Columns) -> None:
        """Fractions seldom all have three digits, none below 1, in a column whose other numbers are whole and small."""
        for name in self._dense:
            cells = columns[name].drop_null()
            pointed = cells.filter(pc.match_substring_regex(cells, r"^-?[1-9]\d{0,2}\.\d{3}$"))
            if len(pointed) < _FEWEST_SIGNS:
                continue
            if 0 < len(cells) - len(pointed) == pc.match_substring_regex(cells, r"^-?\d{1,3}$").true_count:
                raise DataError(
                    f"{self.path}, column {name!r}: is {pointed[0].as_py()!r} a fraction, or does the point separate "
                    "thousands? Remove such points, or give the fractions a fourth digit"
                )

    def _locate(self, text: str, first_line: int, row: int) -> str:
        return f"{self.path}, line {self._row_lines(text, first_line)[row]}"

    def _row_lines(self, text: str, first_line: int) -> list[int]:
        """The line on which each of Arrow's rows starts; raises at one with the wrong number of cells."""
        if self._has_quoting:
            # `TextFile` leaves no carriage returns, so they are free to mark the line breaks inside cells.
            text = self._quoted_cell.sub(lambda cell: "x" + "\r" * cell[0].count("\n"), text)
        separator, expected = self._dialect.separator, len(self._dialect.names)
        starts, line = [], first_line
        for record in text.split("\n"):
            cells = record.count(separator) + 1
            if record and cells == expected:
                starts.append(line)
            elif not _is_blank(record, separator):
                advice = "" if cells > 1 else f": remove {record[:40]!r} if it is a title or a note"
                raise DataError(
                    f"{self.path}, line {line}: expected {expected} cells separated by {separator!r}, "
                    f"found {cells}{advice}"
                )
            line += 1 + record.count("\r")
        return starts


def _is_blank(record: str, separator: str) -> bool:
    return not record.replace(separator, "").strip()


def _trim(cells: pa.Array) -> pa.Array:
    trimmed = pc.ascii_trim(cells, " ")
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)
