"""The Python in a step of 26 tables, which a GPU must hide or wait for. It needs no GPU, and times none.

python -m benchmarks.host_time [--record]

`gpu_launch_code` runs the GPU backend's own code up to each launch, with tensors in host memory. So it leaves out
CuPy, the driver and torch's CUDA calls. `empty_function` is what torch charges any Python module that autograd calls.
"""

import argparse
import threading
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.contestants import Gpuemb
from benchmarks.step import random_gradient
from benchmarks.timing import compare, record
from benchmarks.workloads import Workload, make_batches
from gpuemb.kernels import devices
from gpuemb.kernels.cpu import CpuBackend
from gpuemb.kernels.gpu import GpuBackend, Launches, by_value

CPU = torch.device("cpu")


class NoLaunches(GpuBackend):
    device, resident_blocks = CPU, 4096
    allocate, spare_hbm, upload = CpuBackend.allocate, CpuBackend.spare_hbm, CpuBackend.upload
    download, synchronize = CpuBackend.download, CpuBackend.synchronize

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.packed: tuple[np.ndarray, ...] = ()

    def session(self) -> AbstractContextManager[Any]:
        return self._lock

    def launch(self, unit: str, dim: int, launches: Launches, *arguments: Any) -> None:
        self.packed = tuple(map(by_value, arguments))


class EmptyFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor) -> torch.Tensor:
        return torch.empty(1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true")
    options, workload = parser.parse_args(), Workload((10,) * 26, (16,) * 26, 1)
    batches, gradient = make_batches(workload, 1), random_gradient(workload, CPU)
    on_cpu = Gpuemb(workload, batches, gradient)
    with patch.object(devices, "open_backend", lambda _: NoLaunches()):
        for_gpu = Gpuemb(workload, batches, gradient, full=False)
    # As JaggedBatch.to() leaves it.
    for_gpu.inputs = [batch._map(lambda tensor: tensor) for batch in for_gpu.inputs]
    weight, one = torch.zeros(1, requires_grad=True), torch.ones(1)

    def empty_function(_: int) -> None:
        EmptyFunction.apply(weight).backward(one)
        weight.grad = None

    calls = {"cpu": lambda _: on_cpu.step(0), "gpu_launch_code": lambda _: for_gpu.step(0)}
    times = compare({**calls, "empty_function": empty_function}, 2000, CPU)
    for name, result in times.items():
        print(f"{name}: " + "{:.0f} µs ({:.0f} to {:.0f})".format(*(1000 * ms for ms in result.values())))
    if options.record:
        record("host_time", times, CPU)


if __name__ == "__main__":
    main()
