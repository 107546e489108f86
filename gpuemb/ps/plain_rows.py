"""The bodies of the Rows call, behind `table.read`. Describing them as safetensors took a sixth of the call's time.

A request is the table's number, the number of ids, the ids, and the module's name. Its reply is the rows, as fp32.
"""

import struct

import torch

from gpuemb.distributed.messages import address_of, in_bytes, values_in
from gpuemb.table.table import Table

_HEAD = struct.Struct("<iI")
_ID_BYTES, _FLOAT_BYTES = 8, 4


def request(module: str, table: int, ids: torch.Tensor) -> bytes:
    values = ids.numpy(force=True)
    return b"".join([_HEAD.pack(table, len(values)), values.data, module.encode(errors="surrogatepass")])


def parse_request(body: bytes) -> tuple[str, int, torch.Tensor]:
    """The ids are a view of the body."""
    if len(body) < _HEAD.size:
        raise ValueError("a request for rows must start with a table's number and a number of ids")
    table, count = _HEAD.unpack_from(body)
    ids = values_in(body, torch.int64, count, _HEAD.size)
    return body[_HEAD.size + _ID_BYTES * count :].decode(errors="surrogatepass"), table, ids


def reply(table: Table, ids: torch.Tensor) -> bytes:
    body = in_bytes(_FLOAT_BYTES * table.dim * ids.numel())
    table.read_into(ids, address_of(body))
    return body


def parse_reply(body: bytes, count: int, dim: int) -> torch.Tensor:
    if len(body) != _FLOAT_BYTES * count * dim:
        raise ValueError(f"a reply of {len(body):,} bytes is not {count:,} rows of dim {dim}")
    return values_in(body, torch.float32, count * dim).view(count, dim)
