"""gRPC services whose messages are raw bytes, which move several times faster than a protobuf field."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import grpc

from gpuemb.rpc.errors import RpcError, as_rpc_error
from gpuemb.rpc.pool import WarmPool
from gpuemb.rpc.security import Listener, Role

MAX_MESSAGE_BYTES = 1 << 30
KEEPALIVE_MS = 10_000
LINE_SUFFIX = "Line"


@dataclass(frozen=True)
class Method:
    """`handle(body, context)` returns bytes, or yields them for a streamed reply.

    With `upload`, `body` is an iterator of bytes. On an asyncio server, `handle` may be a coroutine function.
    A `frequent` method is unary and safe to repeat, and `GrpcServer` also offers it on lines (see lines.py).
    What it raises reaches the caller as `as_rpc_error` says.
    """

    handle: Callable[[Any, Any], Any]
    role: Role
    upload: bool = False
    frequent: bool = False


# {"package.Service": {"Name": Method}}
Services = Mapping[str, Mapping[str, Method]]


class GrpcServer:
    """Serves on a pool of threads from the moment it is made. Port 0 picks a free one.

    Up to `lines` lines have threads of their own, beside the `threads` for calls.
    """

    def __init__(
        self,
        listener: Listener,
        port: int,
        services: Services,
        *,
        threads: int = 16,
        lines: int = 16,
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        self._pool = WarmPool(threads + lines, "gpuemb-rpc")
        self._server = grpc.server(self._pool, options=server_options(max_message_bytes))
        calls = _with_stream_quota(services, threads - threads // 4)
        on_lines = _with_stream_quota({name: _line_methods(methods) for name, methods in services.items()}, lines)
        self.port = bind(self._server, listener, port, {name: {**calls[name], **on_lines[name]} for name in services})
        self.address = listener.address(self.port)
        self._server.start()

    def close(self, grace: float = 10) -> None:
        """Refuses new calls, gives running ones `grace` seconds, and returns when no handler runs."""
        self._server.stop(grace).wait()
        self._pool.shutdown()


def _line_methods(methods: Mapping[str, Method]) -> dict[str, Method]:
    def on_line(method: Method) -> Method:
        def answer(bodies: Iterator[bytes], context: Any) -> Iterator[bytes]:
            for body in bodies:
                yield method.handle(body, context)

        return Method(answer, method.role, upload=True)

    return {name + LINE_SUFFIX: on_line(method) for name, method in methods.items() if method.frequent}


def _with_stream_quota(services: Services, most: int) -> Services:
    """A stream holds its thread for as long as its peer likes, so some threads are kept for the other calls."""
    free = threading.Semaphore(most)

    @contextmanager
    def turn() -> Iterator[None]:
        if not free.acquire(blocking=False):
            raise RpcError(grpc.StatusCode.UNAVAILABLE, f"the server is busy with {most} other streams")
        try:
            yield
        finally:
            free.release()

    def limited(method: Method) -> Method:
        def stream(body: Any, context: Any) -> Iterator[bytes]:
            with turn():
                yield from method.handle(body, context)

        if inspect.isgeneratorfunction(method.handle):
            return replace(method, handle=stream)
        return replace(method, handle=turn()(method.handle)) if method.upload else method

    return {service: {name: limited(one) for name, one in methods.items()} for service, methods in services.items()}


def server_options(max_message_bytes: int) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", 0),  # or a second server would share the port in silence
        ("grpc.enable_channelz", 0),  # statistics that nothing reads
        ("grpc.max_receive_message_length", max_message_bytes),
        ("grpc.keepalive_time_ms", 6 * KEEPALIVE_MS),
        ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
    ]


def bind(server: grpc.Server | grpc.aio.Server, listener: Listener, port: int, services: Services) -> int:
    """Gives a server of either kind its methods and its port. Returns the port."""
    server.add_generic_rpc_handlers([_Router(listener, services)])
    address = listener.address(port)
    try:
        if listener.certificate is None or listener.key is None:
            return server.add_insecure_port(address)
        pair = listener.key.read_bytes(), listener.certificate.read_bytes()
        return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise OSError(f"cannot listen on {address}: the port is in use, or the address is not this machine's") from None


class _Router(grpc.GenericRpcHandler):
    """Checks the token from the headers alone, so that a stranger's body is never read."""

    def __init__(self, listener: Listener, services: Services) -> None:
        self._listener = listener
        self._routes = {
            f"/{service}/{name}": (method.role, _handler(method))
            for service, methods in services.items()
            for name, method in methods.items()
        }

    def service(self, details: Any) -> grpc.RpcMethodHandler | None:
        if details.method not in self._routes:
            return None
        role, handler = self._routes[details.method]
        try:
            self._listener.authorize(dict(details.invocation_metadata).get("authorization"), role)
        except RpcError as error:
            refusal = error
            return grpc.stream_unary_rpc_method_handler(lambda _, context: context.abort(*_status(refusal)))
        return handler


def _status(error: Exception) -> tuple[grpc.StatusCode, str]:
    refusal = as_rpc_error(error)
    return refusal.code, str(refusal)


def _handler(method: Method) -> grpc.RpcMethodHandler:
    handle = method.handle

    def reply(body: Any, context: Any) -> Any:
        try:
            return handle(body, context)
        except grpc.RpcError:  # the caller went away during its upload
            raise
        except Exception as error:
            return context.abort(*_status(error))

    def stream(body: Any, context: Any) -> Iterator[bytes]:
        try:
            yield from handle(body, context)
        except grpc.RpcError:
            raise
        except Exception as error:
            context.abort(*_status(error))

    async def reply_later(body: Any, context: Any) -> Any:
        try:
            return await handle(body, context)
        except Exception as error:
            return await context.abort(*_status(error))

    if inspect.isgeneratorfunction(handle):
        return (grpc.stream_stream_rpc_method_handler if method.upload else grpc.unary_stream_rpc_method_handler)(
            stream
        )
    wrap = grpc.stream_unary_rpc_method_handler if method.upload else grpc.unary_unary_rpc_method_handler
    return wrap(reply_later if inspect.iscoroutinefunction(handle) else reply)
