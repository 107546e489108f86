"""Tables whose rows stay where they arrived from elsewhere. Only an index is built over them."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from gpuemb.kernels import abi
from gpuemb.table.context import COUNTERS
from gpuemb.table.group import TableGroup
from gpuemb.table.storage import BUCKET_BYTES

_TABLE, _SLAB = np.dtype(abi.Table), np.dtype(abi.Slab)
_IDS_A_BUCKET = 1.5


class Loan(NamedTuple):
    """One owner's rows for all of a group's tables."""

    ids: torch.Tensor  # distinct within a table, across all loans
    lengths: Sequence[int]  # how many each table has
    found: torch.Tensor  # uint8: whether each id has a row
    rows: torch.Tensor  # fp32, flat
    starts: Sequence[int]  # of each table's matrix in `rows`


class BorrowedTables:
    """Stand in for the tables of an empty replica `group`, for lookups only. Each loan is one slab of each table."""

    def __init__(self, group: TableGroup, loans: Sequence[Loan]) -> None:
        self._group = group
        self._memory: list[torch.Tensor] = []
        lengths = np.array([loan.lengths for loan in loans], np.int64)
        shift = int(lengths.max()).bit_length()
        if len(loans) << shift >= 2**32:
            raise ValueError(f"{lengths.max():,} distinct ids from one of {len(loans):,} shards are too many at once")
        with group.session():
            group.begin_call()
            descriptors = np.frombuffer(group.context.descriptors, _TABLE).copy()
            self._give_indexes(descriptors, lengths.sum(0))
            self._give_slabs(descriptors, loans)
            descriptors["slab_shift"] = shift
            self._descriptors = group.backend.upload(descriptors)
            with self.in_place():
                for number, loan in enumerate(loans):
                    ids, found = loan.ids.to(group.device), loan.found.to(group.device)
                    ends = group.backend.upload(np.cumsum(lengths[number]))
                    group.context.run(
                        "index_loan", len(ids), ids=ids, records=found, values=ends, start=number << shift
                    )

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within this, the group's lookups read these tables."""
        arguments = self._group.context.group
        with self._group.session():
            own = arguments.tables, arguments.candidates
            # Borrowed rows have no headers, so their heat must not be counted.
            arguments.tables, arguments.candidates = self._descriptors.data_ptr(), 0
            try:
                yield
            finally:
                arguments.tables, arguments.candidates = own

    def _give_indexes(self, descriptors: np.ndarray, entries: np.ndarray) -> None:
        buckets = (entries / _IDS_A_BUCKET).astype(np.int64) + 2
        sizes = COUNTERS.itemsize + buckets * BUCKET_BYTES
        zeros = self._group.backend.zeros(int(sizes.sum() + BUCKET_BYTES) // 8, torch.int64)
        starts = zeros.data_ptr() + -zeros.data_ptr() % BUCKET_BYTES + np.cumsum(sizes) - sizes
        descriptors["counters"], descriptors["buckets"] = starts, starts + COUNTERS.itemsize
        descriptors["bucket_count"] = buckets
        self._memory.append(zeros)

    def _give_slabs(self, descriptors: np.ndarray, loans: Sequence[Loan]) -> None:
        group, slabs = self._group, np.zeros((len(descriptors), len(loans)), _SLAB)
        dtypes = [storage.config.dtype for storage in group.storages]
        for dtype in set(dtypes):
            tables = np.array([one == dtype for one in dtypes])
            for number, loan in enumerate(loans):
                # Exact, since the owner holds them in this type. Missing ids' first vectors are rounded to it too.
                rows = loan.rows.to(group.device, dtype)
                slabs["weights"][tables, number] = rows.data_ptr() + dtype.itemsize * np.array(loan.starts)[tables]
                self._memory.append(rows)
        directory = group.backend.upload(slabs.ravel())
        descriptors["slabs"] = directory.data_ptr() + np.arange(len(slabs)) * len(loans) * ctypes.sizeof(abi.Slab)
        self._memory.append(directory)
