"""Notices a spreadsheet's closing row of totals, which would otherwise be trained on if its cells parse."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gpuemb.data.cells import to_numbers
from gpuemb.data.errors import CellError
from gpuemb.data.readers.base import Chunk

_CAPTION = re.compile(r"((grand|sub)[ -]?)?totals?:?|(sum|average):?", re.IGNORECASE)


def has_caption(cells: Sequence[str]) -> bool:
    return bool(_CAPTION.fullmatch(next(filter(None, cells), "")))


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
