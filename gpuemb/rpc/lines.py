"""Lines: streams that stay open briefly, and carry one request and its reply after another.

A request on a line skips the setting up of a new gRPC call. A line is only ever a short cut: whatever goes
wrong on it, the request is sent again as a plain call, which retries and names the cause.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from gpuemb.rpc.aside import run_aside
from gpuemb.rpc.forks import background_call

Wait = Callable[[], bytes]
Headers = tuple[tuple[str, str | bytes], ...]

# A line holds one of the server's threads, and delays its shutdown.
LONGEST_LIFE = 0.5
_PAUSE_AFTER_FAILURE = 2.0


class _Line:
    def __init__(self, stub: Any, headers: Headers, life: float, timeout: float) -> None:
        now = time.monotonic()
        self.headers, self.usable_until = headers, now + 0.9 * life  # so that no request races the line's end
        self.requests: SimpleQueue[bytes] = SimpleQueue()
        self.replies: SimpleQueue[bytes | None] = SimpleQueue()  # None once the line has ended
        self.ended: float | None = None
        start = partial(stub, self._exchange(now + life), timeout=life + timeout, metadata=headers)
        self._call = background_call(start, self._end)

    def _end(self) -> None:
        self.ended = time.monotonic()
        self.replies.put(None)

    def _exchange(self, end: float) -> Iterator[bytes]:
        """gRPC's sending thread reads the replies too, or one that is awaited late would be lost to the deadline."""
        with suppress(Empty, StopIteration, grpc.RpcError):
            while True:
                yield self.requests.get(timeout=max(end - time.monotonic(), 0))
                self.replies.put(next(self._call))


class Lines:
    """One method's lines to one peer, for any thread. They are used while calls follow each other closely."""

    def __init__(self, stub: Any, timeout: float) -> None:
        self._stub, self._timeout, self._life = stub, timeout, min(LONGEST_LIFE, timeout / 10)
        self._idle: deque[_Line] = deque()
        self._wanted_until = self._paused_until = 0.0

    def start(self, body: bytes, headers: Headers, deadline: float, plainly: Callable[[float], Wait]) -> Wait:
        """Sends on a line, or else starts `plainly(deadline)`. Returns a function that waits for the reply, once."""
        line = self._take(headers)
        if line is None:
            wait = plainly(deadline)
            return lambda: self._noted(wait())
        line.requests.put(body)
        return lambda: self._noted(self._receive(line, deadline, plainly))

    def _take(self, headers: Headers) -> _Line | None:
        now = time.monotonic()
        if not self._paused_until <= now < self._wanted_until:
            return None
        with suppress(IndexError):
            while True:
                line = self._idle.pop()
                if now < line.usable_until and line.headers == headers and line.ended is None:
                    return line
        return run_aside(partial(_Line, self._stub, headers, self._life, self._timeout))

    def _receive(self, line: _Line, deadline: float, plainly: Callable[[float], Wait]) -> bytes:
        """A line whose reply was not taken, as after an interrupt, is never used again."""
        with suppress(Empty):
            if (reply := line.replies.get(timeout=max(deadline - time.monotonic(), 0))) is not None:
                self._idle.append(line)
                return reply
        now = time.monotonic()
        self._paused_until = now + _PAUSE_AFTER_FAILURE
        # Time spent waiting for other peers since the line failed does not count against this one.
        return plainly(deadline + now - (line.ended or now))()

    def _noted(self, reply: bytes) -> bytes:
        # Opening a line only pays if several requests will use it.
        self._wanted_until = time.monotonic() + self._life / 5
        return reply
