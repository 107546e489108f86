"""Raw-bytes gRPC calls, each with a deadline."""

import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import grpc

from gpuemb.rpc.errors import RpcError
from gpuemb.rpc.forks import background_call, blocking_call, guard_forks
from gpuemb.rpc.lines import Headers, Lines, Wait
from gpuemb.rpc.security import Credentials
from gpuemb.rpc.server import KEEPALIVE_MS, LINE_SUFFIX, MAX_MESSAGE_BYTES

Metadata = Mapping[str, str | bytes] | None
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
# A server that is shutting down cancels the calls that it has not started.
_TRANSIENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.enable_retries", 0),  # it would keep a copy of each body
    ("grpc.use_local_subchannel_pool", 1),
    # A restarted peer is found within a second, and a cut connection within two keepalives.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
]


class Client:
    """Calls one service at `host:port`, from any thread. Failures raise `RpcError`, naming the address.

    While the peer is unreachable, a call is sent again until its deadline. The peer may have acted on an earlier
    attempt, so a method must be safe to repeat, or be called with `retry=False`.
    """

    def __init__(
        self, address: str, service: str, credentials: Credentials | None = None, *, timeout: float = 30
    ) -> None:
        match = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):(\d{1,5})", address, re.ASCII)
        if match is None or not 0 < int(match[2]) < 65536:
            raise ValueError(f"an address must look like host:port, got {address!r}")
        credentials = credentials or Credentials.from_environment()
        self.address, self.timeout = address, timeout
        self._headers = {"authorization": f"Bearer {credentials.token}"} if credentials.token else {}
        target = f"dns:///{address}"  # or a host named `unix` would be taken for a scheme
        if credentials.uses_tls(match[1]):
            roots = grpc.ssl_channel_credentials(credentials.ca.read_bytes() if credentials.ca else None)
            channel = grpc.secure_channel(target, roots, _OPTIONS)
        else:
            channel = grpc.insecure_channel(target, _OPTIONS)
        self._channel = channel
        guard_forks()
        stub = self._stub = cache(lambda kind, method: getattr(channel, kind)(f"/{service}/{method}"))
        self._lines = cache(lambda method: Lines(stub("stream_stream", method + LINE_SUFFIX), timeout))

    def call(
        self, method: str, body: bytes, *, timeout: float | None = None, metadata: Metadata = None, retry: bool = True
    ) -> bytes:
        return self._start_plainly(method, body, self._metadata(metadata), self._deadline(timeout), retry, False)()

    def start(
        self,
        method: str,
        body: bytes,
        *,
        timeout: float | None = None,
        metadata: Metadata = None,
        retry: bool = True,
        at_once: bool = True,
        on_line: bool = False,
    ) -> Wait:
        """Returns a function that waits for the reply: for calling several peers at once.

        Unless the request must leave `at_once`, that function may send it, which is quicker. `on_line` is for
        `frequent` methods, when the reply is awaited soon.
        """
        headers = self._metadata(metadata)
        plainly = partial(self._start_plainly, method, body, headers, self._deadline(timeout), retry, at_once)
        return self._lines(method).start(body, headers, plainly) if on_line and timeout is None else plainly()

    def _start_plainly(
        self, method: str, body: bytes, headers: Headers, deadline: float, retry: bool, at_once: bool
    ) -> Wait:
        stub = self._stub("unary_unary", method)
        left = deadline - time.monotonic()
        first = [background_call(stub.future, body, timeout=left, metadata=headers)] if at_once else []

        def attempt(timeout: float) -> bytes:
            return first.pop().result() if first else blocking_call(stub, body, timeout=timeout, metadata=headers)

        return partial(self._persist, attempt, deadline, retry)

    def upload(
        self,
        method: str,
        bodies: Callable[[], Iterable[bytes]],
        *,
        timeout: float | None = None,
        metadata: Metadata = None,
        retry: bool = True,
    ) -> bytes:
        """Streams `bodies()`, which is called anew for each attempt. What it raises is raised here."""
        stub, headers = self._stub("stream_unary", method), self._metadata(metadata)
        faults: list[Exception] = []

        def watched() -> Iterator[bytes]:
            try:
                yield from bodies()
            except Exception as error:
                faults.append(error)
                raise

        def attempt(timeout: float) -> bytes:
            try:
                return blocking_call(stub, watched(), timeout=timeout, metadata=headers)
            finally:
                if faults:
                    raise faults[0] from None

        return self._persist(attempt, self._deadline(timeout), retry)

    def download(
        self, method: str, body: bytes, *, timeout: float | None = None, metadata: Metadata = None, retry: bool = True
    ) -> Iterator[bytes]:
        """A streamed reply. It is tried again only until its first message arrives."""
        stub, headers = self._stub("unary_stream", method), self._metadata(metadata)

        def attempt(timeout: float) -> tuple[Any, bytes | None]:
            replies = background_call(stub, body, timeout=timeout, metadata=headers)
            return replies, next(replies, None)

        replies, first = self._persist(attempt, self._deadline(timeout), retry)
        try:
            if first is not None:
                yield first
                yield from replies
        except grpc.RpcError as error:
            raise self._named(error) from None
        finally:
            replies.cancel()

    def close(self) -> None:
        self._channel.close()

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self.timeout if timeout is None else timeout)

    def _metadata(self, extra: Metadata) -> Headers:
        return (*self._headers.items(), *(extra or {}).items())

    def _persist(self, attempt: Callable[..., Any], deadline: float, retry: bool) -> Any:
        longest = _FIRST_PAUSE
        while True:
            try:
                return attempt(timeout=deadline - time.monotonic())
            except grpc.RpcError as error:
                failure = self._named(error)
            pause = random.Random().uniform(longest / 2, longest)  # the global generator is the user's
            if not retry or failure.code not in _TRANSIENT or time.monotonic() + 2 * pause >= deadline:
                raise failure
            time.sleep(pause)
            longest = min(2 * longest, _LONGEST_PAUSE)

    def _named(self, error: Any) -> RpcError:
        return RpcError(error.code(), f"{self.address}: {error.details()}")
