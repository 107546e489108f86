"""A group of tables, with one set of launches, one HBM budget and one lock."""

import ctypes
import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuemb.init import Constant
from gpuemb.kernels import abi, devices
from gpuemb.kernels.backend import Extent, StepBatch
from gpuemb.table.clock import Clock
from gpuemb.table.config import TableConfig
from gpuemb.table.context import Context, address
from gpuemb.table.growth import Growth
from gpuemb.table.memory import Buffer, Memory
from gpuemb.table.plan import Layout, Plan, QueuedBatch, Reading
from gpuemb.table.retention import Retention
from gpuemb.table.storage import Storage
from gpuemb.table.tiers import Tiers

MAX_TABLES = 32767
MAX_STEP_IDS = 2**30
_SLAB_BYTES = 32 << 20
_SLABS_IN_LIMIT = 128


class Rule(NamedTuple):
    """An optimizer's formula, and the state that it keeps for each row."""

    code: int
    floats_per_column: int
    floats_per_row: int = 0


RULES = {
    "sgd": Rule(abi.kSgd, 0),
    "adagrad": Rule(abi.kAdagrad, 1),
    "rowwise_adagrad": Rule(abi.kRowwiseAdagrad, 0, 1),
    "adam": Rule(abi.kAdam, 2),
    "ftrl": Rule(abi.kFtrl, 2),
}


class Bags(NamedTuple):
    """Contiguous int64 ids, cut by int64 `offsets` or `lengths` or, with neither, into bags of `width`."""

    ids: torch.Tensor
    offsets: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    width: int = 1
    lengths: torch.Tensor | None = None


def with_seed(config: TableConfig) -> TableConfig:
    if config.seed is not None:
        return config
    return dataclasses.replace(config, seed=int(torch.randint(2**63 - 1, (), device="cpu")))


def _with_shared_tables(configs: Sequence[TableConfig]) -> list[tuple[TableConfig, int]]:
    """Every table that a group stores, with the index of its shared row's table, or -1."""
    own = []
    shared: list[tuple[TableConfig, int]] = []
    for config in configs:
        own.append((config, len(configs) + len(shared) if config.unknown == "shared" else -1))
        if config.unknown == "shared":
            row = TableConfig(config.name, config.dim, dtype=config.dtype, initializer=Constant(), seed=config.seed)
            shared.append((row, -1))
    return own + shared


@dataclasses.dataclass
class _Graph:
    """What the host knows of the CUDA graph that was captured last."""

    moment: Buffer
    reads: int = 0
    rule: str | None = None  # if it steps
    totals: Any = None
    may_have_stepped: bool = False


