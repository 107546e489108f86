"""The side that holds rows: a rank or a parameter server. It knows nothing of how requests arrive."""

from collections.abc import Sequence
from typing import Any

import torch

from gpuemb.distributed.messages import Allocate, Message, blank_rows, pack
from gpuemb.optim.rules import BY_RULE
from gpuemb.store.tensors import Blank
from gpuemb.table import changes, exchange
from gpuemb.table.group import TableGroup
from gpuemb.table.plan import QueuedBatch
from gpuemb.table.table import Table


def dims_of(group: TableGroup) -> list[int]:
    return [storage.config.dim for storage in group.storages]


def follow_time(group: TableGroup, requests: Sequence[Message]) -> None:
    """Moves the clock to the latest event time that any sender has seen."""
    times = [request.field("time", int | float) for request in requests if request.header.get("time") is not None]
    if times:
        with group.session():
            group.clock.set_event_time(max(times))


def pull(group: TableGroup, request: Message, allocate: Allocate) -> Message:
    """The reply holds what the request `wants`: "rows", with zeros for ids that have none, "found", or both."""
    dims, wants = dims_of(group), request.field("wants", list)
    ids, lengths = request.ids(len(dims))
    blanks = {"rows": blank_rows(lengths, dims), "found": Blank(torch.uint8, len(ids))}
    reply = pack(allocate, {}, **{name: blank for name, blank in blanks.items() if name in wants})
    with group.session():
        before = exchange.rows_found(group) if "found" in wants else None
        if "rows" in wants:
            exchange.read_rows(group, ids, lengths, reply.blank_matrices(lengths, dims))
        else:
            group.begin_call()
        if before is not None and exchange.rows_found(group) == before + len(ids):
            reply.tensors["found"].fill_(1)  # which saves a second pass over the index
        elif "found" in wants:
            reply.tensors["found"].copy_(exchange.have_rows(group, ids, lengths))
    return reply


def queue(group: TableGroup, requests: Sequence[Message]) -> list[QueuedBatch]:
    """A batch for each sender that has gradients, though perhaps none for this owner."""
    dims, batches = dims_of(group), []
    for request in requests:
        if "lengths" in request.header:
            ids, lengths = request.ids(len(dims))
            counts = request.tensor("counts", torch.int32, len(ids))
            batches.append(exchange.queue_gradients(group, ids, counts, lengths, request.matrices(lengths, dims)))
    return batches


def step(
    group: TableGroup,
    batches: Sequence[QueuedBatch],
    rule: str,
    options: dict[str, Any],
    factor: torch.Tensor | None = None,
) -> None:
    """The owner counts the steps, since on a parameter server no worker knows how many there were."""
    if batches:
        with group.session():
            try:
                settings = {name: float(value) for name, value in BY_RULE[rule].next_settings(options, group).items()}
            except (KeyError, TypeError, ArithmeticError) as error:
                raise ValueError(f"the optimizer {rule!r} or its options are not valid: {error!r}") from None
            group.step(batches, rule, settings, factor)


def write(group: TableGroup, request: Message) -> None:
    for table, ids, rows in _by_table(group, request, with_rows=True):
        table.write(ids, rows)


def erase(group: TableGroup, request: Message) -> None:
    for table, ids, _ in _by_table(group, request, with_rows=False):
        table.erase(ids)


def adopt(group: TableGroup, request: Message) -> None:
    """Takes rows or counts from elsewhere, with their state and times. Rows here stay, unless it `replaces` them."""
    for table, ids, rows in _by_table(group, request, with_rows="rows" in request.tensors):
        new: Any = slice(None) if request.header.get("replaces") else ~table.contains(ids)
        times = request.tensor("times", torch.int64, len(ids))[new] if "times" in request.tensors else None
        if rows is None:
            counts = request.tensor("counts", torch.int32, len(ids))
            if times is None or len(ids.unique()) < len(ids):
                raise ValueError("waiting ids must be distinct, and have times")
            changes.apply_waiting(table, changes.Waiting(ids[new], counts[new], times))
            continue
        state = None
        if "state" in request.tensors:
            state = request.matrices([len(ids)], [table.storage.descriptor.state_floats], "state")[0][new]
        changes.apply_rows(table, changes.Rows(ids[new], rows[new], state, times))


def _by_table(group: TableGroup, request: Message, *, with_rows: bool) -> list[tuple[Table, torch.Tensor, Any]]:
    dims = dims_of(group)
    ids, lengths = request.ids(len(dims))
    matrices = request.matrices(lengths, dims) if with_rows else [None] * len(dims)
    parts = zip(changes.all_tables(group), ids.split(lengths), matrices, strict=True)
    return [part for part in parts if len(part[1])]


CHANGES = {"Write": write, "Erase": erase, "Adopt": adopt}
