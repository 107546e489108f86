import ctypes
import math
import mmap
import random
import threading
from contextlib import contextmanager

import numpy as np
import torch

from gpuemb.kernels import abi
from gpuemb.kernels.backend import Download
from gpuemb.kernels.gpu import BLOCK_THREADS, GpuBackend
from tests.emulator.build import emulated_library

OUTCOMES = {1: "deadlock", 2: "wrong grid or arguments"}
libc = ctypes.CDLL(None)


def guarded(nbytes, alignment, fill):
    """Bytes that end just before a page that faults, so that an overrun crashes the test."""
    padded = -(-nbytes // alignment) * alignment
    usable = -(-padded // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
    assert libc.mprotect(ctypes.c_void_p(pages.ctypes.data + usable), mmap.PAGESIZE, 0) == 0
    data = pages[usable - padded :][:nbytes]
    if fill:
        data[:] = fill
    return data


class EmulatorBackend(GpuBackend):
    device = torch.device("cpu")
    resident_blocks = 3
    specialised_dims = (16, 128)
    sources = abi.SOURCES
    seed = 0
    free_hbm = math.inf

    def __init__(self):
        self.random = random.Random(self.seed)
        self.lock = threading.RLock()
        self.launches = []  # kernel names, and "zeros" for memsets
        self.syncs = 0
        self.graph = None

    def launch(self, unit, dim, launches, *arguments):
        for kernel, grid in launches:
            self.launch_one(dim, kernel, grid, arguments)

    def launch_one(self, dim, kernel, grid, arguments):
        arguments = [type(argument).from_buffer_copy(argument) for argument in arguments]
        function = getattr(emulated_library(self.sources, dim), f"launch_gpuemb_{kernel}")
        count = len(arguments)
        pointers = (ctypes.c_void_p * count)(*map(ctypes.addressof, arguments))
        sizes = (ctypes.c_size_t * count)(*map(ctypes.sizeof, arguments))

        def run(_kept_alive=arguments):
            seed = ctypes.c_uint64(self.random.getrandbits(64))
            outcome = function(*grid, BLOCK_THREADS, seed, pointers, sizes, ctypes.c_size_t(count))
            assert outcome == 0, f"{kernel}: {OUTCOMES[outcome]}"

        self.enqueue(kernel, run)

    def enqueue(self, name, run):
        self.launches.append(name)
        if self.graph is None:
            run()
        else:
            self.graph.append(run)

    @contextmanager
    def capture(self):
        """Records launches without running them, as a CUDA graph does, and yields the function that replays them."""
        self.graph = graph = []
        try:
            yield lambda: [run() for run in graph]
        finally:
            self.graph = None

    def is_capturing(self):
        return self.graph is not None

    def held_by_graph(self, tensor):
        if self.graph is not None:
            self.graph.append(lambda: tensor)
        return tensor

    def allocate(self, nbytes, *, on_host):
        assert self.graph is None
        return torch.from_numpy(guarded(nbytes, 128, 0) if nbytes > 4096 or not on_host else np.zeros(nbytes, np.uint8))

    def empty(self, shape, dtype):
        """Filled with bytes that are a NaN as a float, and wild as a pointer or an index."""
        data = guarded(math.prod(shape) * dtype.itemsize, 16, 0xFF - (dtype != torch.float32) * 0x84)
        return self.held_by_graph(torch.from_numpy(data.view(torch.empty(0, dtype=dtype).numpy().dtype).reshape(shape)))

    def zeros(self, count, dtype):
        tensor = self.empty((count,), dtype)
        self.enqueue("zeros", lambda: tensor.numpy().fill(0))
        return tensor

    def offsets(self, lengths):
        self.launches.append("cumsum")
        offsets = super().offsets(lengths)
        if self.graph is not None:
            self.graph.append(lambda: torch.cumsum(lengths, 0, out=offsets[1:]))
        return offsets

    def spare_hbm(self):
        return self.free_hbm

    def upload(self, values):
        return self.held_by_graph(torch.from_numpy(values.view(np.uint8).copy()))

    def download(self, values):
        assert self.graph is None
        return LaggingDownload(self, values.clone())

    def session(self):
        return self.lock

    def synchronize(self):
        assert self.graph is None
        self.syncs += 1


class LaggingDownload(Download):
    """The device is often still busy when the host asks. Waiting for its very latest work is a host sync."""

    def __init__(self, backend, values):
        super().__init__(values, None)
        self.backend, self.launches, self.has_arrived = backend, len(backend.launches), False

    def is_ready(self):
        self.has_arrived |= self.backend.random.random() < 0.3
        return self.has_arrived

    def wait(self):
        self.backend.syncs += not self.has_arrived and self.launches == len(self.backend.launches)
        return super().wait()
