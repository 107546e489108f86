"""The GPU workloads that other dynamic tables publish: unpooled and tiered steps, bulk reads and writes; and scans.

python -m benchmarks.sequence --device cuda [--scale 0.01] [--record] [sequence] [tiered] [bulk] [scan] [interactions]
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import gpuemb
from benchmarks.timing import compare, copy_bandwidth, record, time_calls
from benchmarks.workloads import power_law_ranks, raw_ids
from gpuemb.models import interactions
from gpuemb.table import changes

TABLES, DIM, BATCHES = 10, 128, 100
KEYS = [f"t{index}" for index in range(TABLES)]
STATE_FLOATS = {"SGD": 0, "Adam": 2 * DIM}
Results = dict[str, float]


def sequence_rows(scale: float, size: int, seed: int, device: torch.device) -> torch.Tensor:
    """[batches, tables, ids]: row numbers."""
    rng, count = np.random.default_rng(seed), round(104_857 * scale)
    ranks = (power_law_ranks(rng, round(size * scale), TABLES * count) for _ in range(BATCHES))
    return torch.stack([torch.from_numpy(part).view(TABLES, -1).to(device) for part in ranks])


def as_batches(rows: torch.Tensor) -> list[gpuemb.JaggedBatch]:
    lengths = torch.full((TABLES,), rows.shape[2], device=rows.device)
    return [gpuemb.JaggedBatch(KEYS, raw_ids(part).view(-1), lengths) for part in rows]


class Sequence:
    def __init__(self, rule: str, batch: gpuemb.JaggedBatch, hbm_limit: int | None = None) -> None:
        configs, device = [gpuemb.TableConfig(key, DIM) for key in KEYS], batch.values().device
        self.module = gpuemb.EmbeddingCollection(configs, device=device, hbm_limit=hbm_limit)
        self.optimizer = getattr(gpuemb.optim, rule)(self.module, lr=0.01)
        self.gradients = [torch.randn(length, DIM, device=device) for length in batch.length_per_key()]

    def step(self, batches: list[gpuemb.JaggedBatch], index: int) -> None:
        torch.autograd.backward([rows.values() for rows in self.module(batches[index]).values()], self.gradients)
        self.optimizer.step()

    def check_rows(self, expected: int) -> None:
        if (rows := sum(len(table) for table in self.module.tables.values())) != expected:
            raise RuntimeError(f"expected {expected:,} rows, got {rows:,}")


def distinct_rows(batches: list[gpuemb.JaggedBatch]) -> int:
    by_table = torch.cat([batch.values().view(TABLES, -1) for batch in batches], 1)
    return sum(len(ids.unique()) for ids in by_table)


def median_ms(call: Callable[[int], object], count: int, device: torch.device) -> float:
    return compare({"": call}, count, device, 3)[""]["ms"]


def dense_baseline(rows: torch.Tensor) -> Results:
    """All tables as one sparse nn.Embedding, with ready-made row numbers."""
    size, device = int(rows.max()) + 1, rows.device
    rows = (rows + size * torch.arange(TABLES, device=device)[:, None]).flatten(1)
    module = torch.nn.Embedding(TABLES * size, DIM, sparse=True, device=device)
    gradient, results = torch.randn(rows.shape[1], DIM, device=device), {}

    def step(optimizer: torch.optim.Optimizer, index: int) -> None:
        module(rows[index]).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    for rule, kind in [("SGD", torch.optim.SGD), ("Adam", torch.optim.SparseAdam)]:
        results[f"torch_{rule}_ms"] = median_ms(partial(step, kind(module.parameters(), lr=0.01)), BATCHES, device)
    module.requires_grad_(False)
    return results | {"torch_inference_ms": median_ms(lambda index: module(rows[index]), BATCHES, device)}


def sequence(scale: float, device: torch.device) -> Results:
    """`least_bytes` counts ids twice, outputs and gradients once, each distinct row three times and its state twice."""
    rows = sequence_rows(scale, 1_677_720, 0, device)
    batches, results = as_batches(rows), dense_baseline(rows)
    count, distinct = rows[0].numel(), distinct_rows(batches[:1])
    for rule, floats in STATE_FLOATS.items():
        run = Sequence(rule, batches[0])
        results[f"{rule}_ms"] = median_ms(partial(run.step, batches), BATCHES, device)
        results[f"{rule}_least_bytes"] = count * (16 + 8 * DIM) + distinct * (12 * DIM + 8 * floats)
        run.check_rows(distinct_rows(batches))
        if device.type == "cuda":
            with torch.cuda.profiler.profile():  # the step that Nsight Compute sees
                run.step(batches, 0)
    module = run.module.eval().requires_grad_(False)
    results["inference_ms"] = median_ms(lambda index: module(batches[index]), BATCHES, device)
    results["inference_least_bytes"] = count * (8 + 4 * DIM) + distinct * 4 * DIM
    every_row = torch.ones((), device=device).expand(len(batches[0].values()), DIM)
    results["write_outputs_ms"] = median_ms(lambda _: every_row.contiguous(), BATCHES, device)
    return results


def tiered(scale: float, device: torch.device) -> Results:
    """HBM for 80% of the rows that the batches touch: replayed, then on fresh batches."""
    batches, fresh = (as_batches(sequence_rows(scale, 26_843_544, seed, device)) for seed in (0, 1))
    rows, results = distinct_rows(batches), {}
    for rule, floats in STATE_FLOATS.items():
        run = Sequence(rule, batches[0], int(rows * (0.8 * 4 * (DIM + floats) + 64)))
        results[f"{rule}_ms"] = median_ms(partial(run.step, batches), BATCHES, device)
        run.check_rows(rows)
        stats = [table.stats() for table in run.module.tables.values()]
        results[f"{rule}_share_in_hbm"] = sum(one["hbm_rows"] for one in stats) / rows
        results[f"{rule}_hit_rate"] = sum(one["hbm_hit_rate"] for one in stats) / TABLES
        results[f"{rule}_fresh_ms"] = time_calls(partial(run.step, fresh), BATCHES, device)
        del run
    return results


def bulk(scale: float, device: torch.device) -> Results:
    """Batches of 1M ids, 60% of them present, on 64M rows of dim 32."""
    size, count = round(2**26 * scale), round(2**20 * scale)
    table, values = gpuemb.Embedding(32, device=device).table, torch.randn(count, 32, device=device)
    for rows in torch.arange(size, device=device).split(count):
        table.write(raw_ids(rows), values[: len(rows)])
    numbers = torch.randint(size, (20, count), device=device)
    absent = torch.rand(numbers.shape, device=device) >= 0.6
    ids = raw_ids(torch.where(absent, size + torch.arange(numbers.numel(), device=device).view_as(numbers), numbers))
    if not torch.equal(table.contains(ids), ~absent):
        raise RuntimeError("the table holds other ids than were written")
    read_ms = median_ms(lambda index: table.read(ids[index]), len(ids), device)
    write_ms = []
    for _ in range(3):  # the first round grows the table
        write_ms.append(time_calls(lambda index: table.write(ids[index], values), len(ids), device))
        table.erase(ids[absent])
    return {"read_g_ids_per_s": count / read_ms / 1e6, "write_g_ids_per_s": count / min(write_ms[1:]) / 1e6}


def scan(scale: float, device: torch.device) -> Results:
    """Over 100M rows: for those that have expired, which is none, and for 100k scattered ones that have changed."""
    size, changed = round(10**8 * scale), round(10**5 * scale)
    table = gpuemb.Embedding(1, device=device, ttl=3600).table
    for rows in torch.arange(size, device=device).split(1 << 20):
        table.write(raw_ids(rows), rows[:, None].float())
    stamp, rows = changes.mark(table.group).stamp, torch.randperm(size, device=device)[:changed]
    table.write(raw_ids(rows), rows[:, None].float())
    with table.group.session():
        if (table.expire(), len(table.storage.select_rows(stamp))) != (0, changed):
            raise RuntimeError("the scans found other rows than were changed")
        return {
            "expiry_ms": median_ms(lambda _: table.expire(), 5, device),
            "changes_ms": median_ms(lambda _: table.storage.select_rows(stamp), 5, device),
        }


def plain_fm(x: torch.Tensor) -> torch.Tensor:
    return x[..., 0].sum(1) + 0.5 * (x.sum(1).square() - x.square().sum(1))[:, 1:].sum(1)


def plain_dot(x: torch.Tensor) -> torch.Tensor:
    rows, columns = torch.tril_indices(x.shape[1], x.shape[1], -1, device=x.device)
    return (x @ x.mT)[:, rows, columns]


def fused_interactions(scale: float, device: torch.device) -> Results:
    """Forward and backward on Criteo's shape, against eager and compiled torch."""
    x, results = torch.randn(round(65_536 * scale), 27, 64, device=device, requires_grad=True), {}
    for name, ours, plain in [
        ("fm", interactions.fm_interaction, plain_fm),
        ("dot", interactions.dot_interaction, plain_dot),
    ]:
        expected = plain(x)
        torch.testing.assert_close(ours(x), expected, rtol=1e-2, atol=0.1)
        gradient = torch.randn_like(expected)
        for kind, function in [("gpuemb", ours), ("eager", plain), ("compiled", torch.compile(plain))]:
            call: Any = lambda _, function=function, gradient=gradient: torch.autograd.grad(function(x), x, gradient)  # noqa: E731
            results[f"{name}_{kind}_ms"] = median_ms(call, 20, device)
    return results


