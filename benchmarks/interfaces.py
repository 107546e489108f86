"""Lookups over gRPC and HTTP, and short commands, each beside plain torch behind the same interface.

python -m benchmarks.interfaces [--record]

The allowances are those of benchmarks.corners. The plain servers check nothing, and get row numbers or a dict of texts.
"""

import argparse
import asyncio
import http.client
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import grpc
import numpy as np
import torch
import tritonclient.grpc as triton
from aiohttp import web
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor

import gpuemb
from benchmarks.corners import Calls, measure, print_worst_first
from benchmarks.parameter_server import child
from benchmarks.timing import record
from benchmarks.train_file import write_criteo
from gpuemb.cli.allocator import keep_freed_memory
from gpuemb.rpc.lifecycle import announce

CPU = torch.device("cpu")
ROWS, DIMS = 200_000, (7, 200)
SIZES = {"gRPC": (1, 300, 50_000), "gRPC, text ids": (1, 300, 50_000), "HTTP": (1, 300, 5000)}


def weights() -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {f"dim{dim}": torch.randn(ROWS, dim, generator=generator) for dim in DIMS}


def text_of(row: int) -> bytes:
    return b"user-%d" % row


class Plain(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self) -> None:
        self._weights, self._rows = weights(), {text_of(row): row for row in range(ROWS)}

    def _read(self, name: str, rows: Any) -> tuple[np.ndarray, dict[str, Any]]:
        values = torch.nn.functional.embedding(torch.tensor(rows), self._weights[name]).numpy()
        return values, {"name": "embeddings", "datatype": "FP32", "shape": values.shape}

    def ModelInfer(self, request: Any, context: Any) -> Any:
        (raw,), is_text = request.raw_input_contents, request.inputs[0].datatype == "BYTES"
        rows = [self._rows[text] for text in deserialize_bytes_tensor(raw)] if is_text else np.frombuffer(raw, np.int64)
        values, output = self._read(request.model_name, rows)
        return service_pb2.ModelInferResponse(outputs=[output], raw_output_contents=[values.tobytes()])

    async def infer(self, request: web.Request) -> web.Response:
        values, output = self._read(request.match_info["model"], (await request.json())["inputs"][0]["data"])
        return web.json_response({"outputs": [output | {"data": values.ravel().tolist()}]})


async def serve_plainly() -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    plain, app, server = Plain(), web.Application(), grpc.server(ThreadPoolExecutor(1))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(plain, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    app.router.add_post("/v2/models/{model}/infer", plain.infer)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    announce(grpc=f"127.0.0.1:{port}", http=f"127.0.0.1:{runner.addresses[0][1]}")
    await asyncio.Event().wait()


def caller(addresses: dict[str, str], interface: str, table: str, rows: np.ndarray) -> tuple[Callable[[int], Any], Any]:
    """A call that leaves the reply undecoded, and the rows that it gives."""
    if interface == "HTTP":
        connection = http.client.HTTPConnection(addresses["http"])
        body = json.dumps(
            {"inputs": [{"name": "ids", "datatype": "INT64", "shape": rows.shape, "data": rows.tolist()}]}
        )

        def post(_: int) -> bytes:
            connection.request("POST", f"/v2/models/{table}/infer", body.encode())
            return connection.getresponse().read()

        return post, np.float32(json.loads(post(0))["outputs"][0]["data"]).reshape(len(rows), -1)
    client, is_text = triton.InferenceServerClient(addresses["grpc"]), "text" in interface
    ids = triton.InferInput("ids", rows.shape, "BYTES" if is_text else "INT64")
    ids.set_data_from_numpy(np.array([*map(text_of, rows)], object) if is_text else rows)
    return lambda _: client.infer(table, [ids]), client.infer(table, [ids]).as_numpy("embeddings")


def served_cases(directory: Path) -> Iterator[tuple[str, Calls]]:
    tables = weights()
    model = gpuemb.EmbeddingCollection([gpuemb.TableConfig(name, one.shape[1]) for name, one in tables.items()])
    for name, weight in tables.items():
        for ids in (torch.arange(ROWS), gpuemb.hash_ids([*map(text_of, range(ROWS))])):
            model.tables[name].write(ids, weight)
    gpuemb.save(directory, model)
    commands = [
        ["gpuemb", "serve", str(directory), "--port", "0", "--http-port", "0", "--device", "cpu"],
        ["benchmarks.interfaces", "--serve-plainly"],
    ]
    with ExitStack() as stack:
        lines = [stack.enter_context(child(sys.executable, "-m", *command)).readline() for command in commands]
        servers = [dict(part.split("=") for part in line.split()[1:]) for line in lines]
        while not triton.InferenceServerClient(servers[0]["grpc"]).is_server_ready():
            pass
        for interface, sizes in SIZES.items():
            for name, size in ((name, size) for name in tables for size in sizes):
                rows = np.random.default_rng(size).integers(ROWS, size=size)
                (ours, first), (theirs, second) = (caller(one, interface, name, rows) for one in servers)
                for values in (first, second):
                    np.testing.assert_array_equal(values, tables[name][rows])
                yield f"{interface}: {name}, ids={size}", (ours, theirs)


def run_python(*arguments: object) -> Callable[[int], object]:
    run = partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return lambda _: run()


def command_cases(scratch: Path) -> Iterator[tuple[str, Calls]]:
    for rows in (1000, 200_000):
        write_criteo(path := scratch / f"{rows}.tsv", rows)
        ours = run_python("-m", "gpuemb", "train", path, "--format=criteo", "--device=cpu", "--batch-size=4096")
        yield f"train: rows={rows}", (ours, run_python("-m", "benchmarks.train_file", "--tuned", "--pandas", path))
    torch.save(weights(), saved := scratch / "weights.pt")
    listing = "import sys, torch; print({name: one.shape for name, one in torch.load(sys.argv[1], mmap=True).items()})"
    yield "inspect", (run_python("-m", "gpuemb", "inspect", scratch / "model"), run_python("-c", listing, saved))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--serve-plainly", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve_plainly:
        return asyncio.run(serve_plainly())
    with TemporaryDirectory(prefix="gpuemb-") as scratch:
        results = {name: measure(calls, False, CPU) for name, calls in served_cases(Path(scratch, "model"))}
        results |= {name: measure(calls, name != "inspect", CPU) for name, calls in command_cases(Path(scratch))}
    print_worst_first(results)
    return record("interfaces", results, CPU) if options.record else None


if __name__ == "__main__":
    main()
