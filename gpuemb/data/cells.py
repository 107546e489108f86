"""Turns a column as a file stores it into text, numbers or ids. Empty cells become nulls."""

from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuemb.data.errors import CellError
from gpuemb.data.ids import hash_packed

_MISSING_NUMBERS = pa.array(["", "na", "n/a", "#n/a", "null", "none", "\\n"])
_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_filled(cells: pa.Array) -> np.ndarray:
    """Arrow's own conversion reads one bit at a time."""
    if cells.null_count in (0, len(cells)):
        return np.full(len(cells), not cells.null_count)
    mask = cells.is_valid()
    bits = np.unpackbits(np.frombuffer(mask.buffers()[1], np.uint8), count=mask.offset + len(mask), bitorder="little")
    return bits[mask.offset :].view(bool)


def refuse(cells: pa.Array, row: int, problem: str) -> NoReturn:
    value = cells[row].as_py()
    raise CellError(row, f"{'an empty cell' if value is None else repr(value)[:80]} {problem}")


def require(cells: pa.Array, good: np.ndarray, problem: str) -> None:
    if not good.all():
        refuse(cells, int(good.argmin()), problem)


def cast(cells: pa.Array, kind: pa.DataType, problem: str) -> pa.Array:
    """`cells.cast(kind)`, but an error points at the first cell that fails."""
    try:
        return cells.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        good, bad = 0, len(cells)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            cells[good:middle].cast(kind)
            good = middle
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            bad = middle
    refuse(cells, good, problem)


def to_text(cells: pa.Array) -> pa.Array:
    if cells.type == pa.uuid():  # spelled as a text file or a request would have it
        return pa.array([cell and str(cell) for cell in cells.to_pylist()], pa.string())
    return cast(cells, pa.string(), "is not a single value")


def to_numbers(cells: pa.Array) -> np.ndarray:
    """float64, with NaN for missing values. True and false count as 1 and 0."""
    if pa.types.is_integer(cells.type) or cells.type in (pa.float64(), pa.bool_()):
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    text = to_text(cells)  # a float32 too: its 0.7 must equal the 0.7 of a label expression
    try:
        numbers = text.cast(pa.float64())
    except pa.ArrowInvalid:
        text = pc.utf8_trim_whitespace(text)
        words = pc.utf8_lower(text)
        text = pc.if_else(pc.is_in(words, _MISSING_NUMBERS), None, text)
        for word, digit in _TRUTH.items():
            text = pc.if_else(pc.equal(words, word), digit, text)
        numbers = cast(text, pa.float64(), "is not a number (write numbers like 1234.5)")
    return numbers.to_numpy(zero_copy_only=False)


def to_dense(cells: pa.Array) -> pa.Array:
    numbers = to_numbers(cells)
    require(cells, ~(np.abs(numbers) > _LARGEST_FLOAT32), "is too large: dense values must fit a float32")
    return pa.array(numbers.astype(np.float32))


def to_rates(cells: pa.Array, default: float) -> np.ndarray:
    """Sampling rates, with `default` for an empty cell."""
    numbers = to_numbers(cells)
    require(cells, ~((numbers < np.finfo(np.float32).tiny) | (numbers > 1)), "is not a rate above 0 and at most 1")
    return np.nan_to_num(numbers, nan=default).astype(np.float32)


def to_ids(cells: pa.Array) -> pa.Array:
    """int64: one id a cell."""
    if pa.types.is_integer(cells.type):
        return cells.cast(pa.int64(), safe=False)
    if pa.types.is_floating(cells.type):
        return _float_ids(cells)
    is_bytes = cells.type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(cells.type)
    if not is_bytes and cells.type != pa.string():
        cells = to_text(cells)
    text = cells.cast(pa.large_binary())
    _, offset_bytes, data = text.buffers()
    offsets = np.frombuffer(offset_bytes, np.int64, len(text) + 1, 8 * text.offset)
    present = offsets[1:] > offsets[:-1]
    if text.null_count:
        present &= is_filled(text)
    return _nullable(hash_packed(memoryview(data), offsets), present)


def to_bags(cells: pa.Array) -> pa.Array:
    """list<int64>, never null: a list cell without its empty items, or a bag of at most one id."""
    if is_list(cells.type):
        items, sizes = cells.flatten(), pc.list_value_length(cells).fill_null(0).to_numpy()
    else:
        items, sizes = cells, np.ones(len(cells), np.int64)
    rows = np.repeat(np.arange(len(cells)), sizes)
    try:
        ids = to_ids(items)
    except CellError as error:
        raise CellError(int(rows[error.row]), str(error)) from None
    lengths = np.bincount(rows[is_filled(ids)], minlength=len(cells))
    return pa.ListArray.from_arrays(np.concatenate([[0], lengths.cumsum()]).astype(np.int32), ids.drop_null())


def _float_ids(cells: pa.Array) -> pa.Array:
    """pandas saves an integer column that has gaps as floats. Other floats are ids by their text."""
    numbers = cells.to_numpy(zero_copy_only=False)
    exact_below = 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    require(
        cells,
        ~(np.abs(numbers) >= exact_below),
        "is a float that has lost digits: store ids as integers or text",
    )
    whole = numbers == np.floor(numbers)
    fractions = to_ids(pc.filter(cells, ~whole).cast(pa.string()))
    ids = np.where(whole, numbers, 0).astype(np.int64)
    ids[~whole] = fractions.fill_null(0).to_numpy()
    return _nullable(ids, ~np.isnan(numbers))


def _nullable(ids: np.ndarray, present: np.ndarray) -> pa.Array:
    validity = pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(pa.int64(), len(ids), [validity, pa.py_buffer(ids)])
