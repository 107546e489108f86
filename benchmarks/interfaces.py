"""Lookups and scores over gRPC and HTTP, and short commands, each beside plain torch behind the same interface.

python -m benchmarks.interfaces [--record]

The allowances are those of benchmarks.corners.
"""

import argparse
import http.client
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import tritonclient.grpc as triton

import gpuemb
from benchmarks.corners import measure, print_worst_first
from benchmarks.parameter_server import child
from benchmarks.timing import Calls, record
from benchmarks.torch_server import DIMS, ROWS, SPEC, empty_model, text_of, weights
from benchmarks.train_file import write_criteo
from gpuemb.training.saved import model_extras

CPU = torch.device("cpu")
SIZES = {"gRPC": (1, 300, 50_000), "gRPC, text ids": (1, 300, 50_000), "HTTP": (1, 300, 5000)}
DATATYPES = {"i": "INT64", "f": "FP32", "O": "BYTES"}
Inputs = dict[str, np.ndarray]


def caller(addresses: dict[str, str], interface: str, model: str, inputs: Inputs) -> tuple[Callable[[int], Any], Any]:
    """A call that leaves the reply undecoded, and the values that it gives."""
    if interface == "HTTP":
        connection = http.client.HTTPConnection(addresses["http"])
        tensors = [
            {"name": name, "datatype": DATATYPES[one.dtype.kind], "shape": one.shape, "data": one.tolist()}
            for name, one in inputs.items()
        ]
        body = json.dumps({"inputs": tensors}).encode()

        def post(_: int) -> bytes:
            connection.request("POST", f"/v2/models/{model}/infer", body)
            return connection.getresponse().read()

        return post, np.float32(json.loads(post(0))["outputs"][0]["data"])
    client = triton.InferenceServerClient(addresses["grpc"])
    request = [
        triton.InferInput(name, one.shape, DATATYPES[one.dtype.kind]).set_data_from_numpy(one)
        for name, one in inputs.items()
    ]
    first = client.infer(model, request).as_numpy("score" if model == "default" else "embeddings")
    return lambda _: client.infer(model, request), first.ravel()


def inputs_for(model: str, interface: str, size: int) -> Inputs:
    rng, inputs = np.random.default_rng(size), {}
    for name in SPEC.features if model == "default" else ["ids"]:
        rows = rng.integers(ROWS, size=size)
        inputs[name] = np.array([*map(text_of, rows)], object) if "text" in interface else rows
    return inputs | {name: rng.random(size, np.float32) for name in SPEC.dense if model == "default"}


def save_models(scratch: Path) -> None:
    """Each row goes under its number and under its text."""
    lookups = gpuemb.EmbeddingCollection([gpuemb.TableConfig(f"dim{dim}", dim) for dim in DIMS])
    scorer, texts = empty_model(), gpuemb.hash_ids([*map(text_of, range(ROWS))])
    for name, weight in weights().items():
        for ids in (torch.arange(ROWS), texts):
            (lookups.tables | scorer.embeddings.tables)[name].write(ids, weight)
    gpuemb.save(scratch / "tables", lookups)
    gpuemb.save(scratch / "scorer", scorer, extras=model_extras(scorer))


@contextmanager
def server(*command: str) -> Iterator[dict[str, str]]:
    with child(sys.executable, "-m", *command) as output:
        yield dict(part.split("=") for part in output.readline().split()[1:])


def served_cases(directory: Path, models: list[str]) -> Iterator[tuple[str, Calls]]:
    options = ["--port", "0", "--http-port", "0", "--device", "cpu"]
    with server("gpuemb", "serve", str(directory), *options) as own, server("benchmarks.torch_server") as peer:
        while not triton.InferenceServerClient(own["grpc"]).is_server_ready():
            pass
        for interface, sizes in SIZES.items():
            for model, size in product(models, sizes):
                inputs = inputs_for(model, interface, size)
                (ours, first), (theirs, second) = (caller(one, interface, model, inputs) for one in (own, peer))
                np.testing.assert_allclose(first, second, rtol=0, atol=1e-5 * (model == "default"))
                case = f"scores, rows={size}" if model == "default" else f"{model}, ids={size}"
                yield f"{interface}: {case}", (ours, theirs)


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
    yield "inspect", (run_python("-m", "gpuemb", "inspect", scratch / "tables"), run_python("-c", listing, saved))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    with TemporaryDirectory(prefix="gpuemb-") as folder:
        save_models(scratch := Path(folder))
        lookups = served_cases(scratch / "tables", [f"dim{dim}" for dim in DIMS])
        served = chain(lookups, served_cases(scratch / "scorer", ["default"]))
        results = {name: measure(calls, False, CPU) for name, calls in served}
        results |= {name: measure(calls, name != "inspect", CPU) for name, calls in command_cases(scratch)}
    print_worst_first(results)
    return record("interfaces", results, CPU) if options.record else None


if __name__ == "__main__":
    main()
