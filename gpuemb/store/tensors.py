"""Named tensors as safetensors bytes and back, without the copies that the safetensors package makes."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

Body = bytes | bytearray | memoryview | np.ndarray
Tensors = dict[str, torch.Tensor]
Header = dict[str, Any]
METADATA = "__metadata__"

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_ALIGNMENT = 64
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Blank(NamedTuple):
    """A flat tensor that is laid out first, and filled in afterwards."""

    dtype: torch.dtype
    length: int

    @property
    def shape(self) -> tuple[int]:
        return (self.length,)

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


def lay_out(parts: Mapping[str, torch.Tensor | Blank], metadata: dict[str, str] | None = None) -> tuple[bytes, Header]:
    """The bytes that lead a body, and what they say, with the tensors in the order in which they follow."""
    header: Header = {} if metadata is None else {METADATA: metadata}
    end = 0
    # The format allows no gaps, so this order is what keeps each tensor aligned.
    for name, part in sorted(parts.items(), key=lambda item: -math.gcd(item[1].nbytes, _ALIGNMENT)):
        if part.dtype not in _NAMES:
            raise TypeError(f"{name} has dtype {part.dtype}, which safetensors cannot hold")
        start, end = end, end + part.nbytes
        header[name] = {"dtype": _NAMES[part.dtype], "shape": list(part.shape), "data_offsets": [start, end]}
    text = _to_json(header).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text, header


def encode(tensors: Mapping[str, torch.Tensor]) -> list[memoryview]:
    """The header, then views of the CPU tensors: to be written end to end."""
    head, header = lay_out(tensors)
    filled = (tensors[name].contiguous() for name in header if tensors[name].numel())
    return [memoryview(head), *(one.as_strided([one.numel()], [1]).view(torch.uint8).numpy().data for one in filled)]


def decode(body: Body) -> Tensors:
    """Views of `body`, or of a copy if it is read-only. Raises ValueError if it is malformed."""
    return parse(np.require(np.frombuffer(body, np.uint8), requirements="W"))[1]


def parse(data: np.ndarray | torch.Tensor) -> tuple[Header, Tensors]:
    """The header and views of a body's bytes, which may be on any device."""
    length = int.from_bytes(_on_host(data[:8]), "little")
    if length > min(len(data) - 8, _MAX_HEADER_BYTES):
        raise ValueError("its header is cut short or too long")
    try:
        header = json.loads(_on_host(data[8 : 8 + length]).decode())
        return header, views(header, data[8 + length :])
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:  # RecursionError is a RuntimeError
        raise ValueError(f"its header is malformed: {error!r}") from None


def views(header: Header, data: np.ndarray | torch.Tensor) -> Tensors:
    """`data` is what follows the header."""
    return {name: _view(data, **entry) for name, entry in header.items() if name != METADATA}


def _on_host(data: np.ndarray | torch.Tensor) -> bytes:
    return (data if isinstance(data, np.ndarray) else data.numpy(force=True)).tobytes()


def _view(data: np.ndarray | torch.Tensor, dtype: str, shape: list[int], data_offsets: list[int]) -> torch.Tensor:
    (start, end), kind = data_offsets, _DTYPES[dtype]
    if not 0 <= start <= end <= len(data) or end - start != math.prod(shape) * kind.itemsize:
        raise ValueError("a tensor's shape and offsets disagree")
    if start == end:
        return torch.empty(shape, dtype=kind, device="cpu" if isinstance(data, np.ndarray) else data.device)
    part = data[start:end]
    flat = torch.frombuffer(part, dtype=kind) if isinstance(part, np.ndarray) else part.view(kind)
    if flat.data_ptr() % kind.itemsize:
        flat = flat.view(torch.uint8).clone().view(kind)
    return flat if shape == [flat.numel()] else flat.view(shape)
