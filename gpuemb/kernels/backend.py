"""What the tables ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

Result = TypeVar("Result")


class Extent(NamedTuple):
    """The shapes of a group's rows, which decide a launch's grid and specialisation."""

    widest: int
    common_dim: int  # 0 unless all tables have fp32 rows of this length


class StepBatch(NamedTuple):
    """An `abi.Batch`, with what the host knows of it."""

    arguments: Any
    trace: torch.Tensor
    feature_lengths: np.ndarray


class Download:
    """A copy of a device tensor that is on its way to the host."""

    def __init__(self, values: torch.Tensor, event: Any) -> None:
        self._values, self._event = values, event

    def is_ready(self) -> bool:
        return bool(self._event is None or self._event.query())

    def wait(self) -> np.ndarray:
        if self._event is not None:
            self._event.synchronize()
        return self._values.numpy()


class Backend(ABC):
    """One group's access to one device."""

    device: torch.device
    is_asynchronous: bool
    uses_several_streams = False

    @abstractmethod
    def allocate(self, nbytes: int, *, on_host: bool) -> torch.Tensor:
        """Zeroed bytes, aligned to 64, that kernels can reach. Raises MemoryError."""

    @abstractmethod
    def spare_hbm(self) -> float:
        """How much more tables may take when they have no limit of their own."""

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor: ...

    def zeros(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(count, dtype=dtype, device=self.device)

    @abstractmethod
    def upload(self, values: np.ndarray) -> torch.Tensor:
        """The array's bytes on the device, without waiting for it. The array must not change afterwards."""

    @abstractmethod
    def download(self, values: torch.Tensor) -> Download: ...

    @abstractmethod
    def session(self) -> AbstractContextManager[Any]:
        """Surrounds every use of a group: one thread at a time, and work in order across streams."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def keep_until_read(self, *tensors: torch.Tensor | None) -> None:
        """Keeps tensors from another stream from being reused while this one's kernels read them."""
        for tensor in tensors:
            if tensor is not None:
                tensor.record_stream(torch.cuda.current_stream())

    def while_idle(self, wait: Callable[[], Result]) -> Result:
        """Calls `wait`, which blocks between two kernels, and leaves the cores to others meanwhile."""
        return wait()

    def is_capturing(self) -> bool:
        """Whether launches are being recorded into a CUDA graph."""
        return False

    def offsets(self, lengths: torch.Tensor) -> torch.Tensor:
        """The running sums, from the second entry on. Kernels take the first as 0, which saves a launch."""
        offsets = self.empty((lengths.numel() + 1,), torch.int64)
        torch.cumsum(lengths, 0, out=offsets[1:])
        return offsets

    @abstractmethod
    def forward(self, lookup: Any, extent: Extent, layers: int, most_bags: int, lengths: torch.Tensor | None) -> None:
        """With `lengths`, the backend makes the lookup's offsets from them."""

    @abstractmethod
    def step(self, step: Any, extent: Extent, batches: Sequence[StepBatch]) -> None: ...

    @abstractmethod
    def evict(self, items: Any) -> None: ...

    @abstractmethod
    def run(self, kernel: str, arguments: Any, count: int, dim: int | None = None) -> None:
        """Runs a kernel of cuda/item_kernels.h on `count` items. ROW kernels take the longest `dim`."""
