"""A version's tensors, packed into checksummed chunks and read back."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import xxhash

from gpuemb.store import tensors as safetensors
from gpuemb.store import trees
from gpuemb.store.codecs import WIRE_DTYPES
from gpuemb.store.manifest import Chunk, DamageError, Manifest
from gpuemb.store.tensors import Body, Tensors
from gpuemb.table.changes import CHUNK_BYTES
from gpuemb.table.group import RULES

# Takes a chunk's file name, and its bytes in pieces. Several threads may call it at once.
Sink = Callable[[str, Sequence[memoryview]], None]
# A table's number in the manifest, and some of its fields.
Piece = tuple[int, Tensors]

ROW_FIELDS = ("ids", "weights", "scales", "state", "touched")
WAITING_FIELDS = ("waiting_ids", "waiting_counts", "waiting_seen")
_THREADS = 4
# Readers share the cores with the kernels that take their rows.
_READERS = 2 if (os.cpu_count() or 1) > 2 else 1
_MOST_KEPT_BYTES = 4 * CHUNK_BYTES


class Bytes:
    """A sink that keeps chunks in memory."""

    def __init__(self) -> None:
        self._by_file: dict[str, bytes] = {}

    def __call__(self, file: str, views: Sequence[memoryview]) -> None:
        self._by_file[file] = b"".join(views)

    @property
    def bodies(self) -> list[bytes]:
        """In the manifest's order."""
        return [body for _, body in sorted(self._by_file.items())]