class TableGroup:
    """`storages` has one entry for each config, then a one-row table for each with unknown="shared"."""

    def __init__(self, configs: Sequence[TableConfig], device: torch.device, hbm_limit: int | None) -> None:
        if not 1 <= len(configs) <= MAX_TABLES:
            raise ValueError(f"a collection holds from 1 to {MAX_TABLES:,} tables, got {len(configs):,}")
        self.configs = [with_seed(config) for config in configs]
        self.hbm_limit = hbm_limit
        self.backend = devices.open_backend(device)
        self.device = self.backend.device
        self.is_replica = False
        self.generation = 0
        self.memory = Memory(self.backend)
        # These two outlive `clear`, because a CUDA graph holds their addresses.
        self.context = Context(self.backend, self.memory, len(_with_shared_tables(self.configs)))
        self._graph = _Graph(self.memory.take(ctypes.sizeof(abi.Moment)))
        self.clear()

    def clear(self) -> None:
        """Drops every row, count and time, and takes on any new seeds, dtypes and limit. Old cursors are void."""
        with self.backend.session():
            self.backend.synchronize()
            self.generation += 1
            self.clock = Clock()
            self.rule: str | None = None
            self.steps = self.rule_steps = 0
            self._graph.may_have_stepped = False
            self.layouts: dict[str, Layout] = {}  # by a batch's keys
            self.private_layouts: dict[Any, Layout] = {}
            for name in ("retention", "growth", "tiers", "storages"):
                vars(self).pop(name, None)  # so that the old rows do not count against the limit
            widest = max(config.dim for config in self.configs)
            is_common = all(config.dim == widest and config.dtype == torch.float32 for config in self.configs)
            self.extent = Extent(widest, widest if is_common else 0)
            self._is_quantized = any(config.dtype == torch.int8 for config in self.configs)
            context = self.context
            context.reset()
            slab_bytes = min(_SLAB_BYTES, (self.hbm_limit or 2**62) // _SLABS_IN_LIMIT)
            self.storages = [
                Storage(context, Memory(self.backend, self.memory), index, config, shared, slab_bytes)
                for index, (config, shared) in enumerate(_with_shared_tables(self.configs))
            ]
            self.tiers = Tiers(context, self.memory, self.storages, self.hbm_limit)
            self.growth = Growth(context, self.storages, self.tiers)
            self.set_replica(self.is_replica)

    def set_replica(self, is_replica: bool) -> None:
        """A replica expires and evicts nothing: its trainer's deletions do."""
        with self.backend.session():
            self.is_replica = is_replica
            for storage in self.storages:
                with storage.changing():
                    storage.set_retention(not is_replica)
            self.retention = Retention(self.context, self.storages, self.growth, self.tiers)

    def session(self) -> AbstractContextManager[Any]:
        """Holds the group's lock. Sessions nest, so a caller can make several calls atomic."""
        return self.backend.session()

    def begin_call(self) -> None:
        """Starts every call, within a session: reports earlier faults and reads the clock."""
        context = self.context
        context.raise_fault()
        context.moment.now = self.clock.now()
        context.group.replay = self._graph.moment.address if self.backend.is_capturing() else 0
        if self._graph.may_have_stepped and not context.group.replay:
            self._after_step(self._graph.totals)

    def layout(self, features: Sequence[tuple[int, int, int]], *, with_shared_rows: bool = True) -> Layout:
        """For (key position, table index, mode) of each feature."""
        descriptors = self.context.descriptors
        readings = [
            Reading(
                key,
                table,
                mode,
                descriptors[table].dim,
                descriptors[table].shared if with_shared_rows else -1,
            )
            for key, table, mode in features
        ]
        return Layout(self.backend, readings, len(self.storages))

    def lookup(
        self, plan: Plan, bags: Bags, base: int, purpose: int, *, traced: bool
    ) -> tuple[torch.Tensor | None, torch.Tensor]:
        """Fills the outputs that `plan` places from address `base`. Returns the trace and bounds for a step."""
        backend, layout = self.backend, plan.layout
        count = bags.ids.numel()
        if count * layout.layers > MAX_STEP_IDS:
            raise ValueError(f"a batch holds at most {MAX_STEP_IDS:,} ids, got {count * layout.layers:,}")
        with backend.session():
            self.begin_call()
            if backend.uses_several_streams:
                backend.keep_until_read(plan.features)
            trace = backend.empty((layout.layers * count, 2), torch.int64) if traced else None
            bounds = backend.zeros(1 + 2 * layout.lookup_count, torch.int64)
            arguments = self._lookup_arguments(plan, bags, base, purpose, trace, bounds)
            backend.forward(arguments, self.extent, layout.layers, plan.most_bags, bags.lengths)
            if not backend.is_asynchronous:
                self.context.raise_fault()
            if self.context.group.replay:
                self._graph.reads = count
            else:
                self.tiers.after_reads(count)
        return trace, bounds

    def bag_gradients(
        self,
        plan: Plan,
        bags: Bags,
        gradient: torch.Tensor,
        purpose: int,
        bounds: torch.Tensor,
        *,
        of_weights: bool,
    ) -> torch.Tensor:
        """[layers * ids] gradients of per-sample weights, or else [layers * ids, dim] for max pooling."""
        layout = plan.layout
        count, stride = layout.layers * bags.ids.numel(), 1 if of_weights else layout.max_dim
        with self.backend.session():
            self.begin_call()
            result = self.backend.zeros(count * stride, torch.float32)
            if bags.lengths is not None:
                bags = bags._replace(offsets=self.backend.offsets(bags.lengths))
            lookup = self._lookup_arguments(plan, bags, gradient.data_ptr(), purpose, None, bounds)
            outputs = (result.data_ptr(), 0) if of_weights else (0, result.data_ptr())
            items = layout.lookup_count * plan.most_bags
            self.backend.run("bag_gradient", abi.BagGradient(lookup, *outputs, stride), items, self.extent.widest)
        return result

    def _lookup_arguments(
        self,
        plan: Plan,
        bags: Bags,
        base: int,
        purpose: int,
        trace: torch.Tensor | None,
        bounds: torch.Tensor,
    ) -> Any:
        offset_count = 0 if bags.offsets is None else bags.offsets.numel()
        if bags.lengths is not None:
            offset_count = bags.lengths.numel() + 1
        return abi.Lookup(
            self.context.group,
            plan.features.data_ptr(),
            bags.ids.data_ptr(),
            address(bags.offsets),
            address(bags.weights),
            base,
            address(trace),
            bounds.data_ptr(),
            0,
            bags.ids.numel(),
            offset_count,
            bags.width,
            plan.layout.lookup_count,
            purpose,
            bags.lengths is not None,
        )

    def use_rule(self, rule: str | None) -> None:
        """Gives every row zeroed state for an optimizer, unless it has that optimizer's already."""
        if rule == self.rule:
            return
        if self.storages[0].descriptor.state_floats and self.rule_steps:
            warnings.warn(f"the rows' {self.rule} state is dropped, because {rule} now steps them", stacklevel=2)
        self.rule, self.rule_steps = None, 0
        for storage in self.storages:
            with storage.changing():
                storage.slabs.reset_state(0)
        _, per_column, per_row = RULES[rule or "sgd"]
        for storage in self.storages:
            floats = (per_column * storage.config.dim + per_row) * (storage.config.dtype != torch.int8)
            while 4 * floats * storage.slabs.hbm_rows > max(self.tiers.spare(), 0):
                self.tiers.demote_largest()
            with storage.changing():
                storage.slabs.reset_state(floats)
        self.rule = rule

    def step(
        self,
        batches: Sequence[QueuedBatch],
        rule: str,
        settings: Mapping[str, float],
        factor: torch.Tensor | None,
    ) -> None:
        """Counts, admits and updates the ids of `batches`. `settings` are fields of `abi.Moment`."""
        with self.backend.session():
            self.begin_call()
            if self._is_quantized:
                raise RuntimeError("int8 tables are for serving and cannot be trained; use fp32, fp16 or bf16")
            arguments, totals = self.step_batches(batches)
            if self.context.group.replay:
                if rule != self.rule:
                    raise RuntimeError("run one training step before capturing one in a CUDA graph")
                self._graph.rule, self._graph.totals = rule, totals
            else:
                self._graph.may_have_stepped = False
                self.use_rule(rule)
                self.growth.reserve(totals, lambda: self._count_new_ids(batches))
                self._advance(settings)
            step = abi.Step(self.context.group, address(factor), 0, 0, 0.0, RULES[rule].code)
            self.backend.step(step, self.extent, arguments)
            if not self.context.group.replay:
                self._after_step(totals)

    def trace_ids(self, ids: torch.Tensor) -> torch.Tensor:
        """The trace that pairs each id with the same row of a matrix."""
        trace = self.backend.empty((len(ids), 2), torch.int64)
        self.context.run("trace_ids", len(ids), ids=ids, records=trace)
        return trace

    def assign(self, batch: QueuedBatch, *, upkeep: bool) -> None:
        """Sets rows to the batch's gradients, with no admission."""
        arguments, totals = self.step_batches([batch])
        self.growth.reserve(totals, lambda: self._count_new_ids([batch]), is_repeated=False)
        if upkeep:
            self.context.moment.now = self.clock.tick()
        self.backend.step(abi.Step(self.context.group, 0, 0, 0, 0.0, abi.kAssign), self.extent, arguments)
        self.growth.note_step(totals)
        if upkeep:
            self.retention.after_step(totals, all_may_be_new=True)

    def gradient_norm(self, batches: Sequence[QueuedBatch], order: float) -> torch.Tensor:
        """The norm of the gradient that a dense table would have: repeated ids are summed first."""
        if order not in (1, 2, math.inf):
            raise ValueError(f"norm_type must be 1, 2 or inf for a model with gpuemb tables, got {order!r}")
        with self.backend.session():
            self.begin_call()
            arguments, _ = self.step_batches(batches)
            terms = self.backend.zeros(1 + sum(batch.trace.shape[0] for batch in batches), torch.float32)
            step = abi.Step(self.context.group, 0, terms.data_ptr(), 0, order, abi.kMeasure)
            self.backend.step(step, self.extent, arguments)
        if order == math.inf:
            return terms.max()
        # torch's CPU sum depends on the number of threads; NumPy's does not.
        total = terms.sum() if terms.is_cuda else torch.from_numpy(terms.numpy().sum(keepdims=True))[0]
        return total.sqrt() if order == 2 else total

    def prepare_replay(self, settings: Mapping[str, float] | None) -> None:
        """Does the host's part of the last replay of a CUDA graph, and of the next."""
        with self.backend.session():
            self.begin_call()
            graph = self._graph
            self.tiers.after_reads(graph.reads)
            graph.may_have_stepped = False
            if graph.rule is not None and settings is not None:
                self.use_rule(graph.rule)
                self.growth.reserve(graph.totals)
                self._advance(settings)
                graph.may_have_stepped = True
            self.context.run("store_moment", 1, records=graph.moment.address)

    def _advance(self, settings: Mapping[str, float]) -> None:
        moment = self.context.moment
        self.steps += 1
        self.rule_steps += 1
        moment.now, moment.step = self.clock.tick(), self.steps
        for name, value in settings.items():
            setattr(moment, name, value)

    def _after_step(self, totals: np.ndarray) -> None:
        self.growth.note_step(totals)
        self.retention.after_step(totals, all_may_be_new=False)

    def step_batches(self, batches: Sequence[QueuedBatch]) -> tuple[list[StepBatch], np.ndarray]:
        """The kernels' view of the batches, and how many ids they hold for each table."""
        arguments, first = [], 0
        totals: Any = None
        for batch in batches:
            layout, lengths = batch.plan.layout, batch.feature_lengths()
            if self.backend.uses_several_streams:
                self.backend.keep_until_read(
                    batch.trace, batch.bounds, batch.plan.features, batch.routed, *batch.gradients
                )
            by_table = layout.by_table(lengths)
            totals = by_table if totals is None else totals + by_table
            described = abi.Batch(
                batch.plan.features.data_ptr(),
                batch.trace.data_ptr(),
                batch.bounds.data_ptr(),
                batch.base,
                address(batch.routed),
                layout.max_dim,
                batch.id_count,
                first,
                layout.feature_count if batch.with_shadows else layout.lookup_count,
            )
            arguments.append(StepBatch(described, batch.trace, lengths))
            first += batch.trace.shape[0]
        if first > MAX_STEP_IDS:
            raise ValueError(f"a step takes at most {MAX_STEP_IDS:,} ids, got {first:,}")
        return arguments, totals

    def _count_new_ids(self, batches: Sequence[QueuedBatch]) -> np.ndarray:
        """For each table, the distinct ids of the batches that have no row."""
        table_ids: dict[int, list[torch.Tensor]] = {}
        for batch in batches:
            layout = batch.plan.layout
            layers = batch.trace[:, 0].view(layout.layers, batch.id_count)
            for table, layer, begin, end in zip(layout.tables, layout.layers_of, *batch.feature_bounds(), strict=False):
                table_ids.setdefault(int(table), []).append(layers[layer, begin:end])
        counts = np.zeros(len(self.storages), np.int64)
        for table, parts in table_ids.items():
            counts[table] = int((self.storages[table].find_rows(torch.cat(parts).unique()) == -1).sum())
        return counts
