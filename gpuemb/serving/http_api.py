"""The Open Inference Protocol over HTTP."""

from collections.abc import Callable
from typing import Any

from aiohttp import web

from gpuemb.rpc.http import Handler, Route
from gpuemb.rpc.security import Role
from gpuemb.serving.http_bodies import JSON_LENGTH, Exchange
from gpuemb.serving.options import ServeOptions
from gpuemb.serving.service import SERVER_METADATA, InferenceService
from gpuemb.serving.uploads import Uploads

# A table's name may hold slashes, which tritonclient does not escape.
_MODEL = r"/v2/models/{model:[\s\S]*?}"


def http_routes(service: InferenceService, options: ServeOptions) -> list[Route]:
    uploads = Uploads(options)

    async def infer(request: web.Request) -> web.Response:
        body = await uploads.read(request)
        exchange = Exchange(*_model(request), body, request.headers.get(JSON_LENGTH))
        reply, json_length = await service.infer("http", len(body), exchange.parse, exchange.render)
        if json_length is None:
            return web.Response(body=reply, content_type="application/json")
        return web.Response(body=reply, headers={JSON_LENGTH: str(json_length)})

    for_each_model = [
        ("POST", "/infer", infer),
        ("GET", "/ready", _flag("ready", lambda request: service.has_model(*_model(request)))),
        ("GET", "/config", _json(lambda request: service.model_config(*_model(request)))),
        ("GET", "", _json(lambda request: service.metadata(*_model(request)))),
    ]
    return [
        Route("GET", "/v2", _json(lambda _: SERVER_METADATA), Role.READ),
        Route("GET", "/v2/health/live", _flag("live", lambda _: True), Role.ANYONE),
        Route("GET", "/v2/health/ready", _flag("ready", lambda _: service.is_ready()), Role.ANYONE),
        Route("POST", "/v2/repository/index", _json(lambda _: service.index()), Role.READ),
        *(
            Route(method, _MODEL + version + action, handle, Role.READ)
            for method, action, handle in for_each_model
            for version in ("/versions/{version}", "")
        ),
    ]


def _model(request: web.Request) -> tuple[str, str]:
    return request.match_info["model"], request.match_info.get("version", "")


def _json(answer: Callable[[web.Request], Any]) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return web.json_response(answer(request))

    return handle


def _flag(name: str, answer: Callable[[web.Request], bool]) -> Handler:
    """The protocol says no with a status of 4xx."""

    async def handle(request: web.Request) -> web.Response:
        value = answer(request)
        return web.json_response({name: value}, status=200 if value else 400)

    return handle
