"""Snapshots on a schedule, written while training goes on."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from typing import Any, NamedTuple, Self

import torch

from gpuemb.store.chunks import ChunkWriter, Piece
from gpuemb.store.contents import Contents, as_list
from gpuemb.store.files import Location
from gpuemb.store.manifest import Manifest, Version
from gpuemb.store.producing import Cursors, close_snapshot, deletions, mark, table_pieces
from gpuemb.store.snapshots import SnapshotWriter
from gpuemb.table.changes import CHUNK_BYTES
from gpuemb.table.units import parse_duration

Extras = dict[str, Any] | Callable[[], dict[str, Any]] | None
_MOST_CATCH_UP_ROUNDS = 3
_CHUNKS_HELD_IN_A_PAUSE = 16
_log = logging.getLogger("gpuemb")


class Saved(NamedTuple):
    version: Version
    seconds: float  # from its start to its commit
    pause_seconds: float  # for which training waited


class _AbandonedError(Exception):
    pass


class _Draft:
    """A snapshot in the making: rows streamed during training, then all that changed meanwhile, taken in a pause."""

    def __init__(self, store: SnapshotWriter, contents: Contents, shard: int) -> None:
        self.name, self.began, self.paused = store.begin(), time.perf_counter(), 0.0
        self.writer = ChunkWriter(store.folder.sink(self.name), shard)
        self.abandoned = threading.Event()
        self.manifest: Manifest | None = None
        self._contents = contents
        self._shape = self._tables_shape()
        self._cursors: Cursors | None = mark(contents)

    def _tables_shape(self) -> Any:
        return self._contents.generations(), [group.rule for group in self._contents.groups.values()]

    def stream(self) -> None:
        try:
            size = self._write(table_pieces(self._contents, with_state=True), revises=False)
            for _ in range(_MOST_CATCH_UP_ROUNDS if size > CHUNK_BYTES else 0):
                earlier, size = size, self.catch_up()
                if size <= CHUNK_BYTES or size > earlier // 2:
                    break
        except RuntimeError:
            if self.is_valid():  # else the tables were loaded or moved under the scan
                raise
        self.writer.finish()

    def catch_up(self) -> int:
        """Writes what changed since the last pass, and returns its bytes."""
        with self._contents.locked():
            since, cursors = self._cursors, mark(self._contents)
            deleted = None if since is None else deletions(self._contents, since)
        self._cursors = None if deleted is None else cursors
        if deleted is None:
            return 0
        return self._write(table_pieces(self._contents, since, deleted, with_state=True), revises=True)

    def is_valid(self) -> bool:
        """Not after a load, a change of optimizer, or more deletions than the log holds."""
        return self._cursors is not None and self._shape == self._tables_shape()

    def _write(self, pieces: Generator[Piece, None, None], *, revises: bool) -> int:
        def until_abandoned() -> Iterator[Piece]:
            with closing(pieces):
                for piece in pieces:
                    if self.abandoned.is_set():
                        raise _AbandonedError
                    yield piece

        return self.writer.add_pieces(until_abandoned(), revises=revises)


class Snapshotter:
    """Saves a snapshot `every` so often and keeps the newest `keep`. Each is the model as it was after one step.

    Call `after_step()` between steps. Rows are written by another thread; training pauses only to copy what
    changed meanwhile, with counts, dense weights and optimizers. `last` reports that pause.
    """

    def __init__(
        self,
        path: Location,
        model: torch.nn.Module,
        optimizers: Any = (),
        *,
        every: float | timedelta = 600,
        keep: int = 3,
        shard: int = 0,
        shards: int = 1,
    ) -> None:
        self._contents, self._optimizers = Contents(model), as_list(optimizers)
        self._contents.refuse_remote("a Snapshotter")
        self._every = parse_duration("every", every)
        self._shard, self._shards = shard, shards
        self.store = SnapshotWriter(path, keep=keep)
        self._thread = ThreadPoolExecutor(1, "gpuemb-snapshot")
        self._due = time.monotonic() + self._every
        self._draft: _Draft | None = None
        self._work: Future[Any] = Future()
        self.last: Saved | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def after_step(self, extras: Extras = None) -> Saved | None:
        """Returns a snapshot that has just been committed, or raises the error that stopped one.

        `extras` describe this step. If they are costly to make, pass a function that makes them.
        """
        if self._draft is None:
            if time.monotonic() >= self._due:
                self.start()
            return None
        return self._advance(self._draft, extras) if self._work.done() else None

    def start(self) -> None:
        """Begins a snapshot now, unless one is under way."""
        if self._draft is None:
            self._due = time.monotonic() + self._every
            self._draft = draft = _Draft(self.store, self._contents, self._shard)
            draft.paused = time.perf_counter() - draft.began
            self._work = self._thread.submit(draft.stream)

    def save(self, extras: Extras = None) -> Saved:
        """Saves the model as it is now, and waits for that."""
        if self._draft is not None and self._draft.manifest is not None:
            self._advance(self._draft, None)
        if self._draft is None:
            return self._save_at_once(extras)
        draft = self._draft
        return self._advance(draft, extras) or self._advance(draft, None) or self._save_at_once(extras)

    def close(self) -> None:
        """Commits a snapshot that only waits for the disk, drops one that is less far on, and frees the directory."""
        try:
            if self._draft is not None and self._draft.manifest is not None:
                self._advance(self._draft, None)
        finally:
            self._abandon()
            self._thread.shutdown()
            self.store.close()

    def _advance(self, draft: _Draft, extras: Extras) -> Saved | None:
        try:
            seconds = self._work.result()
            if draft.manifest is not None:
                self._draft = None
                return self._report(Saved(draft.manifest.version, seconds, draft.paused))
            if self._pause(draft, extras):
                self._work = self._thread.submit(self._commit, draft, draft.manifest)
                return None
        except BaseException:
            self._abandon()
            raise
        self._abandon()
        return self._save_at_once(extras)

    def _pause(self, draft: _Draft, extras: Extras) -> bool:
        began = time.perf_counter()
        with self._contents.locked():
            draft.writer.most_running = _CHUNKS_HELD_IN_A_PAUSE
            if draft.is_valid():
                draft.catch_up()
            if not draft.is_valid():
                return False
            given = extras() if callable(extras) else extras
            draft.manifest = close_snapshot(
                draft.writer, self._contents, self._optimizers, given, self._shard, self._shards
            )
        draft.paused += time.perf_counter() - began
        return True

    def _commit(self, draft: _Draft, manifest: Any) -> float:
        with draft.writer as writer:
            self.store.commit(draft.name, [manifest.model_copy(update={"chunks": writer.finish()})])
        return time.perf_counter() - draft.began

    def _save_at_once(self, extras: Extras) -> Saved:
        began, given = time.perf_counter(), extras() if callable(extras) else extras
        model, self._due = self._contents.model, time.monotonic() + self._every
        version = self.store.save(model, self._optimizers, extras=given, shard=self._shard, shards=self._shards)
        seconds = time.perf_counter() - began
        return self._report(Saved(version, seconds, seconds))

    def _report(self, saved: Saved) -> Saved:
        self.last = saved
        _log.info("saved %s in %.3f s; training paused for %.3f s", *saved)
        return saved

    def _abandon(self) -> None:
        draft, self._draft = self._draft, None
        if draft is not None:
            draft.abandoned.set()
            with draft.writer:
                self._work.exception()
            self.store.folder.abandon(draft.name)
