"""Keeps a fork, as for a DataLoader's workers, apart from this process's calls.

gRPC restarts its threads in the child. If a call was running, they wake a thread that is gone, and the child aborts.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

MOST_WAIT = 5.0  # a stalled peer must not stop the process from forking

_gate = threading.RLock()
_running: set[object] = set()
_expendable: weakref.WeakSet[Any] = weakref.WeakSet()


@cache
def guard_forks() -> None:
    """Call it once a channel exists. Later hooks run first, and gRPC's own may pause the threads that end calls."""
    os.register_at_fork(before=_before_fork, after_in_parent=_gate.release, after_in_child=_in_child)


def blocking_call(call: Callable[[], bytes]) -> bytes:
    token = object()
    with _gate:
        _running.add(token)
    try:
        return call()
    finally:
        _running.discard(token)


def background_call(start: Callable[[], Any], on_end: Callable[[], None] | None = None) -> Any:
    """Returns gRPC's call, which a fork waits for. One with an `on_end` is expendable, and a fork cancels it first."""
    token = object()

    def end() -> None:
        if on_end is not None:
            on_end()
        _running.discard(token)

    with _gate:
        call = start()
        _running.add(token)
        if not call.add_callback(end):
            end()
        if on_end is not None:
            _expendable.add(call)
        return call


def _before_fork() -> None:
    _gate.acquire()
    for call in list(_expendable):
        call.cancel()
    deadline = time.monotonic() + MOST_WAIT
    while _running and time.monotonic() < deadline:
        time.sleep(0.001)


def _in_child() -> None:
    _running.clear()
    _expendable.clear()
    _gate.release()
