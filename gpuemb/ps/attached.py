"""Monolith's worker: a model whose rows live on parameter servers."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from gpuemb.distributed.messages import Message, unpack
from gpuemb.distributed.routing import Route
from gpuemb.distributed.tables import SpreadTable
from gpuemb.distributed.worker import Replies, Worker, hide_from_ddp, modules_to_spread
from gpuemb.nn import state
from gpuemb.nn.gradient import Pending
from gpuemb.nn.module import TableModule
from gpuemb.ps import plain_rows, transfer
from gpuemb.ps.protocol import plain
from gpuemb.ps.tier import TIMEOUT, Tier
from gpuemb.rpc.security import Credentials
from gpuemb.store.chunks import WAITING_FIELDS
from gpuemb.store.codecs import decode_rows
from gpuemb.store.manifest import Version, checked_extras
from gpuemb.table import changes
from gpuemb.table.table import Table
from gpuemb.table.units import parse_duration

# For how many steps a prefetched batch waits to be used, and how many may wait.
_MOST_PREFETCHED = 4
_BYTES_IN_A_CALL = 64 << 20


def attach(
    model: torch.nn.Module,
    addresses: str | Sequence[str],
    *,
    credentials: Credentials | None = None,
    timeout: float | timedelta = TIMEOUT,
    extras: dict[str, Any] | None = None,
) -> "Attachment":
    """Moves the rows of every table in `model` to the shards at `addresses`, which are in shard order.

    Shards that lack a module make it, with this model's seeds and any rows that it has. Otherwise theirs count.
    `credentials` default to the GPUEMB_ variables. A call is retried for `timeout`, and then raises.
    Shards with no `extras` take these at once, ahead of `publish_dense`.
    """
    modules = dict(modules_to_spread(model))
    tier = Tier(addresses, credentials, parse_duration("timeout", timeout))
    try:
        progress = tier.join(modules, is_published=False, extras=checked_extras(extras))
        workers = [AttachedWorker(module, name, tier) for name, module in modules.items()]
        for worker in workers:
            worker.upload_rows(progress[worker.name])
    except BaseException:
        tier.close()
        raise
    for worker in workers:
        changes.restart(worker.module.group, progress[worker.name])  # it stays empty, but has the shards' seeds
        worker.take_over(AttachedTable)
    hide_from_ddp(model)
    return Attachment(model, tier)


class Attachment:
    """What concerns an attached model as a whole. The model works on without this object."""

    def __init__(self, model: torch.nn.Module, tier: Tier) -> None:
        self._model, self.tier = model, tier

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Hangs up. The rows stay on the shards."""
        self.tier.close()

    def publish_dense(self, extras: dict[str, Any] | None = None) -> None:
        """Puts the dense weights beside the rows, in the shards' snapshots and versions. `extras` is small JSON."""
        transfer.send_dense(self.tier, self._model, extras)

    def load_dense(self) -> dict[str, Any] | None:
        """Takes on the dense weights that were last published, and returns their extras. None if there are none."""
        return transfer.fetch_dense(self.tier, self._model)

    def snapshot(self) -> list[Version]:
        """Returns when every shard has saved to its own directory."""
        return [Version(*reply.header["version"]) for reply in self.tier.ask("Save", timeout=transfer.TIMEOUT)]


class _Prefetched(NamedTuple):
    ids: torch.Tensor
    cut: tuple[str, list[int]]
    step: int
    pull: tuple[list[Message], Replies]


