"""The protocol's operations, whichever way a request came."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from grpc import StatusCode

from gpuemb import __version__
from gpuemb.rpc.errors import RpcError, as_rpc_error
from gpuemb.serving.batching import Batcher
from gpuemb.serving.endpoints import DEFAULT, Endpoint, Outputs
from gpuemb.serving.inputs import Examples
from gpuemb.serving.metrics import Metrics
from gpuemb.serving.options import LARGEST_QUEUED, ServeOptions
from gpuemb.serving.replica import Replica
from gpuemb.serving.request_log import with_id
from gpuemb.serving.tensors import NUMBERS, InferReply, InferRequest, TensorSpec, shown

T = TypeVar("T")
SERVER_METADATA = {
    "name": "gpuemb",
    "version": __version__,
    "extensions": ["binary_tensor_data", "model_configuration"],
}
# To the protocol each model has one version, whose weights keep changing.
MODEL_VERSION = "1"
_PLATFORM = "pytorch_gpuemb"
# Larger requests and replies are coded on a thread, so that small ones keep moving.
_INLINE_BYTES = 1 << 18


class InferenceService:
    """Every method runs on the server's event loop."""

    def __init__(self, replica: Replica, options: ServeOptions, metrics: Metrics) -> None:
        self._replica, self._options, self._metrics = replica, options, metrics
        self._batcher = Batcher(options, metrics.count_batch)
        self._queued = self._queued_bytes = 0
        self.is_closing = False
        metrics.queued.set_function(lambda: self._queued)

    def is_ready(self) -> bool:
        return bool(self._replica.endpoints) and not (self._replica.awaits_model or self.is_closing)

    def has_model(self, name: str, version: str) -> bool:
        return not self.is_closing and name in self._replica.endpoints and version in ("", MODEL_VERSION)

    def metadata(self, name: str, version: str) -> dict[str, Any]:
        endpoint = self._endpoint(name, version)
        inputs, outputs = (
            [spec._asdict() for spec in specs] for specs in (endpoint.signature.describe(), endpoint.outputs)
        )
        return {"name": name, "versions": [MODEL_VERSION], "platform": _PLATFORM, "inputs": inputs, "outputs": outputs}

    def model_config(self, name: str, version: str) -> dict[str, Any]:
        """Unlike the metadata, this can list the optional inputs."""
        endpoint = self._endpoint(name, version)
        inputs = [_config(spec) for spec in endpoint.signature.describe()]
        inputs += [
            _config(TensorSpec(one, "INT64", (-1,)), optional=True) for one in sorted(endpoint.signature.optional)
        ]
        return {"name": name, "platform": _PLATFORM, "input": inputs, "output": [*map(_config, endpoint.outputs)]}

    def index(self) -> list[dict[str, str]]:
        state = {"version": MODEL_VERSION, "state": "READY", "reason": self._replica.status.problem}
        return [{"name": name, **state} for name in self._replica.endpoints]

    async def infer(
        self,
        protocol: str,
        size: int,
        parse: Callable[[], InferRequest],
        render: Callable[[InferRequest, InferReply], T],
    ) -> T:
        """Takes a request of `size` bytes from its arrival to its reply."""
        start, model, code = time.perf_counter(), "", StatusCode.CANCELLED
        self._replica.pacer.last_request = start
        self._queued += 1
        self._queued_bytes += size
        try:
            self._shed_load()
            request = await _off_loop_if_large(size, parse)
            endpoint, model = self._endpoint(request.model, request.version), request.model
            log = self._replica.request_log if model == DEFAULT else None
            request = with_id(request) if log else request
            examples = await _off_loop_if_large(size, endpoint.signature.encode, request.inputs, request.contents)
            timeout = min(request.timeout or self._options.timeout, self._options.timeout)
            outputs = await self._outputs(endpoint, examples, request, start + timeout)
            reply_bytes = sum(values.nbytes for values in outputs.values())
            reply = await _off_loop_if_large(
                reply_bytes, render, request, InferReply(outputs, self._replica.status.version)
            )
            if log:
                log.add(request.id, examples)
            code = StatusCode.OK
            return reply
        except Exception as error:
            refusal = as_rpc_error(error)
            code = refusal.code
            raise refusal from None
        finally:
            self._queued -= 1
            self._queued_bytes -= size
            self._metrics.count_request(protocol, model, code.name, time.perf_counter() - start)

    def _shed_load(self) -> None:
        options = self._options
        if self.is_closing:
            raise RpcError(StatusCode.UNAVAILABLE, "the server is shutting down")
        if self._queued > options.max_queue or self._queued_bytes > LARGEST_QUEUED * options.max_request_bytes:
            raise RpcError(StatusCode.UNAVAILABLE, f"the queue is full, with {self._queued - 1:,} requests")

    def _endpoint(self, name: str, version: str) -> Endpoint:
        endpoints = self._replica.endpoints
        if not endpoints:
            raise RpcError(StatusCode.UNAVAILABLE, self._replica.status.problem or "no version has been loaded yet")
        if name not in endpoints:
            raise RpcError(StatusCode.NOT_FOUND, f"unknown model {shown(name)}; the models are {list(endpoints)}")
        if version not in ("", MODEL_VERSION):
            raise RpcError(
                StatusCode.NOT_FOUND, f"model {name!r} has only version {MODEL_VERSION}, not {shown(version)}"
            )
        return endpoints[name]

    async def _outputs(self, endpoint: Endpoint, examples: Examples, request: InferRequest, deadline: float) -> Outputs:
        known = [spec.name for spec in endpoint.outputs]
        for name in request.outputs:
            if name not in known:
                raise ValueError(f"unknown output {shown(name)}; the model returns {known}")
        if examples.rows:
            outputs = await self._batcher.run(endpoint, examples, deadline - time.perf_counter())
        else:
            outputs = {name: np.empty((0, *shape[1:]), NUMBERS[datatype]) for name, datatype, shape in endpoint.outputs}
        return {name: outputs[name] for name in request.outputs} or outputs


def _config(spec: TensorSpec, **more: bool) -> dict[str, Any]:
    return {"name": spec.name, "data_type": f"TYPE_{spec.datatype}", "dims": spec.shape, **more}


async def _off_loop_if_large(size: int, work: Callable[..., T], *arguments: Any) -> T:
    return work(*arguments) if size <= _INLINE_BYTES else await asyncio.to_thread(work, *arguments)
