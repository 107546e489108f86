"""A step cut in two, for rows that live elsewhere: one group sums gradients by id, and another applies them.

Lists have an entry for each of a group's storages, the one-row tables behind unknown="shared" included. Ids
come in no particular order. On a GPU, `distinct_ids` and `collect_gradients` wait for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gpuemb.kernels import abi
from gpuemb.table.context import address
from gpuemb.table.group import MAX_STEP_IDS, Bags, TableGroup
from gpuemb.table.plan import Layout, QueuedBatch
from gpuemb.table.tensors import as_aligned_float32

_COLLECTION = np.dtype(abi.Collection)


class Gradients(NamedTuple):
    ids: torch.Tensor  # int64 [n], distinct
    counts: torch.Tensor  # int32 [n]: occurrences, for admission
    sums: torch.Tensor  # fp32 [n, dim]


def distinct_ids(
    group: TableGroup, layout: Layout, ids: torch.Tensor, key_lengths: Sequence[int]
) -> list[torch.Tensor]:
    """The ids that a batch reads from each table. Shared rows, whose id is 0, are left to the caller."""
    if min(key_lengths) < 0 or sum(key_lengths) > ids.numel():
        raise ValueError(f"lengths must add up to the {ids.numel()} ids, but by key they add up to {key_lengths}")
    with group.session():
        group.begin_call()
        trace = group.trace_ids(ids.view(-1))
        if layout.layers > 1:
            trace = trace.repeat(layout.layers, 1)
        plan = layout.apart(key_lengths, [ids] * layout.lookup_count)
        batch = QueuedBatch(plan, trace, layout.bounds(key_lengths), [], 0, None, key_lengths, with_shadows=False)
        return [part.ids for part in _collect(group, [batch], abi.kDistinct, None)]


def collect_gradients(
    group: TableGroup, batches: Sequence[QueuedBatch], factor: torch.Tensor | None
) -> list[Gradients]:
    """What a step on `batches` would apply, times `factor`. The tables are not touched."""
    with group.session():
        group.begin_call()
        return _collect(group, batches, abi.kCollect, factor)


def _collect(
    group: TableGroup, batches: Sequence[QueuedBatch], rule: int, factor: torch.Tensor | None
) -> list[Gradients]:
    backend = group.backend
    arguments, most = group.step_batches(batches)
    most = most + (np.arange(len(most)) >= len(group.configs))
    dims = np.array([storage.config.dim * (rule == abi.kCollect) for storage in group.storages])
    floats = -(-most * dims // 4) * 4
    starts, float_starts = np.cumsum(most) - most, np.cumsum(floats) - floats
    ids, counts = (backend.empty((int(most.sum()),), dtype) for dtype in (torch.int64, torch.int32))
    sums = backend.empty((int(floats.sum()),), torch.float32)
    records = np.zeros(len(most), _COLLECTION)
    records["ids"], records["counts"] = ids.data_ptr() + 8 * starts, counts.data_ptr() + 4 * starts
    records["sums"], records["capacity"] = sums.data_ptr() + 4 * float_starts, most
    # The clone is aligned to a cache line, as the kernels expect.
    collections = backend.upload(records).clone()
    backend.step(
        abi.Step(group.context.group, address(factor), 0, collections.data_ptr(), 0.0, rule), group.extent, arguments
    )
    sizes = collections.cpu().numpy().view(_COLLECTION)["size"]
    group.context.raise_fault()
    if (sizes > most).any():
        raise ValueError("a batch held more ids for a table than its length_per_key said")
    return [
        Gradients(
            ids[start : start + size], counts[start : start + size], sums[first : first + size * dim].view(size, dim)
        )
        for start, first, size, dim in np.stack([starts, float_starts, sizes, dims], 1).tolist()
    ]


def queue_gradients(group: TableGroup, gradients: Sequence[Gradients]) -> QueuedBatch:
    """A batch for `group.step` or `group.gradient_norm`. They sum the batches of several senders."""
    if len(gradients) != len(group.storages):
        raise ValueError(f"got gradients for {len(gradients)} tables, but there are {len(group.storages)}")
    with group.session():
        group.begin_call()
        traces, matrices = [], []
        for storage, part in zip(group.storages, gradients, strict=True):
            config, count = storage.config, len(part.ids)
            if (part.ids.shape, part.counts.shape, part.sums.shape) != ((count,), (count,), (count, config.dim)):
                raise ValueError(f"gradients of table {config.name!r} must have shape [{count}, {config.dim}]")
            trace = group.trace_ids(part.ids.to(group.device, torch.int64).contiguous())
            if config.admit_after > 1 or config.admit_probability < 1:
                trace = _with_repeats(trace, part.counts.to(group.device))
            traces.append(trace)
            matrices.append(as_aligned_float32(part.sums.to(group.device)))
        return _batch(group, torch.cat(traces), [len(trace) for trace in traces], matrices)


def read_rows(group: TableGroup, ids: torch.Tensor, lengths: Sequence[int], matrices: Sequence[torch.Tensor]) -> None:
    """Fills each table's matrix with the rows of its `lengths` ids, or with zeros."""
    with group.session():
        layout = _layout(group)
        if len(matrices) == 1:  # a plan that can be used again
            plan, base = layout.side_by_side(lengths[0]), matrices[0].data_ptr()
        else:
            plan, base = layout.apart(lengths, matrices), 0
        group.lookup(plan, Bags(ids), base, abi.kRead, traced=False)


def rows_found(group: TableGroup) -> int | None:
    """How many lookups have found a row so far, if that is known without waiting for a device."""
    if group.backend.is_asynchronous:
        return None
    counters = group.context.read_counters()
    return int(counters["lookups"].sum() - counters["unknown"].sum())


def have_rows(group: TableGroup, ids: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    """At the time of the session's last call, so that no row expires between `read_rows` and this."""
    rows, start = group.backend.empty(ids.shape, torch.int32), 0
    for storage, length in zip(group.storages, lengths, strict=True):
        storage.run("find_rows", length, ids=ids.data_ptr() + 8 * start, rows=rows.data_ptr() + 4 * start)
        start += length
    return rows != -1


def _layout(group: TableGroup) -> Layout:
    """One unpooled key for each table."""
    if "exchange" not in (layouts := group.private_layouts):
        features = [(index, index, abi.kUnpooled) for index in range(len(group.storages))]
        layouts["exchange"] = group.layout(features, with_shared_rows=False)
    return layouts["exchange"]


def _batch(
    group: TableGroup, trace: torch.Tensor, lengths: Sequence[int], matrices: Sequence[torch.Tensor]
) -> QueuedBatch:
    layout = _layout(group)
    return QueuedBatch(layout.apart(lengths, matrices), trace, layout.bounds(lengths), matrices, 0, None, lengths)


def _with_repeats(trace: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Admission counts occurrences, so each id gets its others back, with a scale of 0."""
    if len(counts) and not (counts.min() >= 1 and counts.sum() <= MAX_STEP_IDS):
        raise ValueError(f"counts must be 1 or more, and add up to at most {MAX_STEP_IDS:,}")
    repeats = trace.repeat_interleave(counts - 1, dim=0)
    repeats.view(torch.float32)[:, abi.Occurrence.scale.offset // 4] = 0
    return torch.cat([trace, repeats])
