"""Which owner holds which id."""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch

from gpuemb.table import changes
from gpuemb.table.config import TableConfig
from gpuemb.table.group import TableGroup

MAX_OWNERS = 2**15 - 1
_MULTIPLIERS = (0xFF51AFD7ED558CCD - 2**64, 0xC4CEB9FE1A85EC53 - 2**64)


def owner_of(ids: torch.Tensor, owners: int) -> torch.Tensor:
    """By MurmurHash3's finalizer, so that ids with a common stride spread evenly. Snapshots depend on it."""
    for multiplier in _MULTIPLIERS:
        ids = (ids >> 33).bitwise_and_(2**31 - 1).bitwise_xor_(ids).mul_(multiplier)
    return ids.bitwise_right_shift_(32).bitwise_and_(2**32 - 1).mul_(owners).bitwise_right_shift_(32)


class Route(NamedTuple):
    """One owner's part of some ids."""

    length: int
    positions: torch.Tensor | None  # in order; None for all

    def gather(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if self.positions is None:
            target.copy_(source)
        elif source.device == target.device:
            torch.index_select(source, 0, self.positions, out=target)
        else:
            target.copy_(source[self.positions])

    def scatter(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """The reverse of `gather`, for contiguous tensors and one of several owners."""
        assert self.positions is not None
        if target.is_cpu and source.is_cpu:
            # NumPy moves whole rows. torch moves each value, on threads that then spin while shards need the cores.
            row = np.dtype((np.void, target.stride(0) * target.itemsize))
            np.frombuffer(target.numpy(), row).put(self.positions.numpy(), np.frombuffer(source.numpy(), row))
        else:
            target[self.positions] = source.to(target.device)


def route(ids: torch.Tensor, owners: int) -> list[Route]:
    """On a GPU it waits for the device."""
    if owners == 1:
        return [Route(ids.numel(), None)]
    chosen = owner_of(ids, owners)
    parts = chosen.short().argsort(stable=True).split(chosen.bincount(minlength=owners).tolist())
    return [Route(len(part), part) for part in parts]


def drop_shared_rows_of_others(group: TableGroup, index: int, owners: int) -> None:
    """The row behind unknown="shared" has id 0. A load gives it to everyone, but only that id's owner trains it."""
    if owner_of(torch.zeros(1, dtype=torch.int64), owners) != index:
        for table in changes.all_tables(group)[len(group.configs) :]:
            table.erase([0])


def share_of(config: TableConfig, index: int, owners: int) -> TableConfig:
    """The table that one owner holds. Each evicts on its own, so `max_rows` is divided between them."""
    if config.max_rows is None:
        return config
    if config.max_rows < owners:
        raise ValueError(f"max_rows of table {config.name!r} is {config.max_rows}, too few for {owners} shards")
    return dataclasses.replace(config, max_rows=(config.max_rows + index) // owners)
