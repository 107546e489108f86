"""One module's cache of rows: the module's own tables hold the hot ones, and misses come from serving shards.

An id is `known` once it has been fetched, whether or not it had a row, and is fetched again when it changes.
News of a change waits for any fetch. So the change is either in the fetched row, or finds its id known.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gpuemb.distributed import owner
from gpuemb.distributed.messages import Message, in_bytes, pack
from gpuemb.distributed.routing import owner_of
from gpuemb.distributed.tables import SpreadTable
from gpuemb.distributed.worker import Replies, Worker
from gpuemb.nn.collection import EmbeddingCollection
from gpuemb.nn.module import TableModule
from gpuemb.rpc.errors import RpcError
from gpuemb.serving.options import CacheOptions
from gpuemb.store.applying import Keep
from gpuemb.sync.reader import ServingShards
from gpuemb.table import changes, exchange
from gpuemb.table.config import TableConfig

_IDS_IN_A_TURN = 1 << 13


class HotRows(Worker):
    """To the module it is the one owner of all rows. `counts` gets each distinct id of a batch, by outcome."""

    def __init__(
        self, module: TableModule, name: str, shards: ServingShards, options: CacheOptions, counts: Counter[str]
    ) -> None:
        super().__init__(module, 1)
        self._name, self._shards, self._options, self._counts = name, shards, options, counts
        self._rows = changes.all_tables(module.group)
        # The value of a known id is the round in which it was last read.
        configs = [TableConfig(str(index), 1, seed=0, dtype=torch.float32) for index in range(len(self._rows))]
        self.known = list(EmbeddingCollection(configs, device="cpu").tables.values())
        self.lock = threading.Lock()
        self._round = 0.0
        self._read: list[Sequence[torch.Tensor]] = []
        self.take_over(SpreadTable)

    def start_pull(self, requests: Sequence[Message], *, ahead: bool = False) -> Replies:
        (request,) = requests
        ids, lengths = request.ids(len(self.dims))
        ids, group = ids.cpu(), self.known[0].group
        with self.lock:
            with group.session():
                group.begin_call()
                is_missing = ~exchange.have_rows(group, ids, lengths)
            self._counts["hit"] += len(ids) - (misses := int(is_missing.sum()))
            if misses:
                self._fetch(ids[is_missing], torch.repeat_interleave(torch.tensor(lengths))[is_missing])
            self._read.append(ids.split(lengths))
            reply = owner.pull(self.module.group, request, self.allocate)
        return lambda: [reply]

    def change(self, method: str, requests: Iterable[Message]) -> None:
        raise RuntimeError("a server's rows are read-only")

    def export_state(self) -> dict[str, torch.Tensor]:
        """A cache is no part of the model's state."""
        return {}

    def import_state(self, tensors: dict[str, Any]) -> None:
        """Dense weights are loaded beside the rows, which stay."""

    def _fetch(self, ids: torch.Tensor, tables: torch.Tensor) -> None:
        failure = None
        for request, reply in self._ask(ids, tables):
            if isinstance(reply, RpcError):
                self._counts["unavailable"] += len(request.tensors["ids"])
                failure = reply
                continue
            self._counts["fetched"] += len(request.tensors["ids"])
            for index, some, has_row, rows in self._by_table(request, reply):
                self._rows[index].assign(some[has_row], rows[has_row], upkeep=False)
                self._stamp(index, some)
        if failure and not self._options.unknown_if_down:
            raise failure

    def refresh(self, changed: Sequence[tuple[int, torch.Tensor]]) -> None:
        """Fetches again those that are known, of some ids by table. Requests get the old rows meanwhile."""
        parts = []
        for index, some in changed:
            with self.lock:
                parts.append(some[self.known[index].contains(some)])
        ids = torch.cat(parts)
        tables = torch.tensor([index for index, _ in changed]).repeat_interleave(torch.tensor([*map(len, parts)]))
        for turn in tables.argsort(stable=True).split(_IDS_IN_A_TURN):
            for request, reply in self._ask(ids[turn], tables[turn]):
                if isinstance(reply, RpcError):
                    raise reply
                for index, some, has_row, rows in self._by_table(request, reply):
                    with self.lock:
                        stays = has_row & self.known[index].contains(some)
                        self._rows[index].assign(some[stays], rows[stays], upkeep=False)
                        self._rows[index].erase(some[~stays])

    def _ask(self, ids: torch.Tensor, tables: torch.Tensor) -> list[tuple[Message, Message | RpcError]]:
        """`tables` has each id's, in rising order."""
        owners, requests = owner_of(ids, self._shards.count), {}
        for shard in owners.unique().tolist():
            lengths = tables[owners == shard].bincount(minlength=len(self.dims)).tolist()
            header = {"module": self._name, "wants": ["rows", "found"], "lengths": lengths}
            requests[shard] = pack(in_bytes, header, ids=ids[owners == shard])
        return [(requests[shard], reply) for shard, reply in self._shards.read(requests).items()]

    def _by_table(self, request: Message, reply: Message) -> list[tuple[int, torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Its number, its ids, which of them have rows, and the rows."""
        ids, lengths = request.ids(len(self.dims))
        found = reply.tensor("found", torch.uint8, len(ids)).bool()
        parts = zip(ids.split(lengths), found.split(lengths), reply.matrices(lengths, self.dims), strict=True)
        return [(index, *part) for index, part in enumerate(parts) if len(part[0])]

    def _stamp(self, index: int, ids: torch.Tensor) -> None:
        self.known[index].write(ids, torch.full((len(ids), 1), self._round, dtype=torch.float32))

    def tidy(self) -> None:
        """Notes what was read since the last call, and drops the ids read longest ago. Requests go on meanwhile."""
        with self.lock:
            read, self._read = self._read, []
            self._round += 1
        most = self._options.hot_rows
        for index, parts in enumerate(zip(*read, strict=True)):
            known = self.known[index]
            for ids in torch.cat(parts).unique().split(_IDS_IN_A_TURN):
                with self.lock:
                    self._stamp(index, ids[known.contains(ids)])
            if len(known) > most:
                ids = known.ids()
                rounds = torch.cat([known.read(part)[:, 0] for part in ids.split(_IDS_IN_A_TURN)])
                # An eighth more, so that this scan is rare.
                excess = max(len(ids) - most + most // 8, 0)
                self._drop(index, ids[rounds.topk(excess, largest=False, sorted=False).indices])

    def forget(self, chosen: Keep | None) -> None:
        """Drops some ids, or all, of those fetched so far."""
        for index, known in enumerate(self.known):
            with self.lock:
                ids = known.ids()
            self._drop(index, ids[chosen(ids)] if chosen else ids)

    def _drop(self, index: int, ids: torch.Tensor) -> None:
        for part in ids.split(_IDS_IN_A_TURN):
            with self.lock:
                self.known[index].erase(part)
                self._rows[index].erase(part)
