"""The CUDA backend: CuPy compiles the kernels with NVRTC and launches them on torch's current stream."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import cupy
import numpy as np
import torch

from gpuemb.kernels import abi
from gpuemb.kernels.backend import Download
from gpuemb.kernels.gpu import BLOCK_THREADS, GpuBackend, Launches, by_value, unit_source
from gpuemb.kernels.sources import source_hash

COMPILE_OPTIONS = ("--std=c++17", f"-I{abi.SOURCES}")
_PORTABLE_AND_MAPPED = 3  # cudaHostAllocPortable | cudaHostAllocMapped
_GRAPH_INPUT_BYTES = 1 << 20
# Tables without a limit leave this share of what was free to activations and the dense model.
_RESERVED_SHARE = 0.3


@cache
def _module(unit: str, dim: int) -> Any:
    # The hash keeps CuPy's disk cache from serving a build of other headers.
    return cupy.RawModule(code=f"// {source_hash()}\n{unit_source(unit, dim)}", options=COMPILE_OPTIONS)


@cache
def _kernel(unit: str, dim: int, name: str, device_index: int) -> Any:
    return _module(unit, dim).get_function(f"gpuemb_{name}")


_dropped_in_capture: list[Any] = []


def _pinned_bytes(nbytes: int) -> np.ndarray:
    """torch's pinned allocator would round up to a power of two, and never give memory back."""
    memory = cupy.cuda.PinnedMemory(nbytes, _PORTABLE_AND_MAPPED)
    array = np.frombuffer(cupy.cuda.PinnedMemoryPointer(memory, 0), np.uint8, nbytes)
    weakref.finalize(array, _release, memory).atexit = False
    return array


def _release(memory: Any) -> None:
    """The collector may drop an old module during a graph's capture, and cudaFreeHost would void the capture."""
    if torch.cuda.is_current_stream_capturing():
        _dropped_in_capture.append(memory)
    else:
        _dropped_in_capture.clear()


class _StreamHandle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class _Innermost(threading.local):
    """The backend whose device and stream are current in this thread."""

    backend: "CupyBackend | None" = None


_innermost = _Innermost()


class CupyBackend(GpuBackend):
    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", index)
        self.resident_blocks = 32 * torch.cuda.get_device_properties(index).multi_processor_count
        self._reserved = _RESERVED_SHARE * self._free_bytes()
        self._lock = threading.RLock()
        self._use_stream(torch.cuda.current_stream(index))
        with torch.inference_mode(False):  # or only captures in inference mode could write to it
            self._graph_inputs = self.allocate(_GRAPH_INPUT_BYTES, on_host=True)

    def _use_stream(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        with cupy.cuda.Device(self.device.index):
            self._cupy_stream = cupy.cuda.Stream.from_external(_StreamHandle(stream.cuda_stream))

    def session(self) -> AbstractContextManager[Any]:
        return self._lock if _innermost.backend is self else self._outer_session()

    @contextmanager
    def _outer_session(self) -> Iterator[None]:
        with self._lock, torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            if stream != self._stream:
                # A capture begins with a synchronisation, and may not wait for work outside it.
                if not self.is_capturing():
                    stream.wait_stream(self._stream)
                    self.uses_several_streams = True
                self._use_stream(stream)
            outer, _innermost.backend = _innermost.backend, self
            try:
                with self._cupy_stream:
                    yield
            finally:
                _innermost.backend = outer

    def launch(self, unit: str, dim: int, launches: Launches, *arguments: Any) -> None:
        values = tuple(map(by_value, arguments))
        for kernel, grid in launches:
            _kernel(unit, dim, kernel, self.device.index)(grid, (BLOCK_THREADS,), values)

    def allocate(self, nbytes: int, *, on_host: bool) -> torch.Tensor:
        try:
            if not on_host:
                return torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
            return torch.from_numpy(_pinned_bytes(nbytes)).zero_()
        except (torch.OutOfMemoryError, cupy.cuda.runtime.CUDARuntimeError) as error:
            raise MemoryError(str(error)) from error

    def _free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def spare_hbm(self) -> float:
        return self._free_bytes() - self._reserved

    def upload(self, values: np.ndarray) -> torch.Tensor:
        source = torch.from_numpy(values.view(np.uint8))
        if not self.is_capturing():
            return source.pin_memory().to(self.device, non_blocking=True)
        # Every replay copies from here again, and nothing may be pinned during a capture.
        if len(source) > len(self._graph_inputs):
            raise RuntimeError("too many features, or too many captures, for one module's CUDA graphs")
        pinned, self._graph_inputs = self._graph_inputs.split([len(source), len(self._graph_inputs) - len(source)])
        return pinned.copy_(source).to(self.device, non_blocking=True)

    def download(self, values: torch.Tensor) -> Download:
        pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
        pinned.copy_(values, non_blocking=True)
        return Download(pinned, self._stream.record_event())

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()
