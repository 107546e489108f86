"""Encoded rows as the tensors that a model takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

import gpuemb
from gpuemb.data.cells import is_filled


@dataclass(frozen=True)
class Batch:
    ids: gpuemb.JaggedBatch
    dense: torch.Tensor  # [rows, dense columns], as logged; NaN where missing
    labels: torch.Tensor  # [rows] of 0.0 and 1.0
    time: float | None  # of the latest row, in Unix seconds
    negative_rates: torch.Tensor | None = None  # [rows]: the share of negatives that were kept; None means all

    def __len__(self) -> int:
        return len(self.labels)

    def weights(self) -> torch.Tensor:
        """[rows]: how many rows of the unsampled log each stands for."""
        if self.negative_rates is None:
            return torch.ones_like(self.labels)
        return torch.where(self.labels > 0, 1, 1 / self.negative_rates)

    def to(self, device: torch.device) -> Batch:
        if device.type == "cpu" or self.labels.is_cuda:  # what is on the device cannot be pinned
            return self
        parts = (self.ids, self.dense, self.labels)
        ids, dense, labels = (part.pin_memory().to(device, non_blocking=True) for part in parts)
        rates = None if self.negative_rates is None else self.negative_rates.pin_memory().to(device, non_blocking=True)
        return Batch(ids, dense, labels, self.time, rates)


def cut_into_batches(rows: pa.RecordBatch, features: Sequence[str], size: int, skip: int = 0) -> Iterator[Batch]:
    """Batches of `size` rows, after the first `skip` rows. `rows` has the columns that `Encoder` makes."""
    names = rows.schema.names
    labels = rows["label"].to_numpy(zero_copy_only=False).astype(np.float32)
    times = rows["time"].to_numpy() if "time" in names else None
    rates = rows["negative_rate"].to_numpy().copy() if "negative_rate" in names else None
    dense_columns = [rows[name].to_numpy() for name in names if name.startswith("dense")]
    dense = np.array(dense_columns, np.float32).reshape(len(dense_columns), len(rows))
    bags = [_bags(rows[f"ids{index}"]) for index in range(len(features))]
    all_lengths = np.stack([lengths for _, lengths in bags])
    starts = all_lengths[:, :skip].sum(1)
    for first in range(skip, len(rows), size):
        part = slice(first, first + size)
        lengths = all_lengths[:, part].astype(np.int64)
        stops = starts + lengths.sum(1)
        values = np.concatenate([ids[a:b] for (ids, _), a, b in zip(bags, starts, stops, strict=True)])
        starts = stops
        yield Batch(
            gpuemb.JaggedBatch(list(features), torch.from_numpy(values), torch.from_numpy(lengths.ravel())),
            torch.from_numpy(dense[:, part].T.copy()),
            torch.from_numpy(labels[part]),
            None if times is None else float(times[part].max()),
            None if rates is None else torch.from_numpy(rates[part]),
        )


def _bags(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """All the ids of a column end to end, and how many each row has."""
    if pa.types.is_list(column.type):
        return column.flatten().to_numpy(), column.value_lengths().to_numpy()
    filled = is_filled(column)
    return np.frombuffer(column.buffers()[1], np.int64, len(column), 8 * column.offset)[filled], filled
