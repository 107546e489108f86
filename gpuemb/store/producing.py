"""Makes bases, deltas and snapshots from a model, into any sink."""

import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gpuemb.store import trees
from gpuemb.store.chunks import WAITING_FIELDS, ChunkWriter, Piece, Sink
from gpuemb.store.codecs import WIRE_DTYPES, encode_rows
from gpuemb.store.contents import Contents, as_list, describe_optimizer
from gpuemb.store.manifest import Manifest, Version, checked_extras
from gpuemb.store.tensors import Tensors
from gpuemb.table import changes

Cursors = dict[str, changes.Cursor]
_WAITING_IN_A_PIECE = changes.CHUNK_BYTES // 20


class Position(NamedTuple):
    """Where a stream has got to. Keep it once its version is delivered, and ask for what came since."""

    version: Version
    cursors: Cursors


def mark(contents: Contents) -> Cursors:
    return {name: changes.mark(group) for name, group in contents.groups.items()}


def deletions(contents: Contents, since: Cursors) -> list[torch.Tensor] | None:
    """For each table. None if only a new base can tell."""
    found = []
    for (module, _, _), table in contents.tables.items():
        if (ids := changes.deleted_ids(table, since[module])) is None:
            return None
        found.append(ids)
    return found


def table_pieces(
    contents: Contents,
    since: Cursors | None = None,
    deleted: Sequence[torch.Tensor] = (),
    *,
    with_state: bool,
    dtype: torch.dtype | None = None,
) -> Generator[Piece, None, None]:
    for number, ((module, _, _), table) in enumerate(contents.tables.items()):
        if deleted and len(deleted[number]):
            yield from ((number, {"deleted": ids}) for ids in deleted[number].split(changes.CHUNK_BYTES // 8))
        cursor = since[module] if since else None
        for rows in changes.changed_rows(table, cursor, with_state=with_state, on_device=True):
            weights, scales = encode_rows(rows.weights, dtype or table.config.float_dtype)
            fields = rows._asdict() | {"weights": weights, "scales": scales}
            yield number, {name: part.cpu() for name, part in fields.items() if part is not None}


def _stale_ids(contents: Contents, since: Cursors | None, deleted: Sequence[torch.Tensor]) -> Iterator[Piece]:
    if since is None:
        return
    for number, ((module, _, _), table) in enumerate(contents.tables.items()):
        with table.group.session():
            changed = table.storage.read_headers(table.storage.select_rows(since[module].stamp))[0].cpu()
        if len(stale := torch.cat([deleted[number], changed])):
            yield from ((number, {"deleted": ids}) for ids in stale.split(changes.CHUNK_BYTES // 8))


def _waiting_pieces(contents: Contents) -> Iterator[Piece]:
    for number, table in enumerate(contents.tables.values()):
        if table.config.admit_after > 1:
            for parts in zip(*(part.split(_WAITING_IN_A_PIECE) for part in changes.waiting_ids(table)), strict=True):
                yield number, dict(zip(WAITING_FIELDS, parts, strict=True))


def _write_tree(writer: ChunkWriter, holds: str, value: Any) -> Any:
    tensors: Tensors = {}
    tree = trees.split(value, tensors, holds)
    writer.add_tensors(holds, tensors)
    return tree


class Producer:
    """Bases and deltas of one model or shard, without optimizer state. `dtype` is that of rows on the wire.

    It keeps no position of its own, so it can serve any number of followers. With `in_order`, the sink gets
    chunks one at a time and in the manifest's order. `ids_only` is for a cache: a base has no rows, and a
    delta lists changed rows as deleted.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        dtype: torch.dtype | None = None,
        shard: int = 0,
        shards: int = 1,
        in_order: bool = False,
        ids_only: bool = False,
    ) -> None:
        if dtype is not None and dtype not in WIRE_DTYPES:
            raise ValueError(f"dtype must be one of {list(WIRE_DTYPES)}, got {dtype!r}")
        self.contents, self._ids_only = Contents(model), ids_only
        self._dtype, self._shard, self._shards, self._in_order = dtype, shard, shards, in_order

    def produce(
        self, sink: Sink, since: Position | None, *, dense: bool = True, extras: dict[str, Any] | None = None
    ) -> tuple[Manifest, Position]:
        """A delta if one can follow `since`, else a base, which always has the dense weights.

        Other threads may train meanwhile. Then a row may be newer than the version, and is sent again next time.
        """
        contents, extras, created = self.contents, checked_extras(extras), time.time()
        with contents.locked():
            position = Position(contents.next_version(self._shard), mark(contents))
            follows = since is not None and position.version.shares_history(since.version)
            deleted = deletions(contents, since.cursors) if since and follows else None
            tables = contents.describe_tables()
        since = None if deleted is None else since
        with ChunkWriter(sink, self._shard, in_order=self._in_order) as writer:
            tree = _write_tree(writer, "dense", contents.dense_state()) if dense or not since else None
            cursors = since.cursors if since else None
            pieces: Iterator[Piece]
            if self._ids_only:
                pieces = _stale_ids(contents, cursors, deleted or ())
            else:
                pieces = table_pieces(contents, cursors, deleted or (), with_state=False, dtype=self._dtype)
            writer.add_pieces(pieces, revises=since is not None)
            manifest = Manifest(
                version=position.version,
                shards=self._shards,
                since=since.version.sequence if since else None,
                created=created,
                tables=tables,
                chunks=writer.finish(),
                dense=tree,
                extras=extras,
            )
        return manifest, position


def close_snapshot(
    writer: ChunkWriter,
    contents: Contents,
    optimizers: Any,
    extras: dict[str, Any] | None,
    shard: int,
    shards: int,
    dense: bool = True,
) -> Manifest:
    """Adds all but the rows, while nothing trains. The caller fills in `chunks` once they are written."""
    progress: Any = {name: changes.progress(group) for name, group in contents.groups.items()}
    states = [{"kind": describe_optimizer(one), "state": one.state_dict()} for one in as_list(optimizers)]
    writer.add_pieces(_waiting_pieces(contents), revises=False)
    return Manifest(
        version=contents.next_version(shard),
        shards=shards,
        since=None,
        created=time.time(),
        tables=contents.describe_tables(),
        chunks=[],
        progress=progress,
        dense=_write_tree(writer, "dense", contents.dense_state()) if dense else None,
        optimizers=_write_tree(writer, "optimizers", states) if states else None,
        extras=checked_extras(extras),
    )


def write_snapshot(
    sink: Sink,
    model: torch.nn.Module,
    optimizers: Any = (),
    *,
    extras: dict[str, Any] | None = None,
    shard: int = 0,
    shards: int = 1,
    dense: bool = True,
) -> Manifest:
    """One shard's whole state. Other threads' use of the tables waits until their rows are copied out."""
    contents, extras = Contents(model), checked_extras(extras)
    with ChunkWriter(sink, shard) as writer:
        with contents.locked():
            writer.add_pieces(table_pieces(contents, with_state=True), revises=False)
            manifest = close_snapshot(writer, contents, optimizers, extras, shard, shards, dense)
        return manifest.model_copy(update={"chunks": writer.finish()})
