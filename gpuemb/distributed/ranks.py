"""Rows spread over torch.distributed ranks. Every rank is a worker and an owner, and every call is collective."""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gpuemb.distributed import agreement, owner, storing
from gpuemb.distributed.messages import Message, pack, unpack
from gpuemb.distributed.part import PartOfAModel
from gpuemb.distributed.routing import MAX_OWNERS, owner_of, share_of
from gpuemb.distributed.tables import SpreadTable
from gpuemb.distributed.worker import Replies, Worker, hide_from_ddp, modules_to_spread
from gpuemb.nn import state
from gpuemb.nn.gradient import Pending
from gpuemb.nn.module import TableModule
from gpuemb.store.applying import apply_piece, kept
from gpuemb.store.manifest import Version
from gpuemb.table import changes
from gpuemb.table.group import TableGroup
from gpuemb.table.plan import QueuedBatch
from gpuemb.table.table import Table

Model = TypeVar("Model", bound=torch.nn.Module)
_CALLS = {
    "Describe": "shard()",
    "Adopt": "shard()",
    "Pull": "a lookup",
    "Rows": "a lookup",
    "Push": "a step or a gradient norm",
    "Norm": "a gradient norm",
    "Step": "a step after a gradient norm",
    "Write": "table.write",
    "Erase": "table.erase",
    "Store": "a save or a publish",
}


def shard(model: Model, process_group: dist.ProcessGroup | None = None) -> Model:
    """Spreads the rows of every table in `model` over the ranks. Call it on all of them, before DDP.

    Seeds and step counts are rank 0's. Rows that exist already move to their owners; where ranks differ on a row,
    the first to arrive stays. From here on, all ranks must make the same calls: see docs/distributed.md.
    """
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group() before shard(), in a script run by torchrun")
    if dist.get_world_size(process_group) > MAX_OWNERS:
        raise ValueError(f"rows can be spread over at most {MAX_OWNERS:,} ranks")
    modules = modules_to_spread(model)
    workers = [RankWorker(module, name, process_group) for name, module in modules]
    described = {name: agreement.describe(module.group) for name, module in modules}
    header = {"modules": described, "progress": [changes.progress(module.group) for _, module in modules]}
    everyones = [message.header for message in workers[0].share("Describe", header)]
    for rank, theirs in enumerate(everyones):
        if problem := agreement.model_difference(theirs["modules"], everyones[0]["modules"]):
            raise ValueError(f"rank {rank} and rank 0 must have the same tables, but {problem}")
    for worker, progress in zip(workers, everyones[0]["progress"], strict=True):
        worker.spread(progress)
    hide_from_ddp(model)
    return model


