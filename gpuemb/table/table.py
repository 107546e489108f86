"""The methods of one table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuemb.kernels import abi
from gpuemb.table.config import TableConfig
from gpuemb.table.group import Bags, TableGroup
from gpuemb.table.plan import Plan, QueuedBatch
from gpuemb.table.storage import Storage
from gpuemb.table.tensors import as_aligned_float32, as_int64, as_plain
from gpuemb.table.units import format_size

Ids = torch.Tensor | np.ndarray | Sequence[int]
# Bounds the scratch space and headroom of one large write.
_WRITE_IDS = 1 << 20


class Table:
    """A view of one table of a module. Ids may have any shape, and be on any device or in a list.

    Results are on the table's device. On a GPU, `len`, `ids`, `expire` and `stats` wait for it.
    """

    def __init__(self, group: TableGroup, index: int) -> None:
        self.group, self.index = group, index

    @property
    def storage(self) -> Storage:
        return self.group.storages[self.index]

    @property
    def config(self) -> TableConfig:
        return self.storage.config

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def dim(self) -> int:
        return self.config.dim

    def __len__(self) -> int:
        with self.group.session():
            self.drop_expired_rows()
            counters = self.storage.counters()
            return int(counters["used_rows"] - counters["free_rows"])

    def __repr__(self) -> str:
        stats = self.stats()
        parts = [f"{self.name!r}", f"dim={self.dim}", f"rows={stats['rows']:,}"]
        parts += [f"{key}={stats[key]:,}" for key in ("waiting", "host_rows") if stats[key]]
        return f"Table({', '.join(parts)}, memory={format_size(stats['hbm_bytes'] + stats['host_bytes'])})"

    def ids(self) -> torch.Tensor:
        """The int64 id of every row, in no particular order."""
        with self.group.session():
            self.drop_expired_rows()
            storage, counters = self.storage, self.storage.counters()
            if not counters["free_rows"]:  # no gaps to skip
                return storage.slabs.header_column("id", int(counters["used_rows"]))
            return storage.read_headers(storage.select_rows(0))[0]

    def contains(self, ids: Ids) -> torch.Tensor:
        with self.group.session():
            self.group.begin_call()
            return self.storage.find_rows(self._as_ids(ids)) != -1

    def read(self, ids: Ids) -> torch.Tensor:
        """fp32 [*ids.shape, dim], with zeros for ids that have no row."""
        ids = self._as_ids(ids)
        with self.group.session():
            rows = self.group.backend.empty((*ids.shape, self.dim), torch.float32)
            self.read_into(ids, rows.data_ptr())
        return rows

    def read_into(self, ids: torch.Tensor, address: int) -> None:
        """`read`, for contiguous int64 ids and memory that are on the table's device."""
        with self.group.session():
            self.group.lookup(self._plan(ids.numel()), Bags(ids), address, abi.kRead, traced=False)

    def write(self, ids: Ids, rows: torch.Tensor | np.ndarray) -> None:
        """Inserts or overwrites rows, with no admission. Of repeated ids the last wins. This is a touch."""
        self.assign(ids, rows, upkeep=True)

    def assign(self, ids: Ids, rows: torch.Tensor | np.ndarray, *, upkeep: bool) -> None:
        """`write`. Without `upkeep`, the clock stands and nothing is swept or evicted: for restoring."""
        group, ids, rows = self.group, self._as_ids(ids), torch.as_tensor(rows)
        if rows.shape != (*ids.shape, self.dim):
            raise ValueError(f"rows must have shape {[*ids.shape, self.dim]}, got {list(rows.shape)}")
        ids, rows = ids.view(-1), rows.reshape(-1, self.dim)
        with group.session():
            group.begin_call()
            for start in range(0, len(ids), _WRITE_IDS):
                part = ids[start : start + _WRITE_IDS]
                values = as_aligned_float32(rows[start : start + _WRITE_IDS].to(group.device))
                plan, lengths = self._plan(len(part)), [len(part)]
                trace, bounds = group.trace_ids(part), plan.layout.bounds(lengths)
                batch = QueuedBatch(plan, trace, bounds, [values], values.data_ptr(), None, lengths)
                group.assign(batch, upkeep=upkeep)

    def erase(self, ids: Ids) -> None:
        """Removes the ids' rows, or their counts if they are waiting. Absent ids are ignored."""
        ids = self._as_ids(ids)
        with self.group.session():
            self.group.begin_call()
            self.storage.run("erase_ids", ids.numel(), ids=ids)

    def expire(self) -> int:
        """Reclaims the space of all expired rows and lapsed counts now. Returns how many rows that freed."""
        group = self.group
        with group.session():
            group.begin_call()
            before = int(self.storage.counters()["expired"])
            self.storage.sweep_all(rows_only=False)
            group.growth.catch_up()
            group.growth.shrink()
            return int(self.storage.counters()["expired"]) - before

    def drop_expired_rows(self) -> None:
        """Starts a call that counts or lists rows, within a session."""
        self.group.begin_call()
        self.storage.sweep_all(rows_only=True)

    def stats(self) -> dict[str, Any]:
        """Sizes as of now; counts and rates since the table was made or loaded. See docs/api.md."""
        with self.group.session():
            self.group.begin_call()
            storage = self.storage
            storage.sweep_all(rows_only=False)
            record = storage.counters()
            counters = {name: int(record[name]) for name in record.dtype.names if name != "sweep_cursors"}
            rows = hbm_rows = counters["used_rows"] - counters["free_rows"]
            slabs = storage.slabs
            if slabs.hbm_rows < counters["used_rows"]:
                hbm_rows = int(slabs.header_column("touched", slabs.hbm_rows).count_nonzero())
            found = counters["lookups"] - counters["unknown"]
            return {
                "rows": rows,
                "hbm_rows": hbm_rows,
                "host_rows": rows - hbm_rows,
                "hbm_bytes": storage.memory.hbm_bytes,
                "host_bytes": storage.memory.host_bytes,
                "index_bytes": storage.memory.hbm_bytes - slabs.hbm_rows * slabs.row_bytes,
                "index_load": (rows + counters["waiting"]) / storage.slots,
                "hbm_hit_rate": 1 - counters["host_reads"] / max(found, 1),
                "unknown_rate": counters["unknown"] / max(counters["lookups"], 1),
                **{name: counters[name] for name in _COUNTED},
            }

    def _as_ids(self, ids: Ids) -> torch.Tensor:
        if isinstance(ids, torch.Tensor) and ids.device == self.group.device:
            return as_int64("ids", as_plain(ids), ids.device)
        if isinstance(ids, Sequence) and all(isinstance(one, int) and -(2**63) <= one < 2**64 for one in ids):
            ids = np.array([one % 2**64 for one in ids], np.uint64)
        tensor = as_plain(torch.as_tensor(ids))
        return as_int64("ids", tensor, tensor.device).to(self.group.device)

    def _plan(self, count: int) -> Plan:
        layouts = self.group.private_layouts
        if self.index not in layouts:
            layouts[self.index] = self.group.layout([(0, self.index, abi.kUnpooled)], with_shared_rows=False)
        return layouts[self.index].side_by_side(count)


_COUNTED = ("waiting", "expired", "evicted", "lookups", "unknown", "host_reads", "promoted")
