"""A writer is killed at, or fails in, each of its I/O calls in turn."""

import builtins
import errno
import fcntl
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

import gpuemb
from gpuemb.store import chunks, files
from gpuemb.store.files import BusyError
from gpuemb.store.survey import survey
from tests.store.support import same, served


@contextmanager
def intercepted(before):
    """Calls before(name, arguments) ahead of each I/O call, and between the two halves of each file's bytes."""

    def wrapped(name, function):
        def call(*arguments, **options):
            before(name, arguments)
            return function(*arguments, **options)

        return call

    @contextmanager
    def halting_open(path, mode):
        before("open", [path])
        with builtins.open(path, mode) as file:

            def writelines(views):
                body = b"".join(views)
                for half in body[: len(body) // 2], body[len(body) // 2 :]:
                    before("write", [path])
                    file.write(half)
                    file.flush()

            file.writelines = writelines
            yield file

    with pytest.MonkeyPatch.context() as patch:
        for name in ("open", "fsync", "replace", "mkdir", "listdir", "scandir", "unlink", "rmdir"):
            patch.setattr(os, name, wrapped(name, getattr(os, name)))
        patch.setattr(fcntl, "flock", wrapped("flock", fcntl.flock))
        patch.setattr(files, "open", halting_open, raising=False)
        yield


def at_call(number, action):
    calls, happened = itertools.count(), threading.Event()

    def before(name, arguments):
        if next(calls) == number:
            happened.set()
            action()

    return before, happened


def new_model():
    return torch.nn.Sequential(gpuemb.Embedding(2), torch.nn.Linear(2, 1))


class Writer:
    """Has completed some versions, and has changed its model since."""

    def __init__(self, kind, path):
        self.kind, self.path, self.model, self.turn = kind, path, new_model(), 0
        self.publisher = gpuemb.Publisher(self.model, path)
        for _ in range({"compaction": 8, "base": 2}.get(kind, 1)):
            self.change()
            self.write()
        self.old = served(self.model)
        self.change()
        self.new = served(self.model)

    def change(self):
        self.turn += 1
        self.model[0].table.write([self.turn, 100], torch.full((2, 2), float(self.turn)))
        self.model[0].table.erase([self.turn - 1])
        self.model[1].bias.data += 1
        if self.kind == "base":
            self.model.load_state_dict(self.model.state_dict())

    def write(self):
        if self.kind == "save":
            gpuemb.save(self.path, self.model)
        elif self.kind == "live":
            with gpuemb.Snapshotter(self.path, self.model, keep=1) as snapshots:
                snapshots.start()
                snapshots.save()
        else:
            self.publisher.publish()

    def outcome(self, path):
        gpuemb.load(path, loaded := new_model())
        gpuemb.Subscriber(twin := new_model(), path).poll()
        assert same(served(loaded), served(twin))
        assert survey(path, verify=True)["problems"] == []
        assert same(served(loaded), self.old) or same(served(loaded), self.new)
        return "new" if same(served(loaded), self.new) else "old"


KINDS = ["save", "live", "delta", "base", "compaction"]


def leftovers(path):
    return [one for one in path.glob("*/*") if one.name != "lock" and not one.with_suffix(".json").exists()]


@pytest.mark.parametrize("kind", KINDS)
def test_failing_each_call_leaves_a_whole_version_and_a_working_writer(tmp_path, kind, monkeypatch):
    # With several threads, the number and order of the calls would vary from one round to the next.
    monkeypatch.setattr(chunks, "ThreadPoolExecutor", lambda *arguments: ThreadPoolExecutor(1))
    outcomes = []
    for number in itertools.count():

        def fail(code=(errno.ENOSPC, errno.EIO)[number % 2]):
            raise OSError(code, os.strerror(code))

        writer, (before, happened), has_returned = Writer(kind, tmp_path / str(number)), at_call(number, fail), False
        with intercepted(before), suppress(OSError):
            writer.write()
            has_returned = True
        outcomes.append(writer.outcome(writer.path))
        assert outcomes[-1] == "new" or not has_returned
        writer.write()
        assert writer.outcome(writer.path) == "new"
        if not happened.is_set():
            break
    assert min(outcomes.count("old"), outcomes.count("new")) > 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_writer_that_dies_at_any_call_leaves_a_whole_version(tmp_path, kind):
    """The directory as it is ahead of each call is what SIGKILL would leave at that moment."""
    writer, copies, copying = Writer(kind, tmp_path / "live"), [], threading.RLock()
    busy = set()

    def copy_directory(name, arguments):
        with copying:
            if not busy:
                busy.add(True)
                with suppress(shutil.Error):  # another thread's call renamed a file
                    copies.append(shutil.copytree(writer.path, tmp_path / f"{next(numbers)}"))
                busy.clear()

    numbers = itertools.count()
    with intercepted(copy_directory):
        writer.write()
    outcomes = [writer.outcome(path) for path in copies]
    assert outcomes == sorted(outcomes, reverse=True)
    assert min(outcomes.count("old"), outcomes.count("new")) > 1
    for path in copies:
        writer.path, writer.publisher = path, gpuemb.Publisher(writer.model, path)
        writer.write()
        assert (writer.outcome(path), leftovers(path)) == ("new", [])


def test_all_is_synced_before_the_rename_and_the_rename_before_old_versions_go(tmp_path):
    writer, calls = Writer("save", tmp_path), []

    def note(name, arguments):
        if name in ("fsync", "replace", "unlink"):
            calls.append(Path(f"/proc/self/fd/{arguments[0]}").resolve() if name == "fsync" else name)

    with intercepted(note):
        writer.write()
    (manifest,), rename = tmp_path.rglob("*.json"), calls.index("replace")
    needed = {*tmp_path.rglob("*.safetensors"), manifest.with_suffix(""), manifest.with_suffix(".json.tmp")}
    assert needed | {manifest.parent} <= set(calls[:rename])
    assert calls[rename + 1 : rename + 3] == [manifest.parent, "unlink"]


def test_two_writers_are_refused_until_the_first_is_closed_or_dropped(tmp_path):
    first, second = (gpuemb.Publisher(new_model(), tmp_path) for _ in range(2))
    first.publish()
    with pytest.raises(BusyError, match="another writer"):
        second.publish()
    first.close()
    second.publish()
    del second
    first.publish()
    assert first.manifest.kind == "base"
    with gpuemb.Snapshotter(tmp_path, new_model()), pytest.raises(BusyError):
        gpuemb.save(tmp_path, new_model())
    gpuemb.save(tmp_path, new_model())


def test_a_child_that_is_just_starting_does_not_hold_a_closed_writers_lock(tmp_path):
    """A child has all its parent's descriptors until it runs its program or its fork handlers."""
    with gpuemb.Snapshotter(tmp_path, new_model()):
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[*files._held_locks])
    with child:
        gpuemb.save(tmp_path, new_model())
    assert survey(tmp_path)["version"]


