"""What all of a group's tables share on the device: descriptors, counters and the fault word."""

import ctypes
from typing import Any

import numpy as np
import torch

from gpuemb.kernels import abi
from gpuemb.kernels.backend import Backend
from gpuemb.table.memory import Buffer, Memory

COUNTERS = np.dtype(abi.Counters)
_FAULTS = {
    abi.kNotRefreshed: (RuntimeError, "call gpuemb.refresh(model, optimizer) before each replay of a CUDA graph"),
    abi.kBadOffsets: (
        ValueError,
        "offsets must start at 0, never decrease, and stay within the ids; "
        "lengths must not be negative, and must add up to the number of ids",
    ),
    abi.kNoRoom: (
        RuntimeError,
        "a batch held more ids for a table than its length_per_key said, so some new ids got no row",
    ),
}


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Context:
    @torch.inference_mode(False)
    def __init__(self, backend: Backend, memory: Memory, table_count: int) -> None:
        self.backend = backend
        self.descriptors = (abi.Table * table_count)()
        self._device_descriptors = memory.take(ctypes.sizeof(self.descriptors))
        self._counters = memory.take(COUNTERS.itemsize * table_count)
        self.counters = self._counters.bytes.view(torch.int64).view(table_count, -1)
        self._fault_bytes = backend.allocate(4, on_host=True)
        self._fault = ctypes.c_uint32.from_address(self._fault_bytes.data_ptr())
        self.group = abi.Group(self._device_descriptors.address, self._fault_bytes.data_ptr())
        self.group.table_count = table_count
        self.moment = self.group.moment
        self.candidates: Buffer | None = None
        self.zero = torch.zeros(1, dtype=torch.float32, device=backend.device)

    def reset(self) -> None:
        self.counters.zero_()
        if self.candidates:
            self.candidates.bytes.zero_()
        self.group.moment, self.group.candidates = abi.Moment(), 0
        ctypes.memset(self.descriptors, 0, ctypes.sizeof(self.descriptors))
        for index, descriptor in enumerate(self.descriptors):
            descriptor.counters = self._counters.address + index * COUNTERS.itemsize

    def send_descriptor(self, index: int) -> None:
        size = ctypes.sizeof(abi.Table)
        descriptor = torch.from_numpy(np.frombuffer(self.descriptors[index], np.uint8))
        self._device_descriptors.bytes[index * size : (index + 1) * size] = descriptor

    def counter(self, index: int, name: str) -> torch.Tensor:
        """A view of one counter on the device."""
        return self.counters[index, getattr(abi.Counters, name).offset // 8]

    def read_counters(self) -> np.ndarray:
        """A record for each table. Waits for the device."""
        return self.backend.download(self.counters).wait().view(COUNTERS)[:, 0]

    def run(self, kernel: str, count: int, dim: int | None = None, **fields: Any) -> None:
        """Runs an item kernel. `fields` are those of `abi.Items`, as numbers, tensors or None."""
        if count:
            values = {name: value if isinstance(value, int) else address(value) for name, value in fields.items()}
            self.backend.run(kernel, abi.Items(self.group, **values), count, dim)

    def raise_fault(self) -> None:
        """Raises what a kernel has reported, once."""
        if fault := self._fault.value:
            self.backend.synchronize()
            self._fault.value = abi.kNoFault
            kind, message = _FAULTS[fault]
            raise kind(f"in an earlier call: {message}" if self.backend.is_asynchronous else message)
