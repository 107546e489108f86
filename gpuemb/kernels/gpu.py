"""Grids, scratch space and launch order for the kernels in cuda/gpu/, apart from how a kernel is launched."""

import ctypes
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuemb.kernels import abi
from gpuemb.kernels.backend import Backend, Extent, StepBatch

BLOCK_THREADS = 256
UNITS = ("lookup", "step", "items")
RULE_NAMES = ("kSgd", "kAdagrad", "kRowwiseAdagrad", "kAdam", "kFtrl", "kAssign", "kMeasure", "kCollect", "kDistinct")
Launches = Sequence[tuple[str, tuple[int, int]]]  # kernels and their grids
_BATCH_KERNELS = ("group", "resolve", "scatter")
_UPDATE_KERNELS = {getattr(abi, name): f"update_{name}" for name in RULE_NAMES}


def unit_source(unit: str, dim: int) -> str:
    """The text to compile, with cuda/ on the include path."""
    return f'#define GPUEMB_DIM {dim}\n#include "gpu/{unit}.cu"\n'


@cache
def _opaque(size: int) -> np.dtype:
    """Without fields, which NumPy would describe to CuPy, in Python, at every launch."""
    return np.dtype((np.void, size))


def by_value(argument: Any) -> Any:
    """CuPy passes NumPy scalars, and arrays of one structure, by value."""
    if isinstance(argument, ctypes.Structure):
        return np.frombuffer(bytearray(argument), _opaque(ctypes.sizeof(argument)))
    return np.int64(argument.value)


@cache
def _lanes(dim: int) -> int:
    """About the size of a lane group. Kernels loop over their grid, so this only affects speed."""
    return min(max(min(-(-dim // 4), 8), dim // 16), 32)


def _carve(sizes: Sequence[int]) -> tuple[list[int], int]:
    """Where arrays of these sizes start within one allocation, and its size, in bytes."""
    *starts, total = accumulate((-(-size // 128) * 128 for size in sizes), initial=0)
    return starts, total


class _StepScratch(NamedTuple):
    """The arrays of `abi.GpuStep`, in two allocations: where each starts, and the total."""

    zeroed: tuple[list[int], int]
    plain: tuple[list[int], int]
    slots: int
    part_stride: int


@lru_cache(256)
def _step_scratch(count: int, widest: int) -> _StepScratch:
    slots, hot_parts = 1 << (count + count // 2).bit_length(), 2 * count // abi.kHotCount
    part_stride = -(-widest // 4) * 4
    plain = [
        *[4 * count] * 3,
        ctypes.sizeof(abi.Contribution) * (count + hot_parts),
        ctypes.sizeof(abi.Update) * count,
        ctypes.sizeof(abi.Placement) * count,
        ctypes.sizeof(abi.HotPart) * hot_parts,
        4 * part_stride * hot_parts,
    ]
    return _StepScratch(
        _carve([ctypes.sizeof(abi.StepTotals), 4 * count, 8 * slots]), _carve(plain), slots, part_stride
    )


def _rounded_up(count: int) -> int:
    """By at most a sixteenth, so that batches of similar sizes share one layout, and one block of torch's cache."""
    unit = 1 << max(count.bit_length() - 5, 0)
    return -(-count // unit) * unit


class GpuBackend(Backend):
    is_asynchronous = True
    specialised_dims: Sequence[int] = (16, 32, 64, 128, 256)
    resident_blocks: int  # enough to fill the device several times

    @abstractmethod
    def launch(self, unit: str, dim: int, launches: Launches, *arguments: Any) -> None:
        """Starts each gpuemb_<kernel> in turn, with blocks of BLOCK_THREADS and the same ctypes values."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size=shape, dtype=dtype, device=self.device)

    def forward(self, lookup: Any, extent: Extent, layers: int, most_bags: int, lengths: torch.Tensor | None) -> None:
        if lengths is not None:
            offsets = self.offsets(lengths)
            lookup.offsets = offsets.data_ptr()
        located = self.empty((layers * lookup.id_count,), torch.int64)
        lookup.located = located.data_ptr()
        dim, features = self._specialisation(extent), lookup.feature_count
        # Only the device knows each feature's share of the ids; allow for twice the mean.
        ids = min(lookup.id_count, 2 * layers * lookup.id_count // features)
        lanes = most_bags * _lanes(extent.widest)
        self.launch(
            "lookup", dim, [("locate", self._grid(ids, features)), ("pool", self._grid(lanes, features))], lookup
        )

    def step(self, step: Any, extent: Extent, batches: Sequence[StepBatch]) -> None:
        trace = batches[0].trace if len(batches) == 1 else torch.cat([batch.trace for batch in batches])
        count = trace.shape[0]
        if not count:
            return
        (zeroed_starts, zeroed_bytes), (starts, nbytes), slots, part_stride = _step_scratch(
            _rounded_up(count), extent.widest
        )
        zeroed, scratch = self.zeros(zeroed_bytes // 4, torch.int32), self.empty((nbytes // 4,), torch.int32)
        zeroed_at, scratch_at = zeroed.data_ptr(), scratch.data_ptr()
        arguments = abi.GpuStep(
            step,
            batches[0].arguments,
            trace.data_ptr(),
            *[zeroed_at + start for start in zeroed_starts],
            *[scratch_at + start for start in starts],
            part_stride,
            count,
            slots - 1,
            extent.widest,
        )
        dim = self._specialisation(extent)
        grids = [self._grid(max(one.feature_lengths.tolist()), one.arguments.feature_count) for one in batches]
        is_ordered = torch.are_deterministic_algorithms_enabled()
        if is_ordered:
            leaders, ranks = (scratch[start // 4 :][:count] for start in starts[:2])
            leaders.fill_(-1)
        if len(batches) == 1 and not is_ordered:
            launches = [(kernel, grids[0]) for kernel in _BATCH_KERNELS]
        else:
            launches = []
            for kernel in _BATCH_KERNELS:
                for batch, grid in zip(batches, grids, strict=True):
                    arguments.batch = batch.arguments
                    self.launch("step", dim, [(kernel, grid)], arguments)
                if is_ordered and kernel == "group":
                    _rank_in_order(leaders, ranks)
        launches.append(("place_and_sum_hot", self._grid(count)))
        launches.append((_UPDATE_KERNELS[step.rule], self._grid(count * _lanes(extent.widest))))
        self.launch("step", dim, launches, arguments)

    def evict(self, items: Any) -> None:
        self.launch("items", 0, [("evict", (items.group.table_count, 1))], items)

    def run(self, kernel: str, arguments: Any, count: int, dim: int | None = None) -> None:
        sizes = [ctypes.c_int64(size) for size in (count, dim) if size is not None]
        self.launch("items", 0, [(kernel, self._grid(count * _lanes(dim or 1)))], arguments, *sizes)

    def _specialisation(self, extent: Extent) -> int:
        return extent.common_dim if extent.common_dim in self.specialised_dims else 0

    def _grid(self, threads: int, rows: int = 1) -> tuple[int, int]:
        blocks, most = -(-threads // BLOCK_THREADS), self.resident_blocks // (rows if rows < 16 else 16)
        return (blocks if blocks < most else most) or 1, rows


def _rank_in_order(leaders: torch.Tensor, ranks: torch.Tensor) -> None:
    """Replaces the ranks that atomics handed out with those of the batch's order, which fixes every sum."""
    ordered, order = torch.sort(leaders, stable=True)
    positions = torch.arange(len(leaders), device=leaders.device)
    ranks[order] = (positions - torch.searchsorted(ordered, ordered)).int()
