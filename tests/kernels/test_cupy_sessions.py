"""CupyBackend's sessions and pinned memory, over stand-ins for torch.cuda and CuPy. This is not a GPU run."""

import weakref
from contextlib import contextmanager
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from gpuemb.kernels import cupy_backend


def test_a_session_within_another_gpus_returns_to_its_own(monkeypatch):
    """Saving a model holds all its modules' sessions, and then uses each module."""
    current = []

    @contextmanager
    def on_device(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(cupy_backend, "cupy", MagicMock())
    monkeypatch.setattr(cupy_backend, "torch", MagicMock(device=torch.device, cuda=MagicMock(device=on_device)))
    monkeypatch.setattr(cupy_backend.CupyBackend, "allocate", MagicMock())
    first, second = (cupy_backend.CupyBackend(torch.device("cuda", index)) for index in range(2))
    with first.session(), second.session():
        with first.session():
            assert current[-1] == 0
        with second.session():
            assert current == [0, 1]
    with second.session():
        assert current == [1]


@pytest.fixture
def pinned(monkeypatch):
    """The pinned allocations that have not been freed, by their addresses."""
    alive = weakref.WeakValueDictionary()

    def pin(nbytes, flags):
        memory = np.ones(nbytes, np.uint8)
        alive[memory.ctypes.data] = memory
        return memory

    cuda = MagicMock(PinnedMemory=pin, PinnedMemoryPointer=lambda memory, offset: memory.data)
    monkeypatch.setattr(cupy_backend, "cupy", MagicMock(cuda=cuda))
    for name in ("get_device_properties", "current_stream", "memory_reserved", "memory_allocated", "mem_get_info"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return alive


def test_pinned_memory_is_never_freed_during_a_capture(pinned, monkeypatch):
    backend = cupy_backend.CupyBackend(torch.device("cuda", 0))
    early, late = (backend.allocate(64, on_host=True)[:8] for _ in range(2))
    assert len(pinned) == 3
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        del backend, early
    assert len(pinned) == 3
    del late
    assert not pinned


def test_a_backend_made_in_inference_mode_captures_outside_it(pinned):
    with torch.inference_mode():
        backend = cupy_backend.CupyBackend(torch.device("cuda", 0))
    backend.device = torch.device("cpu")
    backend.is_capturing = lambda: True
    first, second = (backend.upload(np.arange(3) + start) for start in (0, 5))
    assert [one.view(torch.int64).tolist() for one in (first, second)] == [[0, 1, 2], [5, 6, 7]]
    assert first.data_ptr() in pinned
