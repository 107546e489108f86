"""Reads HTTP bodies, which take memory before their requests reach the queue."""

import asyncio

from aiohttp import web
from grpc import StatusCode

from gpuemb.rpc.errors import RpcError
from gpuemb.serving.options import LARGEST_QUEUED, ServeOptions

# About what a connection buffers anyway. Such requests get in however many large ones have stalled.
_SMALL_BYTES = 1 << 16


class Uploads:
    """Lives on one event loop. Bodies that are arriving may take as much again as the queue, for one timeout."""

    def __init__(self, options: ServeOptions) -> None:
        self._options, self._arriving_bytes = options, 0

    async def read(self, request: web.Request) -> bytes:
        if (request.content_length or 0) > request.client_max_size:
            raise web.HTTPRequestEntityTooLarge(request.client_max_size, request.content_length or 0)
        try:
            if request.content.is_eof():  # it has all come, as a small one usually has
                return await request.read()
            async with asyncio.timeout(self._options.timeout):
                return await self._read_counted(request)
        except web.RequestPayloadError as error:
            raise ValueError(f"the body cannot be read: {error}") from None
        except TimeoutError:
            raise RpcError(StatusCode.DEADLINE_EXCEEDED, "the request's body did not arrive in time") from None

    async def _read_counted(self, request: web.Request) -> bytes:
        parts, size, most = [], 0, request.client_max_size
        try:
            while part := await request.content.readany():
                parts.append(part)
                size += len(part)
                self._arriving_bytes += len(part)
                if size > most:
                    raise web.HTTPRequestEntityTooLarge(most, size)
                if size > _SMALL_BYTES and self._arriving_bytes > LARGEST_QUEUED * most:
                    raise RpcError(StatusCode.UNAVAILABLE, "too many large requests are arriving at once")
            return b"".join(parts)
        finally:
            self._arriving_bytes -= size
