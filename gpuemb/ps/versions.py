"""A shard's place in the change stream: it gives versions to followers, and may take them from a Publisher."""

import threading

import torch

from gpuemb.distributed.routing import owner_of
from gpuemb.ps.model import ShardModel
from gpuemb.store.chunks import Sink
from gpuemb.store.manifest import Manifest, Version
from gpuemb.store.producing import Position, Producer
from gpuemb.store.replica import Replica

_MOST_POSITIONS = 512


class Versions:
    def __init__(self, model: ShardModel, shard: int, shards: int, *, ids_only: bool = False) -> None:
        self._model, self._shard, self._shards, self._ids_only = model, shard, shards, ids_only
        self._positions: list[Position] = []
        self._replica: Replica | None = None
        self._lock = threading.Lock()

    @property
    def replica(self) -> Replica:
        """After a restart it knows no version, so each publisher sends a base."""
        with self._lock:  # several ranks may send their first versions at once
            self._replica = self._replica or Replica(self._model, shard_of=owner_of)
            return self._replica

    def produce(self, sink: Sink, held: Version | None, *, dense: bool, dtype: torch.dtype | None) -> Manifest:
        """What takes a follower on from the version that it holds: a delta if possible, else a base."""
        producer = Producer(self._model, dtype=dtype, shard=self._shard, shards=self._shards, ids_only=self._ids_only)
        manifest, position = producer.produce(sink, self._before(held), dense=dense, extras=self._model.extras())
        with self._lock:
            self._positions.append(position)
            if len(self._positions) > _MOST_POSITIONS:
                # A follower that was long away then gets a somewhat larger delta.
                del self._positions[1 : _MOST_POSITIONS // 2 : 2]
        return manifest

    def _before(self, held: Version | None) -> Position | None:
        with self._lock:
            usable = [
                one
                for one in self._positions
                if held and one.version.shares_history(held) and one.version.sequence <= held.sequence
            ]
        return max(usable, key=lambda one: one.version.sequence, default=None)
