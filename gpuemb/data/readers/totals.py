"""Notices a spreadsheet's totals and subtotals, which would otherwise be trained on if their cells parse."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa

from gpuemb.data.cells import is_filled, to_numbers
from gpuemb.data.errors import CellError
from gpuemb.data.readers.base import Chunk

_CAPTION = re.compile(r"((grand|sub)[ -]?)?totals?:?|(sum|average):?", re.IGNORECASE)
# Spreadsheets put the group's name first, as in "March Total".
_SUBTOTAL = re.compile(r"(.* )?(sub-?)?totals?:?", re.IGNORECASE)
_WORD = re.compile("otal|OTAL")


def has_caption(cells: Sequence[str]) -> bool:
    return bool(_CAPTION.fullmatch(next(filter(None, cells), "")))


def may_hold_subtotals(id_columns: Sequence[pa.Array]) -> bool:
    """Whether any row has so few ids. This spares most files a search of their text."""
    too_many = min(2, len(id_columns))
    ids_so_far = accumulate(is_filled(cells).astype(np.int32) for cells in id_columns)
    return all((counts < too_many).any() for counts in ids_so_far)


def lines_that_mention_totals(text: str) -> Iterator[tuple[int, int]]:
    """Where each starts and ends. `text` ends with a line break."""
    end = 0
    while word := _WORD.search(text, end):
        end = text.index("\n", word.end())
        yield text.rfind("\n", 0, word.start()) + 1, end


def is_subtotal(cells: Sequence[str], id_columns: Sequence[int]) -> bool:
    """A caption, and no id beside it. Where the caption is in the only column of ids, it may be an id itself."""
    first = next((index for index, cell in enumerate(cells) if cell), 0)
    others = [cells[index] for index in id_columns if index != first]
    return bool(others and not any(others) and _SUBTOTAL.fullmatch(cells[first]))


def holds_a_sum(last_row: Mapping[str, str], chunks: Iterable[Chunk]) -> bool:
    """Whether a cell of the last row adds up its column. `chunks` includes that row."""
    sums = {name: 0.0 for name, cell in last_row.items() if cell}
    terms = dict.fromkeys(sums, 0)
    for chunk in chunks:
        columns = chunk.parse()
        for name in list(sums):
            try:
                numbers = np.nan_to_num(to_numbers(columns[name]))
            except CellError:
                del sums[name]
            else:
                sums[name] += float(numbers.sum())
                terms[name] += int(np.count_nonzero(numbers))
    # A row that only repeats the one other value is no evidence.
    return any(terms[name] > 2 and _is_half(last_row[name], total) for name, total in sums.items())


def _is_half(cell: str, total: float) -> bool:
    try:
        return total != 0 and math.isclose(2 * float(cell), total, rel_tol=1e-6)
    except ValueError:
        return False
