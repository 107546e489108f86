"""DeepFM on Criteo's shape, end to end: a training step from host memory, and a request over gRPC.

python -m benchmarks.gpu_check_deepfm --device cuda [--scale 0.01] [--record]

The one client shares the server's process. It is gpuemb's own, since an offline machine may have no tritonclient.
"""

import argparse
from collections.abc import Iterator
from contextlib import closing, contextmanager
from tempfile import TemporaryDirectory

import numpy as np
import torch

import gpuemb
from benchmarks.timing import compare, record
from benchmarks.workloads import CRITEO_SIZES, Workload, make_batches
from gpuemb.data.batch import Batch
from gpuemb.models import ClickModel, ModelSpec
from gpuemb.rpc.client import Client
from gpuemb.rpc.security import Listener
from gpuemb.serving.building import Recipe
from gpuemb.serving.directory import DirectorySource
from gpuemb.serving.grpc_api import SERVICE
from gpuemb.serving.messages import MESSAGES
from gpuemb.serving.options import ServeOptions
from gpuemb.serving.server import Server
from gpuemb.training.saved import model_extras
from gpuemb.training.scoring import predict
from gpuemb.training.trainer import Trainer

SPEC = ModelSpec([f"C{number}" for number in range(26)], [f"I{number}" for number in range(13)])
BATCHES = 20
Times = dict[str, dict[str, float]]


def examples(rows: int) -> list[Batch]:
    batches = make_batches(Workload(CRITEO_SIZES, (SPEC.dim,) * len(CRITEO_SIZES), rows), BATCHES)
    ids = (gpuemb.JaggedBatch(SPEC.features, batch.ids, batch.lengths) for batch in batches)
    return [Batch(one, torch.rand(rows, len(SPEC.dense)), torch.rand(rows).round(), None) for one in ids]


def training(model: ClickModel, rows: int, device: torch.device) -> Times:
    trainer, batches = Trainer(model, batch_size=rows, lr=0.05, dense_lr=0.001), examples(rows)
    times = compare({f"step of {rows}": lambda index: trainer.step(batches[index])}, BATCHES, device)
    trainer.refuse_divergence()
    return times


@contextmanager
def served(model: ClickModel, device: torch.device) -> Iterator[Client]:
    with TemporaryDirectory(prefix="gpuemb-") as directory:
        gpuemb.save(directory, model, extras=model_extras(model))
        with (
            closing(Server(DirectorySource(directory, Recipe(device)), Listener(), 0, 0, ServeOptions())) as server,
            closing(Client(server.address, SERVICE)) as client,
        ):
            yield client


def as_request(batch: Batch) -> bytes:
    kinds = dict.fromkeys(SPEC.features, "INT64") | dict.fromkeys(SPEC.dense, "FP32")
    inputs = [MESSAGES["Tensor"](name=name, datatype=kind, shape=[len(batch)]) for name, kind in kinds.items()]
    columns = [*batch.ids.values().view(-1, len(batch)), *batch.dense.T]
    request = MESSAGES["InferRequest"](
        model_name="default",
        inputs=[one.SerializeToString() for one in inputs],
        raw_input_contents=[column.numpy().tobytes() for column in columns],
    )
    return bytes(request.SerializeToString())


def serving(model: ClickModel, client: Client, rows: int, device: torch.device) -> Times:
    batches = examples(rows)
    requests = [as_request(batch) for batch in batches]

    def scores(index: int) -> np.ndarray:
        reply = MESSAGES["InferResponse"].FromString(client.call("ModelInfer", requests[index]))
        return np.frombuffer(reply.raw_output_contents[0], np.float32)

    np.testing.assert_allclose(scores(0), predict(model, batches[0]).sigmoid().cpu(), atol=1e-4)
    return compare({f"request of {rows}": scores}, BATCHES, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows of batches and large requests")
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    device, model, results = options.device, ClickModel(SPEC, device=options.device), Times()
    for rows in (2048, 65_536):
        results |= training(model, round(rows * options.scale), device)
    with served(model, device) as client:
        for rows in (16, round(4096 * options.scale)):
            results |= serving(model, client, rows, device)
    for name, times in results.items():
        print(f"{name}: " + "{:.3f} ms ({:.3f} to {:.3f})".format(*times.values()))
    if options.record:
        record("deepfm", results, device)


if __name__ == "__main__":
    main()
