"""A table's rows, in slabs. Growth adds a slab, so it never needs a second copy of the rows.

Slabs have one size, but a table's only slab may be smaller, and doubles. The first slabs are in HBM and the
rest in host memory. Callers wait for the device before they change anything here.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpuemb.kernels import abi
from gpuemb.table.memory import Buffer, Memory

_HEADER_BYTES = ctypes.sizeof(abi.Header)
_BLOCK_BYTES = ctypes.sizeof(abi.Block)
_SLAB_FIELDS = len(abi.Slab._fields_)


def header_bytes(rows: int) -> int:
    """Of the headers, free list and blocks of a whole number of blocks of rows."""
    return rows * (_HEADER_BYTES + 4) + rows // abi.kBlockRows * _BLOCK_BYTES


@dataclass
class _Slab:
    rows: int
    weights: Buffer
    state: Buffer
    headers: Buffer

    def header_arrays(self) -> tuple[torch.Tensor, ...]:
        return self.headers.bytes.tensor_split([self.rows * _HEADER_BYTES, self.rows * (_HEADER_BYTES + 4)])


class Slabs:
    def __init__(self, memory: Memory, descriptor: Any, slab_bytes: int) -> None:
        self._memory, self._descriptor = memory, descriptor
        rows = max(slab_bytes // (descriptor.row_bytes + _HEADER_BYTES), abi.kBlockRows)
        descriptor.slab_shift = rows.bit_length() - 1
        self.slab_rows: int = 1 << descriptor.slab_shift
        self._slabs: list[_Slab] = []
        self._addresses = np.zeros((0, _SLAB_FIELDS), np.int64)
        self._directory = memory.take(0)
        self.capacity = self.hbm_rows = 0

    @property
    def row_bytes(self) -> int:
        """Weights and state: what moves between tiers."""
        return int(self._descriptor.row_bytes + 4 * self._descriptor.state_floats)

    def capacity_for(self, rows: int) -> int:
        if rows <= self.slab_rows:
            return max(1 << (rows - 1).bit_length(), abi.kBlockRows, self.capacity)
        return max(-(-rows // self.slab_rows) * self.slab_rows, self.capacity)

    def fixed_growth(self, capacity: int) -> int:
        """The HBM, rows aside, that growing to `capacity` takes."""
        directory = self._directory_length(-(-capacity // self.slab_rows)) * ctypes.sizeof(abi.Slab)
        return header_bytes(capacity - self.capacity) + directory - self._directory.nbytes

    def next_capacity(self, capacity: int) -> int:
        """The size after one `grow` on the way to `capacity`."""
        return min(capacity, self.slab_rows) if self.capacity < self.slab_rows else self.capacity + self.slab_rows

    def grow(self, capacity: int, *, on_host: bool) -> None:
        """Adds one slab, or replaces the only slab with a larger one."""
        rows = min(capacity, self.slab_rows)
        number = (capacity - 1) // self.slab_rows
        slab = _Slab(rows, *self._take_rows(rows, on_host), self._memory.take(header_bytes(rows)))
        if number >= len(self._addresses):
            length = self._directory_length(number + 1)
            self._directory = self._memory.take(length * ctypes.sizeof(abi.Slab))
            self._addresses = np.resize(self._addresses, (length, _SLAB_FIELDS))
        if number < len(self._slabs):
            old = self._slabs[number]
            sources = (old.weights.bytes, old.state.bytes, *old.header_arrays())
            targets = (slab.weights.bytes, slab.state.bytes, *slab.header_arrays())
            for source, target in zip(sources, targets, strict=True):
                target[: len(source)] = source
        self._put(number, slab)
        self.capacity = capacity
        self.hbm_rows = min(self.hbm_rows, capacity - rows) if on_host else capacity

    @property
    def rows_per_move(self) -> int:
        return self._slabs[0].rows

    def demote(self) -> None:
        """Moves the last slab in HBM to host memory."""
        self._move((self.hbm_rows - 1) // self.slab_rows, on_host=True)
        self.hbm_rows -= self.rows_per_move

    def promote(self) -> None:
        self._move(self.hbm_rows // self.slab_rows, on_host=False)
        self.hbm_rows += self.rows_per_move

    def reset_state(self, floats: int) -> None:
        """Gives every row `floats` zeros of optimizer state. Callers first reset it to 0, to free the old."""
        states = [self._memory.take(4 * floats * slab.rows, on_host=slab.weights.on_host) for slab in self._slabs]
        for number, (slab, state) in enumerate(zip(self._slabs, states, strict=True)):
            self._put(number, _Slab(slab.rows, slab.weights, state, slab.headers))
        self._descriptor.state_floats = floats

    def header_column(self, name: str, rows: int) -> torch.Tensor:
        """`id` or `touched` of the first `rows` rows, used or not."""
        column = getattr(abi.Header, name).offset // 8
        columns = (
            slab.header_arrays()[0].view(torch.int64).view(slab.rows, -1)[: rows - first, column]
            for first, slab in zip(range(0, rows + 1, self.slab_rows), self._slabs, strict=False)
        )
        return torch.cat(list(columns))

    def describe(self) -> None:
        """Brings the device's directory and the host's descriptor up to date."""
        self._directory.bytes.view(torch.int64).copy_(torch.from_numpy(self._addresses).view(-1))
        descriptor = self._descriptor
        descriptor.slabs, descriptor.capacity = self._directory.address, self.capacity
        descriptor.hbm_rows = self.hbm_rows

    @staticmethod
    def _directory_length(slabs: int) -> int:
        return 1 << (slabs - 1).bit_length()

    def _take_rows(self, rows: int, on_host: bool) -> tuple[Buffer, Buffer]:
        weights = self._memory.take(rows * self._descriptor.row_bytes, on_host=on_host)
        return weights, self._memory.take(rows * 4 * self._descriptor.state_floats, on_host=on_host)

    def _move(self, number: int, *, on_host: bool) -> None:
        slab = self._slabs[number]
        weights, state = self._take_rows(slab.rows, on_host)
        weights.bytes.copy_(slab.weights.bytes)
        state.bytes.copy_(slab.state.bytes)
        self._put(number, _Slab(slab.rows, weights, state, slab.headers))

    def _put(self, number: int, slab: _Slab) -> None:
        self._slabs[number : number + 1] = [slab]
        headers = slab.headers.address
        free_list = headers + slab.rows * _HEADER_BYTES
        self._addresses[number] = (
            slab.weights.address,
            slab.state.address,
            headers,
            free_list,
            free_list + 4 * slab.rows,
        )
