"""The training loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import gpuemb
from gpuemb.data.batch import Batch
from gpuemb.data.dataset import Dataset
from gpuemb.models import ClickModel
from gpuemb.optim import eager


@dataclass(frozen=True)
class Position:
    """How far training has come. Given the files, options and seed, it decides every batch that follows."""

    epoch: int = 0
    rows: int = 0
    stream: dict[str, Any] | None = None  # once the files are done


class Trainer:
    """Row-wise Adagrad on the tables and Adam on the rest."""

    def __init__(self, model: ClickModel, *, batch_size: int, lr: float, dense_lr: float) -> None:
        self.model = model
        self.forward: torch.nn.Module = model  # or what wraps it
        self.batch_size = batch_size
        self.device = model.dense_inputs.mean.device
        self.position = Position()
        self.steps = 0  # in this process
        self.on_scores: Callable[[Batch, torch.Tensor], None] | None = None  # gets a batch's logits before its update
        self._dense_lr = dense_lr
        self._adam = eager.Adam(model.network.parameters(), lr=dense_lr, fused=True)
        self.optimizer = gpuemb.optim.Combined(gpuemb.optim.RowwiseAdagrad(model, lr=lr), self._adam)

    def fit(self, dataset: Dataset, epochs: int) -> Iterator[Batch]:
        """Trains from `position` on, yielding after each step: the moment to report, save or publish."""
        total, is_sampled = len(dataset.train), bool(self.model.log_negative_rate)
        while self.position.epoch < epochs:
            epoch, shuffle = self.position.epoch, not dataset.is_in_time_order
            batches = dataset.train.batches(self.batch_size, shuffle=shuffle, epoch=epoch, skip=self.position.rows)
            for batch, rows in self.turns(batches):
                if is_sampled:
                    self._settle(1 - self.position.rows / total)
                self.step(batch)
                self.position = Position(epoch, self.position.rows + rows)
                yield batch
            self._settle(1)
            self.refuse_divergence()
            self.position = Position(epoch + 1)

    def _settle(self, share_left: float) -> None:
        """Slows the network over an epoch's last fifth. With few negatives, its last steps would sway all scores."""
        for group in self._adam.param_groups:
            group["lr"] = self._dense_lr * min(5 * share_left, 1)

    def turns(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, int]]:
        """The batches that this trainer steps on, and how many rows of the data each step uses up."""
        return ((batch, len(batch)) for batch in batches)

    def refuse_divergence(self) -> None:
        if not all(weights.isfinite().all() for weights in self.model.network.parameters()):
            raise FloatingPointError("training diverged: lower the learning rates")

    def step(self, batch: Batch) -> None:
        if batch.time is not None and self.model.spec.table_options.get("ttl") is not None:
            gpuemb.set_time(self.model, batch.time)
        if not self.model.training:
            self.model.train()
        batch = batch.to(self.device)
        logits = self.forward(batch.ids, batch.dense)
        if self.on_scores:
            self.on_scores(batch, logits.detach())
        if batch.negative_rates is not None:
            # The model gives the odds of unsampled traffic. Keeping a share r of negatives divides them by r.
            logits = logits - batch.negative_rates.log()
        # Not the mean, which would let each row of a short last batch weigh more than the others.
        loss = binary_cross_entropy_with_logits(logits, batch.labels, reduction="sum") / self.batch_size
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
