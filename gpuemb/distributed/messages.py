"""Requests and replies: a JSON header and flat tensors, laid out as safetensors.

Rows are written straight into the body that is sent, and read where they arrive.
"""

import ctypes
import json
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuemb.store.tensors import METADATA, Blank, lay_out, parse, views

Body = bytes | torch.Tensor
# Makes a body of some length: bytes for gRPC, a uint8 tensor on any device for torch.distributed.
Allocate = Callable[[int], Body]
MOST_BYTES = 1 << 30  # as gRPC is set up

_ALIGNMENT = 16  # of each matrix, as kernels need
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyBytes_AsString", ctypes.pythonapi))
_Memory = ctypes.c_char * (1 << 31)  # one type for all lengths, because ctypes is slow to make them


class Message(NamedTuple):
    header: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    body: Body

    def field(self, name: str, kind: Any) -> Any:
        if not isinstance(value := self.header.get(name), kind):
            raise ValueError(f"the message has no valid {name!r}")
        return value

    def tensor(self, name: str, dtype: torch.dtype, length: int) -> torch.Tensor:
        tensor = self.tensors.get(name)
        if tensor is None or tensor.dtype != dtype or tensor.shape != (length,):
            raise ValueError(f"the message must hold {name!r}, as {length:,} values of {dtype}")
        return tensor

    def ids(self, tables: int) -> tuple[torch.Tensor, list[int]]:
        """Those of all tables end to end, and how many each has."""
        lengths = self.field("lengths", list)
        if len(lengths) != tables or not all(type(length) is int and length >= 0 for length in lengths):
            raise ValueError(f"the message must give the number of ids of each of {tables:,} tables")
        return self.tensor("ids", torch.int64, sum(lengths)), lengths

    def rows(self, lengths: Sequence[int], dims: Sequence[int], name: str = "rows") -> tuple[torch.Tensor, list[int]]:
        """The tables' matrices as one flat tensor, and where each starts in it."""
        *starts, end = _matrix_starts(lengths, dims)
        flat = self.tensor(name, torch.float32, end)
        if flat.data_ptr() % _ALIGNMENT:
            raise ValueError(f"the message's {name!r} must start on a multiple of {_ALIGNMENT} bytes")
        return flat, starts

    def blank_rows(
        self, lengths: Sequence[int], dims: Sequence[int], name: str = "rows"
    ) -> tuple[torch.Tensor, list[int]]:
        """`rows` for the sender. The gaps between matrices are zeroed, or they would leak its memory."""
        flat, starts = self.rows(lengths, dims, name)
        for start, size in zip(starts, map(operator.mul, lengths, dims), strict=True):
            if size % 4:
                flat[start + size : start + size + -size % 4] = 0
        return flat, starts

    def matrices(self, lengths: Sequence[int], dims: Sequence[int], name: str = "rows") -> list[torch.Tensor]:
        """[length, dim] for each table."""
        return _matrices(*self.rows(lengths, dims, name), lengths, dims)

    def blank_matrices(self, lengths: Sequence[int], dims: Sequence[int], name: str = "rows") -> list[torch.Tensor]:
        return _matrices(*self.blank_rows(lengths, dims, name), lengths, dims)


def _matrices(flat: torch.Tensor, starts: list[int], lengths: Sequence[int], dims: Sequence[int]) -> list[torch.Tensor]:
    first, parts = flat.storage_offset(), zip(lengths, dims, starts, strict=True)
    return [flat.as_strided((length, dim), (dim, 1), first + start) for length, dim, start in parts]


def _matrix_starts(lengths: Sequence[int], dims: Sequence[int]) -> list[int]:
    """In floats, and then the end of the last."""
    return list(accumulate([size + 3 & -4 for size in map(operator.mul, lengths, dims)], initial=0))


def blank_rows(lengths: Sequence[int], dims: Sequence[int]) -> Blank:
    return Blank(torch.float32, _matrix_starts(lengths, dims)[-1])


def _writable(body: bytes) -> Any:
    """A buffer that starts with the body, keeps it alive, and goes on past its end."""
    memory: Any = _Memory.from_address(address_of(body))
    memory.body = body
    return memory


def memory_of(body: bytes) -> np.ndarray:
    return np.frombuffer(_writable(body), np.uint8, len(body))


def values_in(body: bytes, dtype: torch.dtype, count: int, offset: int = 0) -> torch.Tensor:
    """A view of part of the body."""
    if offset + count * dtype.itemsize > len(body):
        raise ValueError(f"a message of {len(body):,} bytes cannot hold {count:,} values of {dtype}")
    if not count:  # which frombuffer refuses
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(_writable(body), dtype=dtype, count=count, offset=offset)


def in_bytes(length: int) -> bytes:
    """gRPC takes only bytes. Python lets their maker fill them before anyone else sees them."""
    if length > MOST_BYTES:
        raise ValueError(
            f"a message to or from a shard holds at most {MOST_BYTES:,} bytes, not {length:,}: use less at once"
        )
    return _new_bytes(None, length)


def in_bytes_of(message: Message) -> Message:
    """The message itself, or a copy if it was made on a device."""
    if isinstance(message.body, bytes):
        return message
    body = in_bytes(len(message.body))
    torch.from_numpy(memory_of(body)).copy_(message.body)
    return unpack(body)


def pack(allocate: Allocate, header: dict[str, Any], **parts: torch.Tensor | Blank) -> Message:
    """The body's length is a multiple of 16, so bodies can lie end to end."""
    blanks = {name: one if isinstance(one, Blank) else Blank(one.dtype, one.numel()) for name, one in parts.items()}
    size = sum(blank.nbytes for blank in blanks.values())
    if gap := -size % _ALIGNMENT:
        blanks["gap"] = Blank(torch.uint8, gap)
    head, layout = lay_out(blanks, {"header": json.dumps(header)})
    body = allocate(len(head) + size + gap)
    memory: Any = memory_of(body) if isinstance(body, bytes) else body
    leading = np.frombuffer(bytearray(head), np.uint8)
    memory[: len(head)] = leading if isinstance(body, bytes) else torch.from_numpy(leading)
    tensors = views(layout, memory[len(head) :])
    if gap:
        tensors.pop("gap").zero_()
    for name, part in parts.items():
        if isinstance(part, torch.Tensor):
            tensors[name].copy_(part.reshape(-1))
    return Message(header, tensors, body)


def unpack(body: Body) -> Message:
    """The tensors are views of the body."""
    try:
        layout, tensors = parse(memory_of(body) if isinstance(body, bytes) else body)
        tensors.pop("gap", None)
        return Message({**json.loads(layout[METADATA]["header"])}, tensors, body)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"the message is malformed, or is not gpuemb's: {error}") from None
