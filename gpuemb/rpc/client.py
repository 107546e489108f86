"""Raw-bytes gRPC calls, each with a deadline."""

import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import grpc

from gpuemb.rpc.errors import RpcError
from gpuemb.rpc.security import Credentials
from gpuemb.rpc.server import KEEPALIVE_MS, MAX_MESSAGE_BYTES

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
        self._stub = cache(lambda kind, method: getattr(channel, kind)(f"/{service}/{method}"))

    def call(
        self, method: str, body: bytes, *, timeout: float | None = None, metadata: Metadata = None, retry: bool = True
    ) -> bytes:
        send = partial(self._stub("unary_unary", method), body, metadata=self._metadata(metadata))
        return self._persist(send, self._deadline(timeout), retry)

    def start(
        self, method: str, body: bytes, *, timeout: float | None = None, metadata: Metadata = None, retry: bool = True
    ) -> Callable[[], bytes]:
        """Sends now, and returns a function that waits for the reply: for calling several peers at once."""
        stub, headers, deadline = self._stub("unary_unary", method), self._metadata(metadata), self._deadline(timeout)
        first = [stub.future(body, timeout=deadline - time.monotonic(), metadata=headers)]

        def attempt(timeout: float) -> bytes:
            return first.pop().result() if first else stub(body, timeout=timeout, metadata=headers)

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
                return stub(watched(), timeout=timeout, metadata=headers)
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
            replies = stub(body, timeout=timeout, metadata=headers)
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

    def _metadata(self, extra: Metadata) -> tuple[tuple[str, str | bytes], ...]:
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