class RankWorker(Worker):
    def __init__(self, module: TableModule, name: str, process_group: dist.ProcessGroup | None) -> None:
        super().__init__(module, dist.get_world_size(process_group))
        self.process_group, self.rank = process_group, dist.get_rank(process_group)
        self._tag = zlib.crc32(json.dumps(name).encode())

    def owns(self, ids: torch.Tensor) -> torch.Tensor:
        return owner_of(ids, self.owners) == self.rank

    def spread(self, progress: dict[str, Any]) -> None:
        group = self.module.group
        shares = [share_of(config, self.rank, self.owners) for config in group.configs]
        before = TableGroup(shares, group.device, group.hbm_limit)
        # The two trade contents, because tables and optimizers hold on to the group.
        group.__dict__, before.__dict__ = before.__dict__, group.__dict__
        group.generation += before.generation
        changes.restart(group, progress)
        rounds = self.contents(before, with_state=before.rule == group.rule)
        idle = pack(self.allocate, {})
        while True:
            requests = self._exchange("Adopt", next(rounds, [idle] * self.owners))
            if not (requests := [request for request in requests if request.header]):
                break
            for request in requests:
                owner.adopt(group, request)
        self.take_over(SpreadTable)

    def start_pull(self, requests: Sequence[Message], *, ahead: bool = False) -> Replies:
        group = self.module.group
        replies = [owner.pull(group, request, self.allocate) for request in self._exchange("Pull", requests)]
        received = self._exchange("Rows", replies)
        return lambda: received

    def prefetch(self, ids: torch.Tensor, keys: str, key_lengths: list[int]) -> None:
        """Ranks train in step, so they never read rows ahead of an update."""

    def change(self, method: str, requests: Iterable[Message]) -> None:
        for request in self._exchange(method, requests):
            owner.CHANGES[method](self.module.group, request)

    def gradient_norm(self, pending: Pending, order: float) -> torch.Tensor:
        """Owners sum each id's gradients before measuring, as one process would."""
        if pending.delivered is None:
            pending.delivered = self._deliver(pending if pending.batches else None, None)
        group = self.module.group
        own = (
            group.gradient_norm(pending.delivered, order) if pending.delivered else torch.zeros((), device=group.device)
        )
        norms = [message.tensors["norm"] for message in self.share("Norm", {}, norm=own)]
        return torch.linalg.vector_norm(torch.cat(norms), order)

    def step(self, pending: Pending | None, rule: str, options: Mapping[str, Any]) -> None:
        factor = None if pending is None else pending.factor()
        if pending is not None and pending.delivered is not None:
            pending.intact_batches()
            self.share("Step", self.header())
            owner.step(self.module.group, pending.delivered, rule, dict(options), factor)
        elif pending is not None or self.module.proxy.requires_grad:
            owner.step(self.module.group, self._deliver(pending, factor), rule, dict(options))

    def _deliver(self, pending: Pending | None, factor: torch.Tensor | None) -> list[QueuedBatch]:
        """Every rank's gradients for this rank's rows, averaged as DDP averages the dense ones."""
        if pending is None:
            return owner.queue(self.module.group, self.share("Push", self.header()))
        share = torch.full((), 1 / self.owners, dtype=torch.float32, device=self.module.device)
        requests = self.gradient_messages(pending, share if factor is None else share * factor, self.header())
        return owner.queue(self.module.group, self._exchange("Push", requests))

    def share(self, call: str, header: dict[str, Any], **tensors: torch.Tensor) -> list[Message]:
        """Sends all ranks the same, and returns what each sent."""
        return self._exchange(call, [pack(self.allocate, header, **tensors)] * self.owners)

    def everyone(self, work: Callable[[], Any]) -> list[Any]:
        """Each rank's JSON result. If the work fails on one rank, all raise, and none is left waiting."""
        try:
            header = {"result": work()}
        except Exception as error:
            self.report_failure(error)
            raise
        headers = [message.header for message in self.share("Store", header)]
        for rank, theirs in enumerate(headers):
            if "error" in theirs:
                raise RuntimeError(f"rank {rank} failed with {theirs['error']}")
        return [theirs["result"] for theirs in headers]

    def report_failure(self, error: Exception) -> None:
        """To the ranks that wait in `everyone`."""
        self.share("Store", {"error": f"{type(error).__name__}: {error}"})

    def _exchange(self, call: str, messages: Iterable[Message]) -> list[Message]:
        """All-to-all. Every call starts with a round of the same shape, so ranks that are out of step find out."""
        device = self.module.device
        wire = device if "nccl" in dist.get_backend_config(self.process_group) else torch.device("cpu")
        bodies: list[Any] = [message.body for message in messages]
        sent, what = [len(body) for body in bodies], [list(_CALLS).index(call), self._tag * (call != "Describe")]
        announced = torch.tensor([[size, *what] for size in sent], device=wire)
        heard = torch.empty_like(announced)
        dist.all_to_all_single(heard, announced, group=self.process_group)
        sizes = []
        for rank, (size, *theirs) in enumerate(heard.tolist()):
            if theirs != what:
                where = " of another module" * (theirs[1] != what[1])
                raise RuntimeError(
                    f"rank {self.rank} is in {_CALLS[call]}, but rank {rank} is in {list(_CALLS.values())[theirs[0]]}"
                    f"{where}. All ranks must make the same calls on a sharded model; one with no data passes an "
                    "empty batch."
                )
            sizes.append(size)
        received = torch.empty(sum(sizes), dtype=torch.uint8, device=wire)
        dist.all_to_all_single(received, torch.cat(bodies).to(wire), sizes, sent, group=self.process_group)
        requests = [unpack(body) for body in received.to(device).split(sizes)]
        owner.follow_time(self.module.group, requests)
        return requests

    def restart(self, progress: dict[str, Any], *, is_whole: bool) -> None:
        self.event_time = None
        changes.restart(self.module.group, progress)

    def restore(self, table: Table, fields: dict[str, torch.Tensor]) -> None:
        apply_piece(table, kept(fields, self.owns))

    def save(self, path: Any, model: torch.nn.Module, optimizers: Any, extras: Any, keep: int | None) -> Version:
        return storing.save(self, path, model, optimizers, extras, keep)

    def publisher_type(self) -> type:
        return storing.RankPublisher

    @property
    def _share_prefix(self) -> str:
        return f"shard_{self.rank}_of_{self.owners}."

    def export_state(self) -> dict[str, torch.Tensor]:
        """Under keys of this rank's own, or torch.distributed.checkpoint would keep one rank's rows only."""
        tensors = state.export_state(self.module.group, named=self.module.is_collection)
        if tensors and self.owners > 1:
            tensors[state.PROGRESS] = tensors[state.PROGRESS].as_subclass(PartOfAModel)
        return {self._share_prefix + key: tensor for key, tensor in tensors.items()}

    def import_state(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Takes this rank's own state_dict, or its part of one from a single process."""
        if tensors:
            self.event_time = None
        if any(key.startswith(self._share_prefix) for key in tensors):
            return {key.removeprefix(self._share_prefix): value for key, value in tensors.items()}
        own = dict(tensors)
        for prefix, _ in state.table_prefixes(self.module.group, named=self.module.is_collection):
            for columns in (changes.Rows._fields, [f"waiting_{name}" for name in changes.Waiting._fields]):
                if prefix + columns[0] in tensors:
                    kept = self.owns(tensors[prefix + columns[0]])
                    own |= {prefix + name: tensors[prefix + name][kept] for name in columns if prefix + name in tensors}
        return own
