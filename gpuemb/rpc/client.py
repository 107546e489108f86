"""Raw-bytes gRPC calls, each with a deadline."""

import logging
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import grpc

from gpuemb.rpc.aside import run_aside, start_aside
from gpuemb.rpc.errors import RpcError
from gpuemb.rpc.forks import background_call, blocking_call, guard_forks
from gpuemb.rpc.lines import Headers, Lines, Wait
from gpuemb.rpc.security import Credentials
from gpuemb.rpc.server import KEEPALIVE_MS, LINE_SUFFIX, MAX_MESSAGE_BYTES

Metadata = Mapping[str, str | bytes] | None
_log = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_QUIET_SECONDS = 5.0  # of retrying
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
        self._service, self._uses_tls = service, credentials.uses_tls(match[1])
        if self._uses_tls:
            roots = grpc.ssl_channel_credentials(Path(credentials.ca).read_bytes() if credentials.ca else None)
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
        return self._start_plainly(method, body, self._metadata(metadata), retry, False, self._deadline(timeout))()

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
        headers, deadline = self._metadata(metadata), self._deadline(timeout)
        plainly = partial(self._start_plainly, method, body, headers, retry, at_once)
        if on_line and timeout is None:
            return self._lines(method).start(body, headers, deadline, plainly)
        return plainly(deadline)

    def _start_plainly(
        self, method: str, body: bytes, headers: Headers, retry: bool, at_once: bool, deadline: float
    ) -> Wait:
        stub = self._stub("unary_unary", method)

        def send() -> bytes:
            return blocking_call(lambda: stub(body, timeout=deadline - time.monotonic(), metadata=headers))

        first = [start_aside(send)] if at_once else []
        return partial(self._persist, lambda: first.pop()() if first else run_aside(send), deadline, retry)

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
        stub, headers, deadline = self._stub("stream_unary", method), self._metadata(metadata), self._deadline(timeout)
        faults: list[Exception] = []

        def watched() -> Iterator[bytes]:
            try:
                yield from bodies()
            except Exception as error:
                faults.append(error)
                raise

        def attempt() -> bytes:
            call = _open(stub.future, watched(), deadline, headers)
            try:
                return run_aside(call.result)
            finally:
                call.cancel()
                if faults:
                    raise faults[0] from None

        return self._persist(attempt, deadline, retry)

    def download(
        self, method: str, body: bytes, *, timeout: float | None = None, metadata: Metadata = None, retry: bool = True
    ) -> Iterator[bytes]:
        """A streamed reply. It is tried again only until its first message arrives."""
        stub, headers, deadline = self._stub("unary_stream", method), self._metadata(metadata), self._deadline(timeout)

        def attempt() -> tuple[Any, bytes | None]:
            replies = _open(stub, body, deadline, headers)
            return replies, run_aside(partial(next, replies, None))

        replies, reply = self._persist(attempt, deadline, retry)
        try:
            while reply is not None:
                yield reply
                reply = run_aside(partial(next, replies, None))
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

    def _persist(self, attempt: Callable[[], Any], deadline: float, retry: bool) -> Any:
        longest, quiet_until = _FIRST_PAUSE, time.monotonic() + _QUIET_SECONDS
        while True:
            try:
                return attempt()
            except grpc.RpcError as error:
                failure = self._named(error)
            pause = random.Random().uniform(longest / 2, longest)  # the global generator is the user's
            if not retry or failure.code not in _TRANSIENT or time.monotonic() + 2 * pause >= deadline:
                raise failure
            if (now := time.monotonic()) > quiet_until:
                _log.warning("still trying, for up to %.0f s more: %s", deadline - now, failure)
                quiet_until = deadline
            time.sleep(pause)
            longest = min(2 * longest, _LONGEST_PAUSE)

    def _named(self, error: Any) -> RpcError:
        code, cause = error.code(), error.details()
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            cause = f"no answer within the timeout ({cause})"
        elif code == grpc.StatusCode.UNIMPLEMENTED:
            cause = f"this is no {self._service}, or an older one ({cause})"
        elif code == grpc.StatusCode.UNAVAILABLE and cause.startswith("failed to connect"):
            mismatch = "does not use TLS with a trusted certificate" if self._uses_tls else "needs TLS (GPUEMB_TLS_CA)"
            cause = f"the server is down, or {mismatch}: {cause}"
        return RpcError(code, f"{self.address}: {cause}")


def _open(stub: Any, request: Any, deadline: float, headers: Headers) -> Any:
    start = partial(stub, request, timeout=deadline - time.monotonic(), metadata=headers)
    return run_aside(partial(background_call, start))
