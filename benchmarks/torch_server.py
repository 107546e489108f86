"""The peer of benchmarks.interfaces: plain torch tables, and a model over them, behind gRPC and HTTP.

It checks nothing, and gets row numbers, or texts that it finds in a dict.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import torch
from aiohttp import web
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor

from gpuemb.cli.allocator import keep_freed_memory
from gpuemb.models import ClickModel, ModelSpec
from gpuemb.rpc.lifecycle import announce

ROWS, DIMS = 200_000, (7, 200)
SPEC = ModelSpec(["user", "item", "shop"], ["price"], network="dlrm", dim=24)


def weights() -> dict[str, torch.Tensor]:
    """Of the tables that are looked up, and of the model's."""
    generator = torch.Generator().manual_seed(0)
    dims = {f"dim{dim}": dim for dim in DIMS} | dict.fromkeys(SPEC.features, SPEC.dim)
    return {name: torch.randn(ROWS, dim, generator=generator) for name, dim in dims.items()}


def empty_model() -> ClickModel:
    """With the same dense weights in every process."""
    torch.manual_seed(0)
    return ClickModel(SPEC).eval().requires_grad_(False)


def text_of(row: int) -> bytes:
    return b"user-%d" % row


class Plain(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self) -> None:
        self._weights, self._model = weights(), empty_model()
        self._rows = {text_of(row): row for row in range(ROWS)}

    def _read(self, table: str, rows: Any) -> torch.Tensor:
        return torch.nn.functional.embedding(torch.tensor(rows), self._weights[table])

    def _answer(self, model: str, inputs: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        if model == "default":
            embeddings = torch.stack([self._read(name, inputs[name]) for name in SPEC.features], 1)
            dense = self._model.dense_inputs(torch.stack([torch.tensor(inputs[name]) for name in SPEC.dense], 1))
            name, values = "score", self._model.network(embeddings, dense).sigmoid().numpy()
        else:
            name, values = "embeddings", self._read(model, inputs["ids"]).numpy()
        return values, {"name": name, "datatype": "FP32", "shape": values.shape}

    def _decode(self, datatype: str, raw: bytes) -> Any:
        if datatype == "BYTES":
            return [self._rows[text] for text in deserialize_bytes_tensor(raw)]
        return np.frombuffer(raw, np.int64 if datatype == "INT64" else np.float32)

    def ModelInfer(self, request: Any, context: Any) -> Any:
        pairs = zip(request.inputs, request.raw_input_contents, strict=True)
        inputs = {tensor.name: self._decode(tensor.datatype, raw) for tensor, raw in pairs}
        values, output = self._answer(request.model_name, inputs)
        return service_pb2.ModelInferResponse(outputs=[output], raw_output_contents=[values.tobytes()])

    async def infer(self, request: web.Request) -> web.Response:
        inputs = {tensor["name"]: tensor["data"] for tensor in (await request.json())["inputs"]}
        values, output = self._answer(request.match_info["model"], inputs)
        return web.json_response({"outputs": [output | {"data": values.ravel().tolist()}]})


async def serve() -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    plain, app, server = Plain(), web.Application(client_max_size=1 << 24), grpc.server(ThreadPoolExecutor(1))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(plain, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    app.router.add_post("/v2/models/{model}/infer", plain.infer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    announce(grpc=f"127.0.0.1:{port}", http=f"127.0.0.1:{runner.addresses[0][1]}")
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve())
