"""A table lists what changed since a cursor, and applies such a list. A snapshot is the changes since nothing.

Tensors come out on the CPU by default. Training may go on in another thread between two chunks: a row that
changes meanwhile is listed again since any cursor marked before the scan.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuemb.table.group import TableGroup
from gpuemb.table.growth import STEPS_AHEAD
from gpuemb.table.table import Table

CHUNK_BYTES = 16 << 20
_HEADERS_AT_ONCE = 1 << 16


class Cursor(NamedTuple):
    generation: int
    stamp: int
    deleted: tuple[int, ...]


class Rows(NamedTuple):
    ids: torch.Tensor
    weights: torch.Tensor  # in the table's dtype
    state: torch.Tensor | None = None
    touched: torch.Tensor | None = None  # table time; only from tables with ttl or max_rows


class Waiting(NamedTuple):
    ids: torch.Tensor
    counts: torch.Tensor  # int32
    seen: torch.Tensor  # table time


def all_tables(group: TableGroup) -> list[Table]:
    """Those of the configs, then the one-row tables behind unknown="shared", which have their owners' names."""
    return [Table(group, index) for index in range(len(group.storages))]


def mark(group: TableGroup) -> Cursor:
    """A cursor at this moment. From the first on, steps stamp rows and deletions are logged."""
    with group.session():
        for table in all_tables(group):
            table.drop_expired_rows()
        group.context.moment.stamp += 1
        for storage in group.storages:
            group.tiers.make_room(storage.deletion_log_growth(storage.slabs.capacity))
            storage.log_deletions()
        deleted = tuple(group.context.read_counters()["deleted"].tolist())
        return Cursor(group.generation, group.context.moment.stamp, deleted)


def deleted_ids(table: Table, since: Cursor) -> torch.Tensor | None:
    """The ids that lost their row since the cursor and have none now. None if only a new base can tell."""
    with table.group.session():
        if since.generation != table.group.generation:
            return None
        table.drop_expired_rows()
        ids = table.storage.deleted_ids(since.deleted[table.index], int(table.storage.counters()["deleted"]))
        return None if ids is None else ids[~table.contains(ids)].unique().cpu()


