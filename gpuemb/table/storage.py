"""One table's memory on the device: its descriptor, index, slabs and deletion log."""

import ctypes
import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gpuemb.init import Normal, Uniform
from gpuemb.kernels import abi
from gpuemb.table.config import FORMATS, TableConfig
from gpuemb.table.context import Context
from gpuemb.table.memory import Buffer, Memory
from gpuemb.table.slabs import Slabs

BUCKET_BYTES = ctypes.sizeof(abi.Bucket)
_BITS = 2**64 - 1
_LEAST_DELETION_SLOTS = 1024


def _milliseconds(seconds: Any) -> int:
    return round((seconds or 0) * 1000)


class Storage:
    def __init__(
        self, context: Context, memory: Memory, index: int, config: TableConfig, shared: int, slab_bytes: int
    ) -> None:
        self.context, self.memory, self.index, self.config = context, memory, index, config
        self.descriptor = descriptor = context.descriptors[index]
        descriptor.dim, descriptor.format = config.dim, FORMATS[config.dtype]
        descriptor.row_bytes = config.row_bytes
        descriptor.salt = descriptor.seed = (config.seed or 0) & _BITS
        descriptor.has_padding = config.padding_idx is not None
        descriptor.padding_id = (config.padding_idx or 0) & _BITS
        descriptor.admit_after, descriptor.admit_probability = config.admit_after, config.admit_probability
        descriptor.shared = shared
        match config.initializer:
            case Normal(mean, std):
                first = abi.kNormal, mean, std
            case Uniform(low, high):
                first = abi.kUniform, (low + high) / 2, (high - low) / 2
            case constant:
                first = abi.kConstant, constant.value, 0.0
        descriptor.distribution, descriptor.center, descriptor.spread = first
        self.set_retention(True)
        self.slabs = Slabs(memory, descriptor, slab_bytes)
        self.buckets = memory.take(0)
        self.victims = memory.take(0)
        self._deletions: Buffer | None = None
        self._first_logged = 0

    def set_retention(self, is_enforced: bool) -> None:
        config, descriptor = self.config, self.descriptor
        descriptor.ttl_ms = _milliseconds(config.ttl) * is_enforced
        descriptor.window_ms = _milliseconds(config.admit_window or config.ttl) * is_enforced
        descriptor.max_rows = (config.max_rows or 0) * is_enforced

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Surrounds changes to the table's memory. Kernels see all that succeeded, even after an error."""
        self.context.backend.synchronize()
        try:
            yield
        finally:
            self.slabs.describe()
            self.context.send_descriptor(self.index)

    def run(self, kernel: str, count: int, dim: int | None = None, **fields: Any) -> None:
        self.context.run(kernel, count, dim, table=self.index, **fields)

    def counters(self) -> Any:
        """This table's record. Waits for the device."""
        return self.context.read_counters()[self.index]

    def find_rows(self, ids: torch.Tensor) -> torch.Tensor:
        """The int32 row number of each id, or -1."""
        rows = self.context.backend.empty(ids.shape, torch.int32)
        self.run("find_rows", ids.numel(), ids=ids, rows=rows)
        return rows

    def select_rows(self, stamp: int) -> torch.Tensor:
        """The numbers of the rows in use whose stamp is at least `stamp`, in order."""
        backend, blocks = self.context.backend, self.slabs.capacity // abi.kBlockRows
        runs = math.ceil(blocks / abi.kRunBlocks)
        selected, counts = backend.empty((blocks,), torch.int32), backend.empty((runs,), torch.int64)
        self.run("select_rows", runs, rows=selected, values=counts, start=stamp)
        rows = backend.empty((int(counts.cumsum_(0)[-1]),), torch.int32)
        self.run("list_rows", runs, rows=selected, values=counts, records=rows)
        return rows

    def read_headers(
        self, rows: torch.Tensor, weights: torch.Tensor | None = None, state: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows' ids and times, which are 0 for free rows. Also fills fp32 `weights` and `state`."""
        ids, times = (self.context.backend.empty(rows.shape, torch.int64) for _ in range(2))
        dim = 1 if weights is None else self.config.dim
        targets = {"ids": ids, "values": times, "weights": weights, "state": state}
        self.run("copy_rows_out", len(rows), dim, rows=rows, span=len(rows), **targets)
        return ids, times

    @property
    def slots(self) -> int:
        return int(self.descriptor.bucket_count * abi.kBucketSlots)

    def rehash(self, bucket_count: int, *, new_salt: bool = False) -> None:
        """Moves the index entries, never the rows."""
        old = self.buckets
        with self.changing():
            self.buckets = self.memory.take(bucket_count * BUCKET_BYTES)
            self.descriptor.buckets, self.descriptor.bucket_count = self.buckets.address, bucket_count
            if new_salt:
                # Secret, so that ids crafted to collide under the seed's salt cost one rehash.
                self.descriptor.salt = secrets.randbits(64)
            self.context.counter(self.index, "stash_reach").zero_()
        self.run("rehash", old.nbytes // BUCKET_BYTES, records=old.address)
        self.context.backend.synchronize()

    def sweep_all(self, *, rows_only: bool) -> None:
        descriptor = self.descriptor
        blocks = self.slabs.capacity // abi.kBlockRows if descriptor.ttl_ms else 0
        has_counts = descriptor.window_ms and descriptor.admit_after > 1 and not rows_only
        span = max(blocks, math.ceil(descriptor.bucket_count / abi.kSweptBuckets) if has_counts else 0)
        self.run("sweep", span, span=span, start=-1, rows_only=rows_only)

    def deletion_log_growth(self, capacity: int) -> int:
        """The bytes that `log_deletions` adds at this capacity, if anyone follows the table's changes."""
        if not self.context.moment.stamp:
            return 0
        slots = max(1 << (capacity // 16).bit_length(), _LEAST_DELETION_SLOTS)
        return max(8 * (slots - self.descriptor.deletion_slots), 0)

    def log_deletions(self) -> None:
        """Sizes the ring of deleted ids by the table: past that many, a new base costs little more."""
        if not (growth := self.deletion_log_growth(self.slabs.capacity)):
            return
        end = int(self.counters()["deleted"])
        start = max(self._first_logged, end - self.descriptor.deletion_slots)
        logged = self.deleted_ids(start, end)
        with self.changing():
            slots = self.descriptor.deletion_slots + growth // 8
            self._deletions, self._first_logged = self.memory.take(8 * slots), start
            self.descriptor.deletions, self.descriptor.deletion_slots = self._deletions.address, slots
            if logged is not None:
                self._deletions.bytes.view(torch.int64)[self._ring_positions(start, end)] = logged

    def deleted_ids(self, start: int, end: int) -> torch.Tensor | None:
        """Deletions from number `start` to the latest, `end`; None if the log no longer has them all."""
        if self._deletions is None or start < max(self._first_logged, end - self.descriptor.deletion_slots):
            return None
        return self._deletions.bytes.view(torch.int64)[self._ring_positions(start, end)]

    def _ring_positions(self, start: int, end: int) -> torch.Tensor:
        return torch.arange(start, end, device=self.context.backend.device) % self.descriptor.deletion_slots