@pytest.mark.parametrize("kind", ["save", "live", "base"])
def test_a_failed_write_ends_its_scan_at_once(tmp_path, monkeypatch, small_chunks, kind):
    """Or the garbage collector would, on any thread, waiting for a lock that the next save holds."""

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer = Writer(kind, tmp_path)
    writer.model[0].table.write(torch.arange(5000), torch.ones(5000, 2))
    monkeypatch.setattr(files.LocalFiles, "write", full)
    with pytest.raises(OSError, match="No space") as failure:
        writer.write()
    assert writer.model[0].group.tiers.open_scans == 0, failure.value


WRITER = """
import itertools, os, sys, torch, gpuemb
model = gpuemb.Embedding(64)
publisher, snapshots = gpuemb.Publisher(model, sys.argv[1]), gpuemb.Snapshotter(sys.argv[1], model)
for turn in itertools.count(1):
    model.table.write(torch.arange(5000), torch.full((5000, 64), float(turn)))
    publisher.publish()
    snapshots.save()
    if turn == 1 and not os.fork():  # like a DataLoader worker that outlives its parent
        sys.stdin.read()
        os._exit(0)
    print(turn, flush=True)
"""


def test_sigkill_frees_the_directory_and_loses_nothing_completed(tmp_path):
    command = [sys.executable, "-c", WRITER, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            completed = [int(process.stdout.readline()) for _ in range(6)][-1]
            for write in gpuemb.Publisher(new_model(), tmp_path).publish, lambda: gpuemb.save(tmp_path, new_model()):
                with pytest.raises(BusyError):
                    write()
        finally:
            process.send_signal(signal.SIGKILL)
            process.wait()
        gpuemb.load(tmp_path, loaded := gpuemb.Embedding(64))
        gpuemb.Subscriber(twin := gpuemb.Embedding(64), tmp_path).poll()
        for model in loaded, twin:
            (value,) = model.table.read(torch.arange(5000)).unique()
            assert value >= completed
        gpuemb.save(tmp_path, loaded)
        gpuemb.Publisher(loaded, tmp_path).publish()
    assert leftovers(tmp_path) == []
