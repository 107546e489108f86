"""Checks the tensors that users pass, and brings them into the form that the kernels read."""

from typing import Any

import torch

_NARROW_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint32, torch.uint16, torch.uint8)
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def check_device(name: str, value: Any, device: torch.device) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the table is on {device}")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values. A subclass's may not, and autograd makes zeros and negations lazily."""
    return type(tensor) in _PLAIN_TENSORS and not tensor._is_zerotensor() and not tensor.is_neg()


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor
        if is_plain(tensor)
        else torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    )


def as_int64(name: str, value: Any, device: torch.device) -> torch.Tensor:
    """Contiguous int64; uint64 keeps its bit pattern."""
    check_device(name, value, device)
    if value.dtype != torch.int64:
        if value.dtype == torch.uint64:
            value = value.view(torch.int64)
        elif value.dtype in _NARROW_INTEGERS:
            value = value.long()
        else:
            raise TypeError(f"{name} must hold integers, got {value.dtype}")
    return value.contiguous()


def as_aligned_float32(values: torch.Tensor) -> torch.Tensor:
    """Contiguous fp32 that starts on a 16-byte boundary."""
    values = as_plain(values.detach()).float().contiguous()
    return values.clone() if values.data_ptr() % 16 else values
