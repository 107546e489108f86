"""`gpuemb train` on a generated Criteo-format file, against pandas + nn.Embedding under the same network.

    python -m benchmarks.train_file --rows 5000000

Each run is a fresh process, timed from start to exit, that reads the file, trains one epoch on the first 80%
and scores the rest. `pandas` is the usual recipe: the default parser and a sparse table for each feature.
`pandas_tuned` has its best settings: the Arrow parser, one table for all features, gpuemb's memory settings.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from benchmarks.timing import record
from benchmarks.workloads import CRITEO_SIZES
from gpuemb.cli.allocator import collect_garbage_rarely, keep_freed_memory
from gpuemb.data.layout import FORMATS
from gpuemb.data.synthetic import power_law
from gpuemb.models import DeepFM, ModelSpec
from gpuemb.models.layers import DenseInputs
from gpuemb.training.metrics import Metrics
from gpuemb.training.options import TrainOptions

CRITEO = FORMATS["criteo"]
BATCH = 4096


def write_criteo(path: Path, rows: int) -> None:
    """Power-law ids with Criteo's table sizes, empty cells, and a label that can be learned."""
    import pyarrow as pa
    from pyarrow import csv

    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for first in range(0, rows, 1 << 16):
            count = min(1 << 16, rows - first)
            columns, logits = [], np.full(count, -2.0)
            for _ in CRITEO.dense:
                numbers = random.lognormal(2, 1.5, count).astype(np.int64) - 1
                logits += 0.03 * np.log(numbers + 2)
                columns.append(pa.array(numbers, mask=random.random(count) < 0.2))
            for column, size in enumerate(CRITEO_SIZES):
                ids = (power_law(random, size, count) + column * 10**8) * 2654435761 % 2**32
                logits += 0.3 * np.sin(ids)
                text = np.frombuffer(ids.astype(">u4").tobytes().hex().encode(), "S8")
                columns.append(pa.array(text, pa.string(), mask=random.random(count) < 0.05))
            labels = (random.logistic(size=count) < logits).astype(np.int8)
            options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
            csv.write_csv(pa.table([labels, *columns], names=CRITEO.columns), file, options)


def train_with_pandas(path: Path, tuned: bool) -> dict[str, Any]:
    import pandas as pd

    if tuned:
        keep_freed_memory()
        collect_garbage_rarely()
    frame = pd.read_csv(path, sep="\t", names=CRITEO.columns, engine="pyarrow" if tuned else "c")
    labels = torch.tensor(frame[CRITEO.label].to_numpy(np.float32))
    dense = torch.tensor(np.ascontiguousarray(frame[CRITEO.dense].to_numpy(np.float32)))
    # An empty cell's code is -1.
    ids = torch.stack([torch.from_numpy(pd.factorize(frame.pop(name))[0] + 1) for name in CRITEO.features], 1)
    del frame
    sizes = ids.amax(0) + 1
    if tuned:
        ids += sizes.cumsum(0) - sizes

    torch.manual_seed(0)
    spec, cut = ModelSpec(CRITEO.features, CRITEO.dense), len(ids) - round(len(ids) * TrainOptions().holdout_share)
    tables = torch.nn.ModuleList(
        torch.nn.Embedding.from_pretrained(torch.empty(size, spec.dim).normal_(std=0.01), freeze=False, sparse=True)
        for size in ([int(sizes.sum())] if tuned else sizes.tolist())
    )

    def embed(ids: torch.Tensor) -> torch.Tensor:
        if tuned:
            return tables[0](ids)
        return torch.stack([table(column) for table, column in zip(tables, ids.T, strict=True)], 1)

    inputs = DenseInputs(len(spec.dense))
    inputs.fit(dense[: 1 << 16])
    network = DeepFM(len(spec.features), spec.dim, inputs.width, spec.hidden)
    optimizers = [
        torch.optim.Adagrad(tables.parameters(), TrainOptions.lr),
        torch.optim.Adam(network.parameters(), TrainOptions.dense_lr, fused=True),
    ]

    def batches(rows: slice) -> Any:
        return zip(*(tensor[rows].split(BATCH) for tensor in (ids, dense, labels)), strict=True)

    for some_ids, numbers, clicks in batches(slice(cut)):
        logits = network(embed(some_ids), inputs(numbers))
        torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    metrics = Metrics()
    with torch.no_grad():
        for some_ids, numbers, clicks in batches(slice(cut, None)):
            metrics.add(network(embed(some_ids), inputs(numbers)), clicks)
    return {"examples": len(ids), "auc": metrics.auc}


def measure(arguments: list[str]) -> dict[str, Any]:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(arguments)} failed")
    return json.loads(output) | {"seconds": time.perf_counter() - started, "peak_mib": usage.ru_maxrss >> 10}


def compare(path: Path, rows: int, repeats: int) -> dict[str, Any]:
    commands = {
        "gpuemb": [
            "-m",
            "gpuemb",
            "train",
            "--format=criteo",
            "--device=cpu",
            f"--batch-size={BATCH}",
            "--json",
        ],
        "pandas": ["-m", "benchmarks.train_file", "--pandas"],
        "pandas_tuned": ["-m", "benchmarks.train_file", "--tuned", "--pandas"],
    }
    # Taking turns spreads any change in the machine's load over all three.
    rounds = [{name: measure([*command, str(path)]) for name, command in commands.items()} for _ in range(repeats)]
    result: dict[str, Any] = {
        "rows": rows,
        "file_mib": path.stat().st_size >> 20,
        "threads": torch.get_num_threads(),
    }
    for name in commands:
        runs = [each[name] for each in rounds]
        if any(run["examples"] != rows or run["auc"] < 0.55 for run in runs):
            raise SystemExit(f"{name} lost rows or did not learn: {runs}")
        seconds = [round(run["seconds"], 2) for run in runs]
        result[name] = {
            "median_seconds": statistics.median(seconds),
            "seconds": seconds,
            "peak_mib": max(run["peak_mib"] for run in runs),
            "auc": round(runs[0]["auc"], 4),
        }
    ours = result["gpuemb"]["median_seconds"]
    speedups = {name: round(result[name]["median_seconds"] / ours, 2) for name in ("pandas", "pandas_tuned")}
    return result | {"speedup_over": speedups}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pandas", type=Path, metavar="FILE", help="only run the baseline, on this file")
    parser.add_argument("--tuned", action="store_true", help="with --pandas: use its best settings")
    parser.add_argument("--record", action="store_true")
    arguments = parser.parse_args()
    if arguments.pandas:
        print(json.dumps(train_with_pandas(arguments.pandas, arguments.tuned)))
        return
    with TemporaryDirectory(prefix="gpuemb-") as scratch:
        path = Path(scratch, "criteo.tsv")
        write_criteo(path, arguments.rows)
        results = compare(path, arguments.rows, arguments.repeats)
    print(json.dumps(results, indent=2))
    if arguments.record:
        record("train_file", results, torch.device("cpu"))


if __name__ == "__main__":
    main()