def host_link_bandwidth(device: torch.device) -> float:
    source, target = torch.ones(1 << 28).pin_memory(), torch.empty(1 << 28, device=device)
    return source.nbytes / median_ms(lambda _: target.copy_(source, non_blocking=True), 2, device) * 1000


def bandwidth_shares(results: Results) -> Results:
    names = [key.removesuffix("_least_bytes") for key in results if key.endswith("_least_bytes")]
    rates = {name: 1000 * results[f"{name}_least_bytes"] / results[f"{name}_ms"] for name in names}
    return {f"{name}_bandwidth_share": rate / results["copy_bytes_per_s"] for name, rate in rates.items()}


CASES = {"sequence": sequence, "tiered": tiered, "bulk": bulk, "scan": scan, "interactions": fused_interactions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    bandwidth = {"copy_bytes_per_s": copy_bandwidth(options.device), "scale": options.scale}
    if options.device.type == "cuda":
        bandwidth["host_link_bytes_per_s"] = host_link_bandwidth(options.device)
    for name in options.names or CASES:
        results = CASES[name](options.scale, options.device) | bandwidth
        results |= bandwidth_shares(results)
        print(name, {key: float(f"{value:.4g}") for key, value in results.items()}, flush=True)
        if options.record:
            record(name, results, options.device)


if __name__ == "__main__":
    main()