def changed_rows(
    table: Table,
    since: Cursor | None,
    *,
    with_state: bool,
    by_id: bool = False,
    on_device: bool = False,
    chunk_bytes: int = CHUNK_BYTES,
) -> Iterator[Rows]:
    """The rows written or updated since the cursor. `with_state` adds optimizer state and times."""
    group = table.group
    with group.session():
        table.drop_expired_rows()
        storage, tiers = table.storage, group.tiers
        rows = storage.select_rows(since.stamp if since else 0)
        if by_id:
            rows = rows[storage.read_headers(rows)[0].argsort()]
        length = max(chunk_bytes // (4 * table.dim + 4 * storage.descriptor.state_floats * with_state + 16), 1)
        tiers.open_scans += 1
    try:
        for start in range(0, len(rows), length):
            with group.session():
                if storage is not table.storage:
                    raise RuntimeError(f"table {table.name!r} was loaded or moved while it was being read")
                chunk = _copy_out(table, rows[start : start + length], with_state)
            yield chunk if on_device else Rows._make(None if part is None else part.cpu() for part in chunk)
    finally:
        with group.session():
            tiers.open_scans -= 1


def _copy_out(table: Table, rows: torch.Tensor, with_state: bool) -> Rows:
    backend, floats = table.group.backend, table.storage.descriptor.state_floats
    weights = backend.empty((len(rows), table.dim), torch.float32)
    state = backend.empty((len(rows), floats), torch.float32) if with_state and floats else None
    ids, touched = table.storage.read_headers(rows, weights, state)
    parts = (
        ids,
        weights.to(table.config.float_dtype),
        state,
        touched if with_state and table.config.keeps_times else None,
    )
    kept = slice(None) if touched.all() else touched != 0
    return Rows._make(None if part is None else part[kept] for part in parts)


def unchanged_ids(table: Table, since: Cursor) -> Iterator[torch.Tensor]:
    """The ids of the rows not written since the cursor, in a table that nothing else writes meanwhile."""
    with table.group.session():
        table.drop_expired_rows()
        storage = table.storage
        in_use, changed, capacity = storage.select_rows(0), storage.select_rows(since.stamp), storage.slabs.capacity
    if len(in_use) == len(changed):
        return
    is_changed = torch.zeros(capacity, dtype=torch.bool, device=in_use.device)
    is_changed[changed] = True
    for rows in in_use[~is_changed[in_use]].split(_HEADERS_AT_ONCE):
        with table.group.session():
            ids, touched = storage.read_headers(rows)
        yield ids[touched != 0].cpu()


def waiting_ids(table: Table) -> Waiting:
    """All ids that wait for admission, in no particular order."""
    with table.group.session():
        table.group.begin_call()
        storage, backend = table.storage, table.group.backend
        storage.sweep_all(rows_only=False)
        count = int(storage.counters()["waiting"])
        ids, counts, seen = (backend.empty((count,), dtype) for dtype in (torch.int64, torch.int32, torch.int64))
        buckets = storage.descriptor.bucket_count if count else 0
        storage.run("list_waiting", buckets, ids=ids, rows=counts, values=seen, found=backend.zeros(1, torch.int64))
        return Waiting(ids.cpu(), counts.cpu(), seen.cpu())


def expect_rows(table: Table, count: int) -> None:
    """Grows once for this many more rows, where writing them in chunks would rehash again and again."""
    group = table.group
    totals = np.zeros(len(group.storages), np.int64)
    # A GPU's tables grow for the steps that the host may run ahead, too.
    totals[table.index] = count // (1 + STEPS_AHEAD * group.backend.is_asynchronous)
    with group.session():
        group.begin_call()
        group.growth.reserve(totals)


def apply_rows(table: Table, rows: Rows) -> None:
    """Writes rows. State, if given, must be that of the group's rule; rows with no time count as touched now."""
    group = table.group
    count, floats = len(rows.ids), table.storage.descriptor.state_floats
    for name, part, shape in [("state", rows.state, (count, floats)), ("touched", rows.touched, (count,))]:
        if part is not None and part.shape != shape:
            raise ValueError(f"{name} of table {table.name!r} must have shape {shape}, got {tuple(part.shape)}")
    with group.session():
        ids = _on_device(group, rows.ids, torch.int64)
        table.assign(ids, rows.weights, upkeep=False)
        if rows.state is None and rows.touched is None:
            return
        table.storage.run(
            "copy_extras_in",
            count,
            max(floats, 1),
            rows=table.storage.find_rows(ids),
            state=None if rows.state is None else _on_device(group, rows.state, torch.float32),
            values=None if rows.touched is None else _on_device(group, rows.touched, torch.int64),
        )
        group.retention.forget_victims(table.storage)


def apply_waiting(table: Table, waiting: Waiting) -> None:
    """Makes distinct ids wait, in place of any row or count that they have."""
    group, count = table.group, len(waiting.ids)
    if waiting.counts.shape != (count,) or waiting.seen.shape != (count,):
        raise ValueError(f"the waiting ids, counts and times of table {table.name!r} differ in length")
    with group.session():
        ids = _on_device(group, waiting.ids, torch.int64)
        table.erase(ids)
        group.growth.reserve_waiting(table.index, count)
        counts, seen = (
            _on_device(group, waiting.counts, torch.int32),
            _on_device(group, waiting.seen, torch.int64),
        )
        table.storage.run("place_waiting", count, ids=ids, rows=counts, values=seen)
        group.context.counter(table.index, "waiting").add_(count)
        group.growth.catch_up()


def _on_device(group: TableGroup, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.to(group.device, dtype).contiguous()


def progress(group: TableGroup) -> dict[str, Any]:
    """All that training depends on besides rows and counts, as JSON values."""
    with group.session():
        uses_time = any(config.keeps_times or config.admit_after > 1 for config in group.configs)
        return {
            "seeds": {config.name: config.seed for config in group.configs},
            "rule": group.rule,
            "rule_steps": group.rule_steps,
            "steps": group.steps,
            "clock": group.clock.save() if uses_time else None,
        }


def restart(group: TableGroup, saved: dict[str, Any]) -> None:
    """Empties the group and takes on saved `progress`, ready for its rows."""
    with group.session():
        seeds = saved["seeds"]
        group.configs = [dataclasses.replace(one, seed=seeds.get(one.name, one.seed)) for one in group.configs]
        group.clear()
        group.use_rule(saved["rule"])
        group.rule_steps, group.steps = saved["rule_steps"], saved["steps"]
        if saved["clock"]:
            group.clock.restore(saved["clock"])


def copy_group(source: TableGroup, device: torch.device) -> TableGroup:
    target = TableGroup(source.configs, device, source.hbm_limit)
    with source.session():
        target.is_replica = source.is_replica
        restart(target, progress(source))
        for old, new in zip(all_tables(source), all_tables(target), strict=True):
            expect_rows(new, len(old))
            for rows in changed_rows(old, None, with_state=True):
                apply_rows(new, rows)
            apply_waiting(new, waiting_ids(old))
    return target
