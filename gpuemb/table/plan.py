"""Which keys of a batch are read from which tables, and where the results go, as `abi.Feature` arrays."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from gpuemb.kernels import abi
from gpuemb.kernels.backend import Backend

_FEATURE = np.dtype(abi.Feature)
_CACHED_PLANS = 64
MAX_FEATURES = 65535  # a grid's second dimension


class Reading(NamedTuple):
    """One key of a batch, read from one table."""

    key: int
    table: int
    mode: int
    dim: int
    shared_table: int  # or -1


class Plan(NamedTuple):
    layout: "Layout"
    features: torch.Tensor
    most_bags: int


class Layout:
    """The part of a plan that is the same for every batch with these keys."""

    def __init__(self, backend: Backend, readings: Sequence[Reading], table_count: int) -> None:
        self._backend = backend
        self.lookup_count = len(readings)
        rows = [(reading.table, reading.mode, source) for source, reading in enumerate(readings)]
        shadows = np.full(len(readings), -1)
        for source, reading in enumerate(readings):
            if reading.shared_table >= 0:
                shadows[source] = len(rows)
                rows.append((reading.shared_table, reading.mode, source))
        if len(rows) > MAX_FEATURES:
            raise ValueError(f"a collection reads at most {MAX_FEATURES:,} features, got {len(rows):,}")
        template = np.zeros(len(rows), _FEATURE)
        self._words = template.view(np.int64).reshape(len(rows), -1)  # quicker to copy and fill than records
        template["table"], template["mode"], template["source"] = np.array(rows).T
        template["shadow"][: len(readings)] = shadows
        self._sources = template["source"].astype(np.int64)
        self.keys = np.array([reading.key for reading in readings])
        self.dims = np.array([reading.dim for reading in readings])
        self.tables = template["table"][: len(readings)].astype(np.int64)
        self.layers_of = template["layer"]
        uses: Counter[int] = Counter()
        for index, key in enumerate(self.keys[self._sources].tolist()):
            self.layers_of[index] = uses[key]
            uses[key] += 1
        self.feature_count, self.layers = len(rows), max(uses.values())
        self.max_dim = max((reading.dim for reading in readings if reading.mode == abi.kMax), default=0)
        self._plans: dict[int, Plan] = {}
        self._table_count = table_count
        self._is_one_to_one = np.array_equal(self.tables, np.arange(table_count))

    def by_table(self, by_feature: np.ndarray) -> np.ndarray:
        if self._is_one_to_one:
            return by_feature
        return np.bincount(self.tables, by_feature, self._table_count).astype(np.int64)

    def side_by_side(self, bags: int) -> Plan:
        """For keys of `bags` bags each, and one output with the features' columns next to each other."""
        is_capturing = self._backend.is_capturing()
        if bags in self._plans and not is_capturing:
            return self._plans[bags]
        offsets = 4 * (np.cumsum(self.dims) - self.dims)
        strides = np.full(self.lookup_count, self.dims.sum())
        plan = self._plan(self.keys * bags, np.full(self.lookup_count, bags), offsets, strides)
        if not is_capturing:  # a graph keeps its own copy, which exists only once it is replayed
            if len(self._plans) >= _CACHED_PLANS:
                self._plans.clear()
            self._plans[bags] = plan
        return plan

    def apart(self, key_lengths: Sequence[int], addresses: Sequence[int] | np.ndarray) -> Plan:
        """For unpooled keys, and the address of a matrix for each feature."""
        lengths = np.array(key_lengths, np.int64)
        return self._plan((lengths.cumsum() - lengths)[self.keys], lengths[self.keys], np.asarray(addresses), self.dims)

    def bounds(self, key_lengths: Sequence[int]) -> torch.Tensor:
        """What a forward pass over keys of these lengths would note."""
        lengths = np.array(key_lengths, np.int64)
        bounds = np.zeros(1 + 2 * self.lookup_count, np.int64)
        bounds[2::2] = np.cumsum(lengths)[self.keys]
        bounds[1::2] = bounds[2::2] - lengths[self.keys]
        return self._backend.upload(bounds).view(torch.int64)

    def _plan(self, first_bags: np.ndarray, bags: np.ndarray, offsets: np.ndarray, strides: np.ndarray) -> Plan:
        features = self._words.copy()
        for column, values in enumerate((first_bags, bags, offsets, strides)):  # the first fields of abi.Feature
            features[:, column] = values[self._sources]
        return Plan(self, self._backend.upload(features.ravel()), max(bags.tolist()))


@dataclass
class QueuedBatch:
    """A backward pass that waits for a step."""

    plan: Plan
    trace: torch.Tensor  # int64 [layers * ids, 2], the bytes of `abi.Occurrence`
    bounds: torch.Tensor
    gradients: Sequence[torch.Tensor]
    base: int  # the address that the plan's offsets count from
    routed: torch.Tensor | None = None
    key_lengths: Sequence[int] | None = None
    with_shadows: bool = True
    is_captured: bool = False
    versions: Sequence[int] = ()

    def watch_gradients(self) -> None:
        """They are queued without a copy, so a later change to one has to be caught."""
        self.versions = [gradient._version for gradient in self.gradients]

    def check_gradients(self) -> None:
        if self.versions != [gradient._version for gradient in self.gradients]:
            raise RuntimeError(
                "the gradient of a gpuemb module's output was changed in place between backward() and step(); "
                "pass backward() a clone of it"
            )

    @property
    def id_count(self) -> int:
        return self.trace.shape[0] // self.plan.layout.layers

    def feature_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's first id and its end. Waits for the device."""
        bounds = self.bounds.numpy(force=self.bounds.is_cuda)
        return bounds[1::2], bounds[2::2]

    def feature_lengths(self) -> np.ndarray:
        if self.key_lengths is not None:
            return np.array(self.key_lengths, np.int64)[self.plan.layout.keys]
        begins, ends = self.feature_bounds()
        return ends - begins

    def scale(self, factor: torch.Tensor) -> None:
        self.trace = self.trace.clone()
        self.trace.view(torch.float32)[:, abi.Occurrence.scale.offset // 4] *= factor
