"""Puts the server together."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc

from gpuemb.rpc.http import EventLoop, HttpServer
from gpuemb.rpc.security import Listener
from gpuemb.rpc.server import Services, bind, server_options
from gpuemb.rpc.threaded import on_threads
from gpuemb.serving.grpc_api import grpc_services
from gpuemb.serving.http_api import http_routes
from gpuemb.serving.metrics import Metrics
from gpuemb.serving.options import ServeOptions
from gpuemb.serving.replica import Replica, Source
from gpuemb.serving.service import InferenceService
from gpuemb.sync import protocol

_PUSH_THREADS = 32
_NO_PUSHES = "this server follows a directory or serving shards, so it takes no pushes; start it with neither"


class Server:
    """Listens first, so that liveness probes pass during a long load, and returns once `source` has started.

    A source that is a `sync.protocol.Target` gets its versions through the same gRPC port.
    """

    def __init__(self, source: Source, listener: Listener, port: int, http_port: int, options: ServeOptions) -> None:
        self.source, self.replica = source, Replica(options)
        self.metrics = Metrics(self.replica)
        self._service = InferenceService(self.replica, options, self.metrics)
        with ExitStack() as stack:
            stack.callback(self.replica.close)
            loop = EventLoop()
            stack.callback(loop.close)
            stack.callback(source.close)
            routes, registry = http_routes(self._service, options), self.metrics.registry
            limit, grace = options.max_request_bytes, options.grace
            http = HttpServer(listener, http_port, registry, routes, loop=loop, max_body_bytes=limit, grace=grace)
            stack.callback(http.close)
            pool = stack.enter_context(ThreadPoolExecutor(_PUSH_THREADS, "gpuemb-push"))
            methods = {**grpc_services(self._service), **on_threads(_push_services(source), pool)}
            server, port = loop.run(_start_grpc(listener, port, methods, options))
            stack.callback(lambda: loop.run(server.stop(grace)))
            source.start(self.replica)
            self._parts = stack.pop_all()
        self.address, self.http_address = listener.address(port), http.address

    def close(self) -> None:
        """Turns not ready, refuses new requests, and answers those that it has."""
        self._service.is_closing = True
        self._parts.close()


def _push_services(source: Source) -> Services:
    if isinstance(source, protocol.Target):
        return protocol.target_services(source)
    return {protocol.SERVICE: protocol.refusing(_NO_PUSHES)}


async def _start_grpc(
    listener: Listener, port: int, services: Services, options: ServeOptions
) -> tuple[grpc.aio.Server, int]:
    server = grpc.aio.server(options=server_options(options.max_request_bytes))
    port = bind(server, listener, port, services)
    await server.start()
    return server, port
