"""What threads that work in the same round share."""

import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Shared(Generic[T]):
    """A value that is fetched at most once a round. `fetch` gets the one before."""

    def __init__(self, value: T, fetch: Callable[[T], T]) -> None:
        self._value, self._fetch = value, fetch
        self._fetched, self._lock = -math.inf, threading.Lock()

    def as_of(self, due: float) -> T:
        """No older than `due`, by time.monotonic."""
        with self._lock:
            if self._fetched < due:
                began = time.monotonic()
                self._value, self._fetched = self._fetch(self._value), began
            return self._value


class SharedWhileUsed(Generic[T]):
    """Like `Shared`, for a value too large to keep once no caller has it."""

    def __init__(self, fetch: Callable[[], T]) -> None:
        self._fetch = fetch
        self._value: Callable[[], T | None] = lambda: None
        self._fetched, self._lock = -math.inf, threading.Lock()

    def as_of(self, due: float) -> T:
        with self._lock:
            if self._fetched < due or (value := self._value()) is None:
                began, value = time.monotonic(), self._fetch()
                self._value, self._fetched = weakref.ref(value), began
            return value

    def forget(self) -> None:
        self._value = lambda: None
