"""Grows tables before a step can fill them, from counts that the device reports when it gets to it."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from gpuemb.kernels import abi
from gpuemb.kernels.backend import Download
from gpuemb.table.config import MAX_ROWS
from gpuemb.table.context import COUNTERS, Context
from gpuemb.table.storage import BUCKET_BYTES, Storage
from gpuemb.table.tiers import Tiers

STEPS_AHEAD = 2
# The load of an index after it grows, and the load at which it grows again. A small index is kept sparse,
# which finds nearly every id in its first bucket; a large or limited one is kept under 26 bytes an entry.
DENSE_LOADS = 0.64, 0.85
SPARSE_LOADS = 0.3, 0.6
_MOST_SPARSE_ENTRIES = 1 << 19
_LEAST_BUCKETS = 8
_STEPS_BETWEEN_SHRINKS = 256


class Growth:
    def __init__(self, context: Context, storages: Sequence[Storage], tiers: Tiers) -> None:
        self._context, self._storages, self._tiers = context, storages, tiers
        self._row_limits = np.zeros(len(storages), np.int64)
        self._entry_limits = np.zeros(len(storages), np.int64)
        # The steps that the device may not have finished: their ids by table, and the counters after each.
        self._running: deque[tuple[np.ndarray, Download]] = deque()
        self._steps = 0
        # New ids that surely fit. Steps count it down as if all were new, and look at the counters at 0.
        self._room = np.zeros(len(storages), np.int64)
        self.catch_up()
        self._grow(np.ones(len(storages), np.int64))

    def catch_up(self) -> None:
        """Waits for the device. On the CPU the counters are a live view."""
        self._running.clear()
        self.counters = self._context.read_counters()

    def most_rows(self) -> np.ndarray:
        """A bound on each table's rows once the running steps have finished."""
        rows = self.counters["used_rows"] - self.counters["free_rows"]
        for totals, _ in self._running:
            rows += totals
        return rows

    def reserve(
        self, totals: np.ndarray, count_new_ids: Callable[[], np.ndarray] | None = None, *, is_repeated: bool = True
    ) -> None:
        """Makes room for `totals` new ids in each table. Only if memory is short is `count_new_ids` asked."""
        running = self._running
        while running and (len(running) > STEPS_AHEAD or running[0][1].is_ready()):
            self.counters = running.popleft()[1].wait().view(COUNTERS)[:, 0]
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_SHRINKS == 0:
            self.shrink(totals * (1 + STEPS_AHEAD))
        self._room -= totals
        if self._room[self._room.argmin()] >= 0 and not np.count_nonzero(self.counters["stash_reach"]):
            return
        self._room = self._room_beyond(self.most_rows() + totals)
        if not np.count_nonzero(self._room < 0):
            return
        steps_ahead = STEPS_AHEAD * self._context.backend.is_asynchronous if is_repeated else len(running)
        self.catch_up()
        try:
            self._grow(totals * (1 + steps_ahead))
        except MemoryError:
            for storage in self._storages:
                storage.sweep_all(rows_only=False)
            self.catch_up()
            self._grow(count_new_ids() if count_new_ids else totals)

    def reserve_waiting(self, index: int, count: int) -> None:
        """Makes room for ids that need no rows."""
        self.catch_up()
        self._room[index] = -1
        self.counters = self.counters.copy()
        self.counters["waiting"][index] += count
        try:
            self._grow(np.zeros(len(self._storages), np.int64))
        finally:
            self.catch_up()

    def note_step(self, totals: np.ndarray) -> None:
        backend = self._context.backend
        if backend.is_asynchronous:
            self._running.append((totals, backend.download(self._context.counters)))

    def shrink(self, headroom: np.ndarray | int = 0) -> None:
        """Rehashes each index that has mostly emptied."""
        entries = self.most_rows() + self.counters["waiting"] + headroom
        for index in np.flatnonzero((entries * 8 < self._entry_limits) & (self._entry_limits > 1024)).tolist():
            self._resize_index(self._storages[index], int(entries[index]), False)

    def _room_beyond(self, rows: np.ndarray) -> np.ndarray:
        """Negative for the tables that must grow or rehash."""
        room = np.minimum(self._row_limits, self._entry_limits - self.counters["waiting"]) - rows
        room[self.counters["stash_reach"] > 0] = -1
        return room

    def _loads(self, entries: float) -> tuple[float, float]:
        return SPARSE_LOADS if self._tiers.limit is None and entries < _MOST_SPARSE_ENTRIES else DENSE_LOADS

    def _buckets_for(self, entries: int) -> int:
        return max(math.ceil(entries / self._loads(entries)[0] / abi.kBucketSlots), _LEAST_BUCKETS)

    def _grow(self, headroom: np.ndarray) -> None:
        all_rows = self.most_rows() + headroom
        for index in np.flatnonzero(self._room_beyond(all_rows) < 0).tolist():
            storage, rows = self._storages[index], int(all_rows[index])
            if rows > MAX_ROWS:
                raise MemoryError(f"table {storage.config.name!r} would pass the limit of {MAX_ROWS:,} rows")
            entries = rows + int(self.counters["waiting"][index])
            has_cycle = bool(self.counters["stash_reach"][index])
            buckets = storage.descriptor.bucket_count
            if entries > self._entry_limits[index] or has_cycle:
                buckets = self._buckets_for(entries)
            capacity = storage.slabs.capacity_for(rows)
            index_growth = buckets * BUCKET_BYTES - storage.buckets.nbytes
            row_growth = storage.slabs.fixed_growth(capacity) + storage.deletion_log_growth(capacity)
            self._tiers.make_room(index_growth + row_growth)
            if entries > self._entry_limits[index] or has_cycle:
                self._resize_index(storage, entries, has_cycle)
            self._add_rows(storage, capacity)
        self.catch_up()

    def _resize_index(self, storage: Storage, entries: int, has_cycle: bool) -> None:
        storage.rehash(self._buckets_for(entries), new_salt=has_cycle)
        self._entry_limits[storage.index] = storage.slots * self._loads(entries)[1]
        self._room[storage.index] = -1

    def _add_rows(self, storage: Storage, capacity: int) -> None:
        slabs = storage.slabs
        try:
            with storage.changing():
                while slabs.capacity < capacity:
                    next_capacity = slabs.next_capacity(capacity)
                    promised = slabs.fixed_growth(capacity) + storage.deletion_log_growth(capacity)
                    row_bytes = (next_capacity - slabs.hbm_rows) * slabs.row_bytes
                    follows_hbm = slabs.hbm_rows == slabs.capacity or next_capacity <= slabs.slab_rows
                    if follows_hbm and promised + row_bytes <= self._tiers.spare():
                        with suppress(MemoryError):  # what seemed free was in pieces, or was taken meanwhile
                            slabs.grow(next_capacity, on_host=False)
                    if slabs.capacity < next_capacity:
                        slabs.grow(next_capacity, on_host=True)
            storage.log_deletions()
        finally:
            self._row_limits[storage.index] = slabs.capacity
            self._tiers.note_placement()
