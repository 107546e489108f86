"""Writes snapshots to a directory."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from gpuemb.store.contents import Contents
from gpuemb.store.directory import SNAPSHOTS, Folder
from gpuemb.store.files import Location
from gpuemb.store.manifest import Manifest, Version
from gpuemb.store.producing import write_snapshot


class SnapshotWriter:
    """Holds a directory's snapshots against other writers until it is closed.

    It keeps the newest `keep`; by default as many as the directory had, and at least one.
    """

    def __init__(self, path: Location, *, keep: int | None = None) -> None:
        if keep is not None and keep < 1:
            raise ValueError(f"keep must be at least 1, got {keep!r}")
        self.folder = Folder(path, SNAPSHOTS)
        self.in_use: list[str] = []  # the names of snapshots that stay, however old
        try:
            self.folder.acquire()
            self._keep = keep or max(len(self.folder.listing().names), 1)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.folder.release()

    def begin(self) -> str:
        """The name under which the parts of the next snapshot are to be written."""
        return self.folder.new_name()

    def commit(self, name: str, parts: Sequence[Manifest]) -> None:
        self.folder.commit(name, sorted(parts, key=lambda part: part.version.shard))
        self.folder.keep_only([*self.folder.listing().names[-self._keep :], *self.in_use])

    def save(self, model: torch.nn.Module, optimizers: Any = (), **options: Any) -> Version:
        """Takes the options of `write_snapshot`."""
        name = self.begin()
        with self.folder.drafting(name) as sink:
            manifest = write_snapshot(sink, model, optimizers, **options)
            self.commit(name, [manifest])
        return manifest.version


def write_part(path: Location, name: str, model: torch.nn.Module, optimizers: Any = (), **options: Any) -> Manifest:
    """Writes one shard's part of a snapshot that another process may commit. Takes the options of `write_snapshot`."""
    return write_snapshot(Folder(path, SNAPSHOTS).sink(name), model, optimizers, **options)


def save(
    path: Location,
    model: torch.nn.Module,
    optimizers: Any = (),
    *,
    extras: dict[str, Any] | None = None,
    keep: int | None = None,
) -> Version:
    """Saves rows, optimizer state, counts, times and dense weights to a directory or an fsspec URL, atomically.

    `optimizers` may also list schedulers and scalers. `extras` is any small JSON, which `load` returns.
    The new snapshot replaces the directory's oldest, unless `keep` says how many to keep.
    """
    contents = Contents(model)  # refuses swapped arguments before anything is created
    if contents.remote is not None:
        return contents.remote.save(path, model, optimizers, extras, keep)
    with SnapshotWriter(path, keep=keep) as writer:
        return writer.save(model, optimizers, extras=extras)