class ChunkWriter:
    """Packs tensors into chunks, which other threads checksum and hand to the sink while the next is filled."""

    def __init__(self, sink: Sink, shard: int, *, in_order: bool = False) -> None:
        self._sink, self._shard = sink, shard
        self._pool = ThreadPoolExecutor(1 if in_order else _THREADS, "gpuemb-write")
        self._written: list[Future[Chunk]] = []
        self._running: deque[Future[Chunk]] = deque()
        self._tensors: Tensors = {}
        self._size = 0
        self._kind: tuple[Any, bool] = "tables", False
        self.most_running = _THREADS  # bounds the memory that unwritten chunks take

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def add_pieces(self, pieces: Iterable[Piece], *, revises: bool) -> int:
        """Returns their bytes. Pieces of a later call never share a chunk with these, so they apply later."""
        try:
            size = sum(
                self._add({f"{number}/{name}": part for name, part in fields.items()}, ("tables", revises))
                for number, fields in pieces
            )
        finally:
            # A scan takes its table's lock as it ends, so the garbage collector must not end it, on some other thread.
            if isinstance(pieces, Generator):
                pieces.close()
        self._flush()
        return size

    def add_tensors(self, holds: str, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            self._add({name: tensor}, (holds, False))
        self._flush()

    def finish(self) -> list[Chunk]:
        return [future.result() for future in self._written]

    def _add(self, tensors: Tensors, kind: tuple[str, bool]) -> int:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._size + size > CHUNK_BYTES or not self._tensors.keys().isdisjoint(tensors):
            self._flush()
        self._tensors |= tensors
        self._size, self._kind = self._size + size, kind
        if self._size > CHUNK_BYTES // 2:
            self._flush()
        return size

    def _flush(self) -> None:
        if not self._tensors:
            return
        file = f"{self._shard}-{len(self._written):08d}.safetensors"
        self._written.append(self._pool.submit(self._write, file, self._tensors, *self._kind))
        self._running.append(self._written[-1])
        self._tensors, self._size = {}, 0
        while len(self._running) > self.most_running:
            self._running.popleft().result()

    def _write(self, file: str, tensors: Tensors, holds: Any, revises: bool) -> Chunk:
        views, checksum = safetensors.encode(tensors), xxhash.xxh3_128()
        for view in views:
            checksum.update(view)
        self._sink(file, views)
        return Chunk(file=file, size=sum(map(len, views)), xxh3=checksum.hexdigest(), holds=holds, revises=revises)


@dataclass
class Update:
    """A manifest, and a way to fetch its chunks. `name` is for messages."""

    manifest: Manifest
    fetch: Callable[[Chunk], Body]
    name: str = "the update"
    _kept: dict[str, Tensors] = field(default_factory=dict)

    @classmethod
    def from_bodies(cls, manifest: Manifest, bodies: Sequence[Body]) -> Self:
        name = f"version {manifest.version}"
        if len(bodies) != len(manifest.chunks):
            raise DamageError(f"{name} has {len(manifest.chunks)} chunks, but {len(bodies)} came")
        by_file = {chunk.file: body for chunk, body in zip(manifest.chunks, bodies, strict=True)}
        return cls(manifest, lambda chunk: by_file[chunk.file], name)

    def verify(self) -> None:
        """Checks every chunk. A small version is then kept in memory; a large one is fetched again when used."""
        chunks = self.manifest.chunks
        for chunk, tensors in zip(chunks, self._read_ahead(chunks), strict=True):
            if self.manifest.size <= _MOST_KEPT_BYTES:
                self._kept[chunk.file] = tensors

    def pieces(self, *, backwards: bool = False) -> Iterator[tuple[Chunk, int, Tensors]]:
        """A piece's deletions apply first, then its rows, then its waiting ids."""
        chunks = [chunk for chunk in self.manifest.chunks if chunk.holds == "tables"][:: -1 if backwards else 1]
        for chunk, tensors in zip(chunks, self._read_ahead(chunks), strict=True):
            for number, fields in _by_table(tensors).items():
                yield chunk, number, fields

    def tensors(self, holds: str) -> Tensors:
        chunks = [chunk for chunk in self.manifest.chunks if chunk.holds == holds]
        return {name: tensor for tensors in self._read_ahead(chunks) for name, tensor in tensors.items()}

    def tree(self, holds: str) -> Any:
        """The dense weights, or the optimizers."""
        tensors = self.tensors(holds)
        try:
            return trees.join(getattr(self.manifest, holds), tensors)
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise DamageError(f"{self.name} describes its {holds} wrongly: {error!r}") from None

    def _read_ahead(self, chunks: Sequence[Chunk]) -> Iterator[Tensors]:
        if len(chunks) < 2 or self._kept.keys() >= {chunk.file for chunk in chunks}:
            yield from map(self._read, chunks)
            return
        with ThreadPoolExecutor(_READERS, "gpuemb-read") as pool:
            running: deque[Future[Tensors]] = deque()
            for chunk in chunks:
                running.append(pool.submit(self._read, chunk))
                if len(running) > _READERS:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def _read(self, chunk: Chunk) -> Tensors:
        if chunk.file in self._kept:
            return self._kept[chunk.file]
        name = f"{self.name}/{chunk.file}"
        try:
            body = self.fetch(chunk)
        except FileNotFoundError:
            raise DamageError(f"{name} is missing") from None
        if len(body) != chunk.size:
            raise DamageError(f"{name} is truncated or damaged: it has {len(body):,} bytes, not {chunk.size:,}")
        if xxhash.xxh3_128_hexdigest(body) != chunk.xxh3:  # type: ignore[arg-type]
            raise DamageError(f"{name} is damaged: its checksum does not match")
        try:
            tensors = safetensors.decode(body)
            if chunk.holds == "tables":
                for number, fields in _by_table(tensors).items():
                    _check_fields(self.manifest, number, fields)
        except ValueError as error:
            raise DamageError(f"{name} is malformed: {error}") from None
        return tensors


def _by_table(tensors: Tensors) -> dict[int, Tensors]:
    tables: dict[int, Tensors] = {}
    for name, tensor in tensors.items():
        number, _, part = name.partition("/")
        tables.setdefault(int(number), {})[part] = tensor
    return tables


def _check_fields(manifest: Manifest, number: int, fields: Tensors) -> None:
    """A checksum shows only that this is what the writer wrote. Kernels need more than that."""
    if not 0 <= number < len(manifest.tables):
        raise ValueError(f"the manifest has no table {number}")
    table = manifest.tables[number]
    _, per_column, per_row = RULES[(manifest.progress and manifest.progress[table.module].rule) or "sgd"]
    deleted, rows, waiting = (fields[key].numel() if key in fields else 0 for key in ("deleted", "ids", "waiting_ids"))
    expected: dict[str, tuple[tuple[int, ...], Sequence[torch.dtype]]] = {
        "deleted": ((deleted,), [torch.int64]),
        "ids": ((rows,), [torch.int64]),
        "weights": ((rows, table.dim), WIRE_DTYPES),
        "scales": ((rows,), [torch.float32]),
        "state": ((rows, per_column * table.dim + per_row), [torch.float32]),
        "touched": ((rows,), [torch.int64]),
        "waiting_ids": ((waiting,), [torch.int64]),
        "waiting_counts": ((waiting,), [torch.int32]),
        "waiting_seen": ((waiting,), [torch.int64]),
    }
    for name, part in fields.items():
        if name not in expected or part.shape != expected[name][0] or part.dtype not in expected[name][1]:
            raise ValueError(f"{name!r} of {table.label} cannot be {part.dtype} {list(part.shape)}")
    is_int8 = "weights" in fields and fields["weights"].dtype == torch.int8
    has_all_waiting = len({name in fields for name in WAITING_FIELDS}) == 1
    if ("ids" in fields) != ("weights" in fields) or is_int8 != ("scales" in fields) or not has_all_waiting:
        raise ValueError(f"{table.label} lacks a field that goes with {sorted(fields)}")
