"""The few file operations that the store needs, on a local disk or through fsspec."""

import fcntl
import os
import shutil
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpuemb.kernels.host_memory import Recycler

if TYPE_CHECKING:  # the joiner uses this module, and needs no torch
    from gpuemb.store.tensors import Body

Location = str | os.PathLike[str]
_RECYCLED_FROM_BYTES = 1 << 20
_buffers = Recycler()


class BusyError(RuntimeError):
    """Another writer has the directory."""


class Lock(NamedTuple):
    release: Callable[[], object]  # also runs when the lock's owner is dropped
    confirm: Callable[[], object] = lambda: None  # raises BusyError if the lock was lost


class Files(ABC):
    """One folder. Names are relative to it, and folders within it appear as they are needed."""

    location: str

    @abstractmethod
    def names(self) -> list[str]:
        """Of its files and folders. None if it does not exist."""

    @abstractmethod
    def read(self, name: str, most: int) -> "Body":
        """The file, or its first `most` bytes."""

    @abstractmethod
    def write(self, name: str, views: Sequence[memoryview]) -> None:
        """Durable once it returns, but readers may see a part of it before that."""

    @abstractmethod
    def commit(self, name: str, body: bytes) -> None:
        """Durable, and seen whole or not at all."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """A file, or a folder with all in it."""

    @abstractmethod
    def lock(self, owner: object) -> Lock:
        """Raises BusyError if another writer has it."""

    def busy(self) -> BusyError:
        return BusyError(f"another writer is using {self.location}; a directory takes one writer at a time")


class LocalFiles(Files):
    def __init__(self, path: Path) -> None:
        self._path, self.location = path, str(path)

    def names(self) -> list[str]:
        try:
            return os.listdir(self._path)
        except FileNotFoundError:
            return []

    def read(self, name: str, most: int) -> "Body":
        with open(self._path / name, "rb") as file:
            size = min(os.fstat(file.fileno()).st_size, most)
            buffer = memoryview(bytearray(size)) if size < _RECYCLED_FROM_BYTES else _buffers.take(size).data
            return buffer[: file.readinto(buffer)]

    def write(self, name: str, views: Sequence[memoryview]) -> None:
        path = self._path / name
        _make_folder(path.parent)
        _write_file(path, views)
        _sync_folder(path.parent)

    def commit(self, name: str, body: bytes) -> None:
        draft = self._path / f"{name}.tmp"
        _write_file(draft, [memoryview(body)])
        os.replace(draft, self._path / name)
        _sync_folder(self._path)

    def remove(self, name: str) -> None:
        path = self._path / name
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def lock(self, owner: object) -> Lock:
        _make_folder(self._path)
        descriptor = os.open(self._path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            raise (self.busy() if isinstance(error, BlockingIOError) else error) from None
        _held_locks.add(descriptor)
        return Lock(weakref.finalize(owner, _unlock, descriptor))


_held_locks: set[int] = set()


def _unlock(descriptor: int) -> None:
    if descriptor in _held_locks:
        _held_locks.remove(descriptor)
        with suppress(OSError):  # closing alone would leave it to a child that is just starting
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _leave_locks_to_parent() -> None:
    while _held_locks:
        os.close(_held_locks.pop())


# A forked child, such as a DataLoader worker, would otherwise hold the lock on after the writer has gone.
os.register_at_fork(after_in_child=_leave_locks_to_parent)


def _write_file(path: Path, views: Sequence[memoryview]) -> None:
    with open(path, "wb") as file:
        file.writelines(views)
        file.flush()
        os.fsync(file.fileno())


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_files(path: Location, folder: str) -> Files:
    text = os.fspath(path).removeprefix("file://")
    if "://" not in text:
        return LocalFiles(Path(text, folder).expanduser().absolute())
    from gpuemb.store.objects import ObjectFiles

    return ObjectFiles(f"{text.rstrip('/')}/{folder}")
