"""The bodies of the Rows call, behind `table.read`. Describing them as safetensors took a sixth of the call's time.

A request is a line of JSON, [module, table], and then the ids. Its reply is their rows, as fp32.
"""

import json

import numpy as np
import torch

from gpuemb.distributed.messages import in_bytes, memory_of
from gpuemb.table.table import Table

_LONGEST_LINE = 1 << 20


def request(module: str, table: int, ids: torch.Tensor) -> bytes:
    return b"".join([json.dumps([module, table]).encode(), b"\n", ids.cpu().numpy().data])


def parse_request(body: bytes) -> tuple[str, int, torch.Tensor]:
    end = body.find(b"\n", 0, _LONGEST_LINE) + 1
    try:
        match json.loads(body[:end].decode()):
            case [str(module), int(table)]:
                return module, table, torch.from_numpy(np.frombuffer(body, np.int64, offset=end).copy())
    except RecursionError:
        pass
    raise ValueError("a request for rows must start with a line that names a module and a table's number")


def reply(table: Table, ids: torch.Tensor) -> bytes:
    body = in_bytes(4 * table.dim * ids.numel())
    table.read_into(ids, memory_of(body).ctypes.data)
    return body


def parse_reply(body: bytes, count: int, dim: int) -> torch.Tensor:
    return torch.from_numpy(memory_of(body).view(np.float32).reshape(count, dim))
