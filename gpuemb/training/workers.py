"""`gpuemb train --ps`: workers whose rows are on parameter servers. Under torchrun, they take turns at the batches."""

import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gpuemb
from gpuemb.data.batch import Batch
from gpuemb.models import ClickModel
from gpuemb.ps import Attachment
from gpuemb.ps.transfer import send_extras
from gpuemb.training.checkpoints import RunRecord
from gpuemb.training.options import TrainOptions, rank, workers
from gpuemb.training.trainer import Trainer


@contextmanager
def among_workers(options: TrainOptions) -> Iterator[TrainOptions]:
    """Joins the others that torchrun started, if any. Yields the options with this worker's device."""
    if workers() == 1:
        yield options
        return
    if options.device == "cuda":
        options = replace(options, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    if options.device != "cpu":
        torch.cuda.set_device(options.device)
    dist.init_process_group("gloo" if options.device == "cpu" else "nccl")
    try:
        yield options
    finally:
        dist.destroy_process_group()


def published_extras(tier: Attachment, device: str) -> dict[str, Any] | None:
    """What came with the shards' dense weights, as worker 0 finds it."""
    found = tier.load_dense()
    if workers() == 1:
        return found
    text = torch.frombuffer(bytearray(json.dumps(found).encode()), dtype=torch.uint8).to(device)
    dist.broadcast(length := torch.tensor([len(text)], device=device), 0)
    text = text.new_empty(int(length)) if rank() else text
    dist.broadcast(text, 0)
    return json.loads(text.cpu().numpy().tobytes())


class WorkerTrainer(Trainer):
    """A step takes one batch on each worker. DDP averages their dense gradients, and each pushes its own rows'."""

    def __init__(self, model: ClickModel, tier: Attachment, *, prefetch: bool, **options: Any) -> None:
        super().__init__(model, **options)
        self._prefetch = prefetch
        # Rows that were trained before only make sense with the dense weights that they were trained with.
        tier.load_dense()
        if workers() > 1:
            self.forward = DistributedDataParallel(model)

    def turns(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, int]]:
        turns = self._own_turns(batches)
        if not self._prefetch:
            yield from turns
            return
        for turn, following in itertools.pairwise(itertools.chain(turns, [None])):
            if following is not None:
                self.model.embeddings.prefetch(following[0].ids)
            yield turn  # type: ignore[misc]

    def _own_turns(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, int]]:
        own, count = rank(), workers()
        while dealt := list(itertools.islice(batches, count)):
            batch = dealt[own] if own < len(dealt) else _emptied(dealt[-1])
            yield batch.to(self.device), sum(map(len, dealt))


def _emptied(batch: Batch) -> Batch:
    """For a worker that the last batches of an epoch do not reach. DDP needs it to take part."""
    ids = gpuemb.JaggedBatch(batch.ids.keys(), batch.ids.values()[:0], batch.ids.lengths()[:0])
    return Batch(ids, batch.dense[:0], batch.labels[:0], batch.time)


class TierCheckpoints:
    """The shards save the rows. Worker 0 puts the dense weights and its position in the data beside them."""

    longest_pause = None

    def __init__(self, tier: Attachment, trainer: Trainer, record: RunRecord, options: TrainOptions) -> None:
        self._tier, self._trainer, self._record, self._options = tier, trainer, record, options
        self._published_steps: int | None = None
        self._recorded_steps = 0
        self._dense_due = 0.0

    def resume(self, saved: dict[str, Any]) -> None:
        self._trainer.position = self._record.position_in(saved, "the parameter servers")

    def after_step(self) -> None:
        options, steps = self._options, self._trainer.steps
        if rank() == 0 and time.monotonic() >= self._dense_due and steps != self._published_steps:
            self._tier.publish_dense(self._record.extras())
            every = min(options.dense_every, options.publish_every) if options.follow else options.dense_every
            self._published_steps, self._dense_due = steps, time.monotonic() + every
        elif options.follow and steps != self._recorded_steps:
            # The rows have this batch already. With the position beside them, a crash repeats only the one under way.
            send_extras(self._tier.tier, 0, self._record.extras())
        self._recorded_steps = steps

    def save(self) -> None:
        if workers() > 1:
            dist.barrier()  # all the last pushes are in
        if rank():
            return
        options, trainer, extras = self._options, self._trainer, self._record.extras()
        self._tier.publish_dense(extras)
        if options.out:
            gpuemb.save(options.out, trainer.model, trainer.optimizer, extras=extras, keep=options.keep)
        else:
            self._tier.snapshot()
