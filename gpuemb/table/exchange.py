"""A step cut in two, for rows that live elsewhere: one group sums gradients by id, and another applies them.

Lists have an entry for each of a group's storages, the one-row tables behind unknown="shared" included. Ids
come in no particular order. On a GPU, `count_distinct` waits for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gpuemb.kernels import abi
from gpuemb.table.context import address
from gpuemb.table.group import MAX_STEP_IDS, Bags, TableGroup
from gpuemb.table.plan import Layout, QueuedBatch
from gpuemb.table.tensors import as_plain

_COLLECTION = np.dtype(abi.Collection)


class Parcel(NamedTuple):
    """Where one owner's part of a batch goes, table after table. Without `sums`, only the ids do."""

    ids: torch.Tensor
    counts: torch.Tensor | None = None
    sums: torch.Tensor | None = None
    starts: Sequence[int] = ()  # of each table's matrix in `sums`


def batch_of_ids(group: TableGroup, layout: Layout, ids: torch.Tensor, key_lengths: Sequence[int]) -> QueuedBatch:
    """The ids that a lookup reads, for `count_distinct` and `collect`. Shared rows, whose id is 0, are left out."""
    if min(key_lengths) < 0 or sum(key_lengths) > ids.numel():
        raise ValueError(f"lengths must add up to the {ids.numel()} ids, but by key they add up to {key_lengths}")
    with group.session():
        group.begin_call()
        trace = group.trace_ids(as_plain(ids).view(-1))
        if layout.layers > 1:
            trace = trace.repeat(layout.layers, 1)
        plan = layout.apart(key_lengths, [0] * layout.lookup_count)
        return QueuedBatch(plan, trace, layout.bounds(key_lengths), [], 0, None, key_lengths, with_shadows=False)


def count_distinct(group: TableGroup, batches: Sequence[QueuedBatch], owners: int) -> np.ndarray:
    """[owners, tables]: how many distinct ids the batches have."""
    with group.session():
        records = np.zeros((len(group.storages), owners), _COLLECTION)
        filled, most = _collect(group, batches, records, abi.kDistinct, None)
        lengths = filled.cpu().numpy().view(_COLLECTION)["size"].reshape(records.shape).T.copy()
        group.context.raise_fault()
    if (lengths.sum(0) > most)[: len(group.configs)].any():
        raise ValueError("a batch held more ids for a table than its length_per_key said")
    return lengths


def collect(
    group: TableGroup,
    batches: Sequence[QueuedBatch],
    lengths: np.ndarray,
    parcels: Sequence[Parcel],
    factor: torch.Tensor | None = None,
) -> None:
    """Fills each owner's parcel with its `lengths` ids, and what a step would apply to them, times `factor`."""
    records, starts = np.zeros(lengths.shape, _COLLECTION), np.cumsum(lengths, 1) - lengths
    records["capacity"] = lengths
    records["ids"] = np.array([[parcel.ids.data_ptr()] for parcel in parcels]) + 8 * starts
    if with_sums := parcels[0].sums is not None:
        records["counts"] = np.array([[address(parcel.counts)] for parcel in parcels]) + 4 * starts
        records["sums"] = [address(parcel.sums) + 4 * np.array(parcel.starts) for parcel in parcels]
    with group.session():
        _collect(group, batches, records.T, abi.kCollect if with_sums else abi.kDistinct, factor)


def _collect(
    group: TableGroup, batches: Sequence[QueuedBatch], records: np.ndarray, rule: int, factor: torch.Tensor | None
) -> tuple[torch.Tensor, np.ndarray]:
    """Returns the records on the device, and how many ids the batches claim for each table."""
    group.begin_call()
    arguments, most = group.step_batches(batches)
    # The clone is aligned to a cache line, as the kernels expect.
    collections = group.backend.upload(records.ravel()).clone()
    step = abi.Step(group.context.group, address(factor), 0, collections.data_ptr(), 0.0, rule, records.shape[1])
    group.backend.step(step, group.extent, arguments)
    return collections, most


def queue_gradients(
    group: TableGroup, ids: torch.Tensor, counts: torch.Tensor, lengths: Sequence[int], sums: Sequence[torch.Tensor]
) -> QueuedBatch:
    """What `collect` gave one owner, as a batch for `group.step` or `group.gradient_norm`, which take several."""
    with group.session():
        group.begin_call()
        trace, matrices = group.trace_ids(ids.to(group.device)), [matrix.to(group.device) for matrix in sums]
        # The trace numbers its rows across tables, so each matrix is addressed as if it held those before it too.
        firsts, layout = np.cumsum(lengths) - lengths, _layout(group)
        plan = layout.apart(lengths, np.array([matrix.data_ptr() for matrix in matrices]) - 4 * firsts * layout.dims)
        admits = [storage.config.admit_after > 1 or storage.config.admit_probability < 1 for storage in group.storages]
        if any(admits):
            is_counted = torch.from_numpy(np.repeat(admits, lengths)).to(group.device)
            trace, lengths = _with_repeats(trace, counts.to(group.device).where(is_counted, 1), lengths)
        return QueuedBatch(plan, trace, layout.bounds(lengths), matrices, 0, None, lengths)


def read_rows(group: TableGroup, ids: torch.Tensor, lengths: Sequence[int], matrices: Sequence[torch.Tensor]) -> None:
    """Fills each table's matrix with the rows of its `lengths` ids, or with zeros."""
    with group.session():
        layout = _layout(group)
        if len(matrices) == 1:  # a plan that can be used again
            plan, base = layout.side_by_side(lengths[0]), matrices[0].data_ptr()
        else:
            plan, base = layout.apart(lengths, [matrix.data_ptr() for matrix in matrices]), 0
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


def _with_repeats(trace: torch.Tensor, counts: torch.Tensor, lengths: Sequence[int]) -> tuple[torch.Tensor, list[int]]:
    """Admission counts occurrences, so each id gets its others back, with a scale of 0."""
    if len(counts) and not (counts.min() >= 1 and counts.sum() <= MAX_STEP_IDS):
        raise ValueError(f"counts must be 1 or more, and add up to at most {MAX_STEP_IDS:,}")
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    trace = trace.repeat_interleave(counts, dim=0)
    scales = trace.view(torch.float32)[:, abi.Occurrence.scale.offset // 4]
    scales.zero_()[starts[:-1]] = 1
    return trace, starts[np.cumsum([0, *lengths])].diff().tolist()
