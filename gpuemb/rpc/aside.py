"""Keeps the main thread out of gRPC.

Ctrl-C can strike between a lock of gRPC's and its release. The channel's later calls then hang, past any deadline.
"""

import os
import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

from gpuemb.rpc.pool import WarmPool

T = TypeVar("T")
_MOST_THREADS = 1 << 16  # no call waits for another


@cache
def _pool() -> WarmPool:
    return WarmPool(_MOST_THREADS, "gpuemb-call")


os.register_at_fork(after_in_child=_pool.cache_clear)


def start_aside(call: Callable[[], T]) -> Callable[[], T]:
    """Runs `call` on another thread. Returns a function that waits for its result, once."""
    outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()  # a Future's lock has the same fault

    def run() -> None:
        try:
            outcome.put((call(), None))
        except BaseException as error:
            outcome.put((None, error))

    def wait() -> T:
        result, error = outcome.get()
        if error is not None:
            raise error
        return result

    _pool().submit(run)
    return wait


def run_aside(call: Callable[[], T]) -> T:
    """Other threads get no signals, and run it themselves."""
    return start_aside(call)() if threading.current_thread() is threading.main_thread() else call()
