"""CupyBackend's sessions, over stand-ins for torch.cuda and CuPy. This is not a GPU run."""

from contextlib import contextmanager
from unittest.mock import MagicMock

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
