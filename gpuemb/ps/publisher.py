"""Pushes the changes of a model that keeps its own tables to parameter servers."""

import itertools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, Self

import torch

from gpuemb.distributed.ranks import RankWorker
from gpuemb.distributed.routing import route
from gpuemb.ps.bodies import Spool
from gpuemb.ps.tier import TIMEOUT, Tier
from gpuemb.ps.transfer import NOTHING_TO_PUBLISH
from gpuemb.ps.transfer import TIMEOUT as BASE_TIMEOUT
from gpuemb.rpc.security import Credentials
from gpuemb.store.applying import by_kind, select
from gpuemb.store.chunks import ChunkWriter, Piece, Update
from gpuemb.store.contents import Contents
from gpuemb.store.manifest import Manifest, Version, checked_extras
from gpuemb.store.producing import Position, Producer
from gpuemb.table.units import parse_duration

_MOST_BYTES_IN_MEMORY = 256 << 20
_MOST_UPLOADS = 16


class Publisher:
    """`gpuemb.Publisher`, with shards in place of a directory. Each gets the rows and deletions of its own ids.

    A shard that restarted gets a base at the next publish. Each rank of a sharded model publishes its own rows.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        addresses: str | Sequence[str],
        *,
        dtype: torch.dtype | None = None,
        dense_every: float | timedelta | None = None,
        extras: dict[str, Any] | None = None,
        credentials: Credentials | None = None,
        timeout: float | timedelta = TIMEOUT,
    ) -> None:
        contents = Contents(model)
        remote = contents.remote
        if remote is not None and not isinstance(remote, RankWorker):
            raise ValueError(NOTHING_TO_PUBLISH)
        self._rank, ranks = (0, 1) if remote is None else (remote.rank, remote.owners)
        self._producer = Producer(model, dtype=dtype, shard=self._rank, shards=ranks)
        self._dense_every = parse_duration("dense_every", dense_every) if dense_every else 0.0
        self._dense_due = 0.0
        self._position: Position | None = None
        self._publishing = threading.Lock()
        self.extras = checked_extras(extras)
        self.tier = Tier(addresses, credentials, parse_duration("timeout", timeout))
        try:
            self.tier.join(contents.modules, is_published=True, extras=self.extras)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.tier.close()

    def publish(self, *, dense: bool | None = None) -> Version:
        """`dense` overrides the schedule of dense weights. After a failure, the next call sends all that is owed."""
        with self._publishing:
            now = time.monotonic()
            with_dense = (now >= self._dense_due if dense is None else dense) and not self._rank
            position, behind = self._send(self._position, range(len(self.tier)), with_dense)
            if behind:
                # The next delta follows the earlier position, and so suits the shards on either version.
                self._send(None, behind, with_dense)
            self._position = position
            if with_dense:
                self._dense_due = now + self._dense_every
            return position.version

    def snapshot(self) -> None:
        """Returns when every shard has saved what it holds to its own directory."""
        self.tier.ask("Save", timeout=BASE_TIMEOUT)

    def _send(self, since: Position | None, shards: Sequence[int], dense: bool) -> tuple[Position, list[int]]:
        """Returns the new position, and the shards that need a base."""
        with ExitStack() as stack, ThreadPoolExecutor(_MOST_UPLOADS, "gpuemb-publish") as pool:
            spool = stack.enter_context(Spool())
            manifest, position = self._producer.produce(spool, since, dense=dense, extras=self.extras)
            spools = {shard: stack.enter_context(Spool(_MOST_BYTES_IN_MEMORY // len(shards))) for shard in shards}
            parts = self._split(spool.update(manifest), spools)
            timeout = BASE_TIMEOUT if manifest.size > _MOST_BYTES_IN_MEMORY else None

            def needs_base(shard: int) -> bool:
                reply = self.tier.upload(shard, "Apply", spools[shard].update(parts[shard]), timeout)
                return bool(reply.header["needs_base"])

            # A base's dense weights make servers ready, so shard 0 gets them once the others have their rows.
            rounds = [shards[1:], shards[:1]] if since is None else [shards]
            behind = (itertools.compress(some, list(pool.map(needs_base, some))) for some in rounds)
            return position, sorted(itertools.chain.from_iterable(behind))

    def _split(self, whole: Update, spools: dict[int, Spool]) -> dict[int, Manifest]:
        manifest = whole.manifest
        dense = None if self._rank else manifest.dense
        with ExitStack() as stack:
            writers = {
                shard: stack.enter_context(ChunkWriter(spool, shard, in_order=True)) for shard, spool in spools.items()
            }
            if dense is not None and 0 in writers:
                writers[0].add_tensors("dense", whole.tensors("dense"))
            for chunk, pieces in itertools.groupby(whole.pieces(), lambda piece: piece[0]):
                shares = self._by_shard([(number, fields) for _, number, fields in pieces])
                for shard, writer in writers.items():
                    writer.add_pieces(shares[shard], revises=chunk.revises)
            return {
                shard: manifest.model_copy(update={"chunks": writer.finish(), "dense": None if shard else dense})
                for shard, writer in writers.items()
            }

    def _by_shard(self, pieces: Sequence[Piece]) -> list[list[Piece]]:
        shares: list[list[Piece]] = [[] for _ in range(len(self.tier))]
        for number, fields in pieces:
            for ids, parts in by_kind(fields):
                for share, path in zip(shares, route(ids, len(shares)), strict=True):
                    if path.length:
                        share.append((number, parts if path.positions is None else select(parts, path.positions)))
        return shares
