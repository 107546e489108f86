"""Turns log files into encoded rows: a label, a time, float32 dense values and int64 ids."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpuemb.data.cells import is_filled, to_bags, to_dense, to_ids, to_rates
from gpuemb.data.errors import CellError, DataError, in_column
from gpuemb.data.layout import Layout
from gpuemb.data.readers import Chunk, open_reader
from gpuemb.data.readers.base import Columns
from gpuemb.data.times import to_seconds

_MOST_THREADS = 8


class Encoder:
    """Encoded columns are `label`, `time` if named, `negative_rate` if `with_rates`, `dense0`, ... and `ids0`, ...

    A feature is a nullable int64 column, which is cheaper to shuffle, unless it is in `list_columns`.
    """

    def __init__(self, layout: Layout, list_columns: set[str], *, with_rates: bool) -> None:
        self.layout = layout
        self.list_columns = list_columns
        self.with_rates = with_rates

    def encode(self, columns: Columns) -> pa.RecordBatch:
        layout = self.layout
        encoded = {"label": layout.parsed_label.evaluate(columns)}
        if layout.time:
            with in_column(layout.time):
                encoded["time"] = to_seconds(columns[layout.time], layout.time_format)
        if self.with_rates:
            with in_column(layout.rate_column):
                cells = columns.get(layout.rate_column, pa.nulls(len(encoded["label"]), pa.float64()))
                encoded["negative_rate"] = to_rates(cells, layout.sampled_at)
        for index, name in enumerate(layout.dense):
            with in_column(name):
                encoded[f"dense{index}"] = to_dense(columns[name])
        for index, name in enumerate(layout.features):
            with in_column(name):
                encoded[f"ids{index}"] = (to_bags if name in self.list_columns else to_ids)(columns[name])
        return pa.record_batch(encoded)

    def encode_chunk(self, chunk: Chunk) -> pa.RecordBatch | None:
        """Leaves out rows that are empty in every used column, as spreadsheets write; None if all are."""
        kept = None
        try:
            columns = chunk.parse()
            if all(cells.null_count for cells in columns.values()):
                filled = [is_filled(cells) for cells in columns.values()]
                kept = np.flatnonzero(np.any(filled, axis=0))
                columns = {name: cells.take(kept) for name, cells in columns.items()}
            return self.encode(columns) if any(map(len, columns.values())) else None
        except CellError as error:
            raise DataError(f"{chunk.locate(error.row if kept is None else int(kept[error.row]))}: {error}") from None


def encode_files(paths: Sequence[Path], layout: Layout) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Encoded rows in file order, each batch with the number of file bytes that it stands for."""
    readers = [open_reader(path, layout) for path in paths]
    with_rates = layout.sampled_at < 1 or any(layout.rate_column in reader.wanted for reader in readers)
    encoder = Encoder(layout, set().union(*(reader.list_columns for reader in readers)), with_rates=with_rates)
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    # Not `pool.map`, which would read all the files ahead of its results.
    pending: deque[tuple[Future[pa.RecordBatch | None], int]] = deque()

    def finished(leave: int) -> Iterator[tuple[pa.RecordBatch, int]]:
        while len(pending) > leave:
            future, file_bytes = pending.popleft()
            if (rows := future.result()) is not None:
                yield rows, file_bytes

    with ThreadPoolExecutor(threads) as pool:
        for reader in readers:
            for chunk in reader.chunks():
                pending.append((pool.submit(encoder.encode_chunk, chunk), chunk.file_bytes))
                yield from finished(leave=threads)
        yield from finished(leave=0)
