"""The CPU backend: the libraries that setup.py builds, called through ctypes."""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from gpuemb.kernels import abi, host_memory
from gpuemb.kernels.backend import Backend, Download, Extent, Result, StepBatch

_RECYCLED_FROM_BYTES = 1 << 20
_NUMPY_TYPES = {torch.float32: np.float32, torch.int64: np.int64, torch.int32: np.int32}
_Callback = ctypes.CFUNCTYPE(None)
_arena = host_memory.Arena()
_recycler = host_memory.Recycler()


def instruction_set() -> str:
    """Follows torch's choice, and so its ATEN_CPU_CAPABILITY variable."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in ("avx2", "avx512") else "default"


@cache
def load_library(name: str) -> ctypes.CDLL:
    spec = find_spec(f"gpuemb.kernels._cpu_{name}")
    if spec is None:
        raise ImportError("gpuemb's CPU kernels are not built: install it with pip, or run `make install`")
    return ctypes.CDLL(spec.origin)


class CpuBackend(Backend):
    device = torch.device("cpu")
    is_asynchronous = False

    def __init__(self) -> None:
        self._library = load_library(instruction_set())
        self._lock = threading.RLock()

    def allocate(self, nbytes: int, *, on_host: bool) -> torch.Tensor:
        return torch.from_numpy(_arena.take(nbytes))

    def spare_hbm(self) -> float:
        return math.inf

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _RECYCLED_FROM_BYTES:
            return torch.empty(size=shape, dtype=dtype, device=self.device)
        return torch.from_numpy(_recycler.take(nbytes).view(_NUMPY_TYPES[dtype]).reshape(shape))

    def upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values.view(np.uint8))

    def download(self, values: torch.Tensor) -> Download:
        return Download(values, None)

    def session(self) -> AbstractContextManager[Any]:
        return self._lock

    def synchronize(self) -> None:
        """Every call has finished when it returns."""

    def while_idle(self, wait: Callable[[], Result]) -> Result:
        results: list[Result] = []
        errors: list[BaseException] = []

        def call() -> None:
            try:
                results.append(wait())
            except BaseException as error:  # ctypes would print it, and go on
                errors.append(error)

        self._library.gpuemb_wait(_Callback(call), torch.get_num_threads())
        if not results:
            raise errors.pop() if errors else KeyboardInterrupt  # which can also arrive before the `try`
        return results[0]

    def forward(self, lookup: Any, extent: Extent, layers: int, most_bags: int, lengths: torch.Tensor | None) -> None:
        self._call(
            self._library.gpuemb_forward,
            lookup,
            None if lengths is None else ctypes.c_void_p(lengths.data_ptr()),
        )

    def step(self, step: Any, extent: Extent, batches: Sequence[StepBatch]) -> None:
        array = (abi.Batch * len(batches))(*[batch.arguments for batch in batches])
        self._call(self._library.gpuemb_step, abi.CpuStep(step, ctypes.addressof(array), len(batches)))

    def evict(self, items: Any) -> None:
        self._call(self._library.gpuemb_evict, items)

    def run(self, kernel: str, arguments: Any, count: int, dim: int | None = None) -> None:
        self._call(getattr(self._library, f"gpuemb_{kernel}"), arguments, ctypes.c_int64(count))

    @staticmethod
    def _call(function: Any, arguments: Any, *more: Any) -> None:
        if not function(ctypes.byref(arguments), *more, torch.get_num_threads()):
            raise MemoryError("out of host memory for this batch's scratch space; use smaller batches")