class AttachedWorker(Worker):
    sends_bytes = True

    def __init__(self, module: TableModule, name: str, tier: Tier) -> None:
        super().__init__(module, len(tier))
        self.name, self.tier = name, tier
        self._prefetched: deque[_Prefetched] = deque(maxlen=_MOST_PREFETCHED)
        self._steps = 0

    def header(self, **fields: Any) -> dict[str, Any]:
        return super().header(module=self.name, **fields)

    def upload_rows(self, theirs: dict[str, Any]) -> None:
        """Unless the shards have trained on. Workers that start together send the same, and the first row stays."""
        group = self.module.group
        if (theirs["steps"], theirs["rule"]) == (group.steps, group.rule) and not self.tier.is_published:
            for requests in self.contents(group, with_state=True):
                self.change("Adopt", requests)

    def start_pull(self, requests: Sequence[Message], *, ahead: bool = False) -> Replies:
        return self.tier.start("Read" if self.event_time is None else "Pull", requests, ahead=ahead)

    def await_rows(self, replies: Replies) -> list[Message]:
        return self.module.group.backend.while_idle(replies)

    def change(self, method: str, requests: Iterable[Message]) -> None:
        self._prefetched.clear()
        self.tier.change(method, requests)

    def prefetch(self, ids: torch.Tensor, keys: str, key_lengths: list[int]) -> None:
        pull = super().fetch(ids, keys, key_lengths, ahead=True)
        self._prefetched.append(_Prefetched(ids.clone(), (keys, list(key_lengths)), self._steps, pull))

    def fetch(
        self, ids: torch.Tensor, keys: str, key_lengths: list[int], *, ahead: bool = False
    ) -> tuple[list[Message], Replies]:
        for position, waiting in enumerate(self._prefetched):
            is_fresh = self._steps - waiting.step < _MOST_PREFETCHED
            if is_fresh and waiting.cut == (keys, list(key_lengths)) and torch.equal(waiting.ids, ids):
                del self._prefetched[position]
                return waiting.pull
        return super().fetch(ids, keys, key_lengths, ahead=ahead)

    def gradient_norm(self, pending: Pending, order: float) -> torch.Tensor:
        """Under DDP the largest of any rank, or ranks would clip and skip differently, and dense weights drift."""
        norm = self.cache.group.gradient_norm(pending.intact_batches(), order)
        if self.wrapper_group is not None:
            norm = norm.nan_to_num(math.inf, math.inf).reshape(1)
            dist.all_reduce(norm, dist.ReduceOp.MAX, self.wrapper_group)
        return norm.reshape(())

    def step(self, pending: Pending | None, rule: str, options: Mapping[str, Any]) -> None:
        if pending is not None:
            self._steps += 1
            numbers = {name: torch.as_tensor(value, dtype=torch.float64).tolist() for name, value in options.items()}
            header = self.header(rule=rule, options=numbers)
            requests = self.gradient_messages(pending, pending.factor(), header)
            self.module.group.backend.while_idle(lambda: self.tier.change("Push", requests))

    def restart(self, progress: dict[str, Any], *, is_whole: bool) -> None:
        if not is_whole:
            raise ValueError(f"a snapshot must have all the tables of the attached module {self.name!r}, or none")
        self.event_time = None
        self.change("Restart", [plain(**self.header(progress=progress))] * self.owners)
        changes.restart(self.module.group, progress)

    def restore(self, table: Table, fields: dict[str, torch.Tensor]) -> None:
        if "deleted" in fields:
            self.change("Erase", self.table_messages(table.index, self.header(), fields["deleted"]))
        if "ids" in fields:
            weights = decode_rows(fields["weights"], fields.get("scales"))
            rows = changes.Rows(fields["ids"], weights, fields.get("state"), fields.get("touched"))
            self.change("Adopt", self.adoptions(table.index, rows, replaces=True))
        if "waiting_ids" in fields and table.config.admit_after > 1:
            waiting = changes.Waiting._make(fields[name] for name in WAITING_FIELDS)
            self.change("Adopt", self.adoptions(table.index, waiting, replaces=True))

    def save(self, path: Any, model: torch.nn.Module, optimizers: Any, extras: Any, keep: int | None) -> Version:
        return transfer.save(self.tier, path, model, optimizers, extras, keep)

    def publisher_type(self) -> type:
        raise ValueError(transfer.NOTHING_TO_PUBLISH)

    def export_state(self) -> dict[str, torch.Tensor]:
        if state.export_state(self.module.group, named=True):  # it is empty when only dense weights are wanted
            raise RuntimeError(
                "state_dict() cannot hold rows that are on parameter servers, so a checkpoint made from it would "
                "lose them. Use gpuemb.save, or the state_dict() of the model's dense parts."
            )
        return {}

    def import_state(self, tensors: dict[str, Any]) -> None:
        if tensors:
            raise RuntimeError(
                "load_state_dict cannot replace rows that are on parameter servers. Call it before attach, "
                "or use gpuemb.load."
            )


class AttachedTable(SpreadTable):
    """Every method speaks for all the shards."""

    worker: AttachedWorker

    def __len__(self) -> int:
        return int(self.stats()["rows"])

    def ids(self) -> torch.Tensor:
        self._send_time()
        tier, request = self.worker.tier, plain(**self.worker.header(table=self.index))
        bodies = (body for shard in range(len(tier)) for body in tier.download(shard, "Ids", request))
        return torch.cat([unpack(body).tensors["ids"] for body in bodies]).to(self.group.device)

    def expire(self) -> int:
        return sum(reply["freed"] for reply in self._ask("Expire"))

    def stats(self) -> dict[str, Any]:
        """Sums, and means of rates. Shards count each distinct id of a batch as one lookup."""
        self._send_time()
        replies = self._ask("Stats")
        sums = {name: sum(reply[name] for reply in replies) for name in replies[0]}
        return {name: total / len(replies) if isinstance(total, float) else total for name, total in sums.items()}

    def _ask(self, method: str) -> list[dict[str, Any]]:
        return [reply.header for reply in self.worker.tier.ask(method, **self.worker.header(table=self.index))]

    def _send_time(self) -> None:
        if self.worker.event_time is not None:
            self.contains([0])

    def _ask_owners(self, ids: torch.Tensor, routes: list[Route], with_rows: bool) -> list[torch.Tensor]:
        worker, dim = self.worker, self.dim
        if not with_rows or worker.event_time is not None:
            return super()._ask_owners(ids, routes, with_rows)
        parts = (ids if path.positions is None else ids.index_select(0, path.positions) for path in routes)
        replies = worker.tier.call("Rows", (plain_rows.request(worker.name, self.index, part) for part in parts))
        return [plain_rows.parse_reply(body, path.length, dim) for body, path in zip(replies, routes, strict=True)]

    def _slices(self, values: torch.Tensor) -> Sequence[torch.Tensor]:
        most = _BYTES_IN_A_CALL // (4 * self.dim + 8)
        return values.split(most) if values.shape[0] > most else [values]
