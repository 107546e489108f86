"""Pools pulled rows with the ordinary lookup, through an empty group that borrows each batch's rows."""

import dataclasses
from collections.abc import Sequence

import torch

from gpuemb.distributed.messages import Message
from gpuemb.distributed.owner import dims_of
from gpuemb.nn import operators
from gpuemb.nn.gradient import GradientQueue
from gpuemb.nn.module import TableModule
from gpuemb.table.borrowed import BorrowedTables, Loan
from gpuemb.table.group import TableGroup
from gpuemb.table.plan import Layout


class Cache:
    """Stands in for the module in the operators. Equal seeds give missing ids their owners' first vectors."""

    def __init__(self, module: TableModule) -> None:
        self._module, self.generation = module, module.group.generation
        # Rows arrive as floats, and quantizing them a second time would change them.
        configs = [dataclasses.replace(config, dtype=config.float_dtype) for config in module.group.configs]
        self.group = TableGroup(configs, module.device, None)
        self.group.set_replica(True)
        self.queue: GradientQueue = module.queue
        self.handle = operators.register(self)

    def layout_for(self, keys: str) -> Layout:
        return self._module.layout_for(keys, self.group)

    def borrow(self, requests: Sequence[Message], replies: Sequence[Message]) -> "Pulled":
        dims, loans = dims_of(self.group), []
        for request, reply in zip(requests, replies, strict=True):
            ids, lengths = request.ids(len(dims))
            loans.append(Loan(ids, lengths, reply.tensor("found", torch.uint8, len(ids)), *reply.rows(lengths, dims)))
        return Pulled(self, loans)


class Pulled(BorrowedTables):
    """One batch's rows. The autograd graph keeps them, and their cache, since some backward passes read rows again."""

    def __init__(self, cache: Cache, loans: Sequence[Loan]) -> None:
        super().__init__(cache.group, loans)
        self._cache = cache
