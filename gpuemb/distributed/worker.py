"""The side that uses rows: deduplicate, pull, pool on the device, push. Subclasses carry the messages."""

import atexit
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gpuemb.distributed import agreement
from gpuemb.distributed.cache import Cache
from gpuemb.distributed.messages import Body, Message, blank_rows, in_bytes, in_bytes_of, pack
from gpuemb.distributed.owner import dims_of
from gpuemb.distributed.routing import Route, route
from gpuemb.nn import operators
from gpuemb.nn.gradient import Pending
from gpuemb.nn.module import KEY_SEPARATOR, TableModule, table_modules
from gpuemb.store.tensors import Blank
from gpuemb.table import changes, exchange
from gpuemb.table.changes import Rows, Waiting
from gpuemb.table.group import TableGroup

Replies = Callable[[], list[Message]]


@atexit.register
def _let_collectives_finish() -> None:
    """Gloo's threads need the GIL to drop a collective's tensors, and abort the process if Python is exiting."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        with suppress(SystemExit):  # from torchrun's SIGTERM
            time.sleep(0.25)


class Worker(ABC):
    """One module's link to the owners of its rows: its `nn.remote.Remote`."""

    sends_bytes = False  # or else tensors on the module's device

    def __init__(self, module: TableModule, owners: int) -> None:
        self.module, self.owners = module, owners
        self.dims = dims_of(module.group)
        self.tables = agreement.describe(module.group)
        self.event_time: float | None = None
        self.wrapper_group: Any = None  # the process group of the DDP that last ran the module
        self._cache: Cache | None = None

    def allocate(self, length: int) -> Body:
        """A `messages.Allocate` for this transport."""
        return in_bytes(length) if self.sends_bytes else self._allocate_on_device(length)

    def _allocate_on_device(self, length: int) -> torch.Tensor:
        return torch.empty(length, dtype=torch.uint8, device=self.module.device)

    @abstractmethod
    def start_pull(self, requests: Sequence[Message], *, ahead: bool = False) -> Replies:
        """Sends each owner its request for `owner.pull`. `ahead` says that the caller will not wait at once."""

    @abstractmethod
    def change(self, method: str, requests: Iterable[Message]) -> None:
        """Has each owner apply its request once. `method` is one of `owner.CHANGES`."""

    def await_rows(self, replies: Replies) -> list[Message]:
        return replies()

    def header(self, **fields: Any) -> dict[str, Any]:
        """Of each message of one call."""
        return {"time": self.event_time, **fields}

    def take_over(self, table_type: type) -> None:
        """In place, because optimizers hold the queue and users may hold the tables."""
        module: Any = self.module
        module.queue.clear(module.proxy)
        module.remote = module.queue.remote = self
        for table in module.tables.values():
            table.__class__, table.worker = table_type, self

    @property
    def cache(self) -> Cache:
        """Made anew after a load, which may change seeds, and after a move to another device."""
        cache, module = self._cache, self.module
        if cache is None or cache.generation != module.group.generation or cache.queue is not module.queue:
            cache = self._cache = Cache(module)
        return cache

    def set_time(self, unix_seconds: float) -> None:
        self.event_time = max(unix_seconds, self.event_time or 0)

    def lookup(self, *arguments: Any) -> Sequence[torch.Tensor]:
        """Never compiled. Telling the compiler so imports it, which takes seconds, so that waits until it is loaded."""
        return self._lookup_uncompiled(*arguments) if "torch._dynamo" in sys.modules else self._lookup(*arguments)

    def _lookup(
        self, ids: torch.Tensor, cuts: torch.Tensor | None, weights: torch.Tensor | None, request: operators.Request
    ) -> Sequence[torch.Tensor]:
        module, cache = self.module, self.cache
        self._check_wrapper()
        key_lengths = request.key_lengths
        if key_lengths is None and cuts is not None:
            key_lengths = cuts.view(len(request.keys.split(KEY_SEPARATOR)), request.rows[0]).sum(1).tolist()
        requests, replies = self.fetch(ids, request.keys, key_lengths or [])
        pulled = cache.borrow(requests, self.await_rows(replies))
        request = request._replace(handle=cache.handle, key_lengths=key_lengths)
        with pulled.in_place():
            return operators.lookup(pulled, module.proxy, ids, cuts, weights, module._max_dim, request)

    _lookup_uncompiled = torch._disable_dynamo(_lookup)

    def _check_wrapper(self) -> None:
        wrapper = DistributedDataParallel._active_ddp_module
        if wrapper is None or wrapper.process_group is self.wrapper_group:
            return
        proxy = self.module.proxy
        if proxy.requires_grad and any(parameter is proxy for parameter in wrapper._module_parameters):
            raise RuntimeError("give shard or attach the same module that DistributedDataParallel then wraps")
        self.wrapper_group = wrapper.process_group

    def fetch(
        self, ids: torch.Tensor, keys: str, key_lengths: list[int], *, ahead: bool = False
    ) -> tuple[list[Message], Replies]:
        """Starts pulling the distinct ids of a batch, and the shared rows."""
        group = self.cache.group
        batches = [exchange.batch_of_ids(group, self.cache.layout_for(keys), ids, key_lengths)]
        lengths = exchange.count_distinct(group, batches, self.owners)
        lengths[0, len(group.configs) :] = 1  # shared rows: their id, 0, is the first owner's
        header = self.header(wants=["rows", "found"])
        requests = [
            pack(self._allocate_beside_kernels, {**header, "lengths": own}, ids=Blank(torch.int64, sum(own)))
            for own in lengths.tolist()
        ]
        if shared := len(group.storages) - len(group.configs):
            requests[0].tensors["ids"][-shared:] = 0
        exchange.collect(group, batches, lengths, [exchange.Parcel(request.tensors["ids"]) for request in requests])
        requests = [self._for_sending(request) for request in requests]
        return requests, self.start_pull(requests, ahead=ahead)

    def _allocate_beside_kernels(self, length: int) -> Body:
        """A body that the module's kernels can write to."""
        return self.allocate(length) if self.module.device.type == "cpu" else self._allocate_on_device(length)

    def _for_sending(self, message: Message) -> Message:
        return in_bytes_of(message) if self.sends_bytes else message

    def table_messages(
        self, index: int, header: dict[str, Any], ids: torch.Tensor, **columns: torch.Tensor
    ) -> Iterator[Message]:
        """One for each owner, about one table. A column has a number or a row of floats for each id."""
        return (self.table_message(index, header, path, {"ids": ids, **columns}) for path in route(ids, self.owners))

    def table_message(
        self, index: int, header: dict[str, Any], path: Route, columns: dict[str, torch.Tensor]
    ) -> Message:
        length, lengths = path.length, [0] * len(self.dims)
        lengths[index] = length
        blanks = {
            name: blank_rows([length], one.shape[1:]) if one.dim() == 2 else Blank(one.dtype, length)
            for name, one in columns.items()
        }
        message = pack(self.allocate, {**header, "lengths": lengths}, **blanks)
        for name, one in columns.items():
            target = (
                message.blank_matrices([length], one.shape[1:], name)[0] if one.dim() == 2 else message.tensors[name]
            )
            path.gather(one, target)
        return message

    def gradient_messages(self, pending: Pending, factor: torch.Tensor | None, header: dict[str, Any]) -> list[Message]:
        """Every owner gets one, even with no ids, so that all count the same steps."""
        if any(config.dtype == torch.int8 for config in self.module.group.configs):
            raise RuntimeError("int8 tables are for serving and cannot be trained; use fp32, fp16 or bf16")
        group, batches = self.cache.group, pending.intact_batches()
        lengths, messages, parcels = exchange.count_distinct(group, batches, self.owners), [], []
        for own in lengths.tolist():
            ids, counts = Blank(torch.int64, sum(own)), Blank(torch.int32, sum(own))
            blanks = {"ids": ids, "counts": counts, "rows": blank_rows(own, self.dims)}
            message = pack(self._allocate_beside_kernels, {**header, "lengths": own}, **blanks)
            sums, starts = message.blank_rows(own, self.dims)
            parcels.append(exchange.Parcel(message.tensors["ids"], message.tensors["counts"], sums, starts))
            messages.append(message)
        exchange.collect(group, batches, lengths, parcels, factor)
        return [self._for_sending(message) for message in messages]

    def contents(self, source: TableGroup, *, with_state: bool) -> Iterator[Iterator[Message]]:
        """All that a group holds, as rounds of requests for `owner.adopt`."""
        for table in changes.all_tables(source):
            for rows in changes.changed_rows(table, None, with_state=with_state):
                yield self.adoptions(table.index, rows)
            if with_state:
                waiting, length = changes.waiting_ids(table), changes.CHUNK_BYTES // 20
                for start in range(0, len(waiting.ids), length):
                    yield self.adoptions(table.index, Waiting._make(part[start : start + length] for part in waiting))

    def adoptions(self, index: int, part: Rows | Waiting, *, replaces: bool = False) -> Iterator[Message]:
        if isinstance(part, Waiting):
            columns: dict[str, Any] = {"counts": part.counts, "times": part.seen}
        else:
            columns = {"rows": part.weights.float(), "state": part.state, "times": part.touched}
        present = {name: column for name, column in columns.items() if column is not None}
        return self.table_messages(index, self.header(replaces=replaces), part.ids, **present)


def modules_to_spread(model: torch.nn.Module) -> list[tuple[str, TableModule]]:
    if isinstance(model, DistributedDataParallel):
        raise TypeError("call shard or attach before wrapping the model in DistributedDataParallel")
    modules = list(table_modules(model))
    if not modules:
        raise ValueError("the model has no gpuemb table")
    for name, module in modules:
        if module.remote is not None:
            raise ValueError(f"the module {name!r} is sharded or attached already")
    return modules


def tables_of(module: TableModule) -> agreement.Tables:
    """As the user made them, before any limits were divided between owners."""
    return module.remote.tables if isinstance(module.remote, Worker) else agreement.describe(module.group)


def hide_from_ddp(model: torch.nn.Module) -> None:
    """DDP would average the proxies' gradients, which only stand for the rows'."""
    ignored = list(getattr(model, "_ddp_params_and_buffers_to_ignore", []))
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, TableModule):
            ignored += [f"{name}.proxy"] if name else ["proxy", ".proxy"]  # DDP spells a root's name both ways
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
