"""Every operation beside its plain-torch equivalent, on inputs unlike the step workloads, worst ratio first.

python -m benchmarks.corners [--device cuda] [--record] [TEXT...]

A training step may not be slower than torch's. A lookup may take twice torch's time, plus 30 microseconds.
"""

import argparse
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch

import gpuemb
from benchmarks.contestants import Gpuemb, TorchSparse
from benchmarks.copy_cases import OPERATIONS, copy_calls
from benchmarks.timing import Calls, compare, first_touch_bandwidth, record, time_calls
from benchmarks.workloads import Workload, make_batches, power_law_ranks, raw_ids, scrambled

BATCHES = 4
# torch has no row-wise Adagrad or FTRL, so its Adagrad stands in.
OPTIMIZERS = {"SGD": "SGD", "Adagrad": "Adagrad", "RowwiseAdagrad": "Adagrad", "Adam": "SparseAdam", "Ftrl": "Adagrad"}


@dataclass(frozen=True)
class Case:
    ids: int = 50_000
    dim: int = 48
    rows: int = 500_000
    ids_per_bag: int = 5  # 0: unpooled
    pattern: str = "power law"
    mode: str = "sum"
    weighted: bool = False
    optimizer: str = "Adagrad"
    dtype: torch.dtype = torch.float32
    max_rows: int | None = None
    ttl: float | None = None
    admit_after: int = 1


CHANGES: list[dict[str, Any]] = [
    {},
    {"ids": 1, "ids_per_bag": 1},
    {"ids": 1, "ids_per_bag": 0},
    {"ids": 100},
    {"ids": 100, "ids_per_bag": 0, "optimizer": "SGD"},
    {"ids": 10_000_000, "dim": 8},
    *({"dim": dim} for dim in (1, 7, 24, 200)),
    {"dim": 1024, "rows": 100_000},
    {"ids_per_bag": 0},
    {"ids_per_bag": 0, "optimizer": "SGD"},
    {"ids_per_bag": 50_000},
    *({"pattern": pattern} for pattern in ("uniform", "one id", "sequential", "strided", "all new")),
    *({"mode": mode} for mode in ("mean", "max")),
    {"weighted": True},
    *({"optimizer": name} for name in OPTIMIZERS if name != "Adagrad"),
    *({"dtype": dtype} for dtype in (torch.float16, torch.bfloat16, torch.int8)),
    {"ttl": 3600},
    {"pattern": "all new", "admit_after": 2},
    {"pattern": "all new", "max_rows": 500_000},
]


def row_numbers(case: Case, batch: int) -> torch.Tensor:
    rng = np.random.default_rng(batch)
    if case.pattern == "power law":
        return torch.from_numpy(scrambled(power_law_ranks(rng, case.rows, case.ids), case.rows))
    if case.pattern in ("sequential", "strided"):
        return (torch.arange(case.ids) + batch * case.ids) % case.rows
    return torch.from_numpy(rng.integers(1 if case.pattern == "one id" else case.rows, size=case.ids))


def ids_of(case: Case, rows: torch.Tensor) -> torch.Tensor:
    return rows if case.pattern == "sequential" else rows << 32 if case.pattern == "strided" else raw_ids(rows)


def module_calls(case: Case, trains: bool, device: torch.device) -> Calls:
    weight = (10 * torch.randn(case.rows, case.dim, device=device)).to(case.dtype).float() / 16
    if case.dtype == torch.int8:
        weight[:, 0] = 127 / 16  # so that the rows' scale holds them exactly
    kind, options = ("EmbeddingBag", {"mode": case.mode}) if case.ids_per_bag else ("Embedding", {})
    theirs = getattr(torch.nn, kind).from_pretrained(weight, False, sparse=case.mode != "max", **options)
    retention = {"max_rows": case.max_rows, "ttl": case.ttl, "admit_after": case.admit_after}
    ours = getattr(gpuemb, kind).from_pretrained(
        weight, False, ids=ids_of(case, torch.arange(case.rows)), dtype=case.dtype, **retention, **options
    )
    rows = [row_numbers(case, batch).to(device) for batch in range(BATCHES)]
    ids = [ids_of(case, part) for part in rows]
    more = [torch.arange(0, case.ids, case.ids_per_bag, device=device)] if case.ids_per_bag else []
    more += [torch.rand(case.ids, device=device, requires_grad=trains)] * case.weighted
    expected = theirs(rows[0], *more)
    torch.testing.assert_close(ours(ids[0], *more), expected, rtol=1e-3, atol=1e-2)
    gradient, shifts = torch.randn_like(expected), count(1)

    def our_forward(index: int) -> torch.Tensor:
        return ours(ids[index % BATCHES] + next(shifts) if case.pattern == "all new" else ids[index % BATCHES], *more)

    def their_forward(index: int) -> torch.Tensor:
        return theirs(rows[index % BATCHES], *more)

    def step(forward: Callable[[int], torch.Tensor], optimizer: torch.optim.Optimizer, index: int) -> None:
        forward(index).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    if not trains:
        ours.eval().requires_grad_(False)
        theirs.requires_grad_(False)
        return our_forward, their_forward
    their_optimizer = getattr(torch.optim, OPTIMIZERS[case.optimizer])(theirs.parameters(), lr=0.01)
    our_optimizer = getattr(gpuemb.optim, case.optimizer)(ours, lr=0.01)
    return partial(step, our_forward, our_optimizer), partial(step, their_forward, their_optimizer)


def collection_calls(tables: int, trains: bool, device: torch.device) -> Calls:
    workload = Workload((3000,) * tables, (24,) * tables, 64, (0, 3))
    batches, gradient = make_batches(workload, BATCHES), torch.randn(64, 24 * tables, device=device)
    contestants = Gpuemb(workload, batches, gradient), TorchSparse(workload, batches, gradient)
    ours, theirs = (one.step if trains else torch.no_grad()(one.forward) for one in contestants)
    return lambda index: ours(index % BATCHES), lambda index: theirs(index % BATCHES)


def sequence_calls(tables: int, trains: bool, device: torch.device) -> Calls:
    keys, weights = [f"f{index}" for index in range(tables)], torch.randn(tables, 3000, 24, device=device)
    ours = gpuemb.EmbeddingCollection([gpuemb.TableConfig(key, 24) for key in keys], device=device)
    for table, weight in zip(ours.tables.values(), weights, strict=True):
        table.write(raw_ids(torch.arange(3000)), weight)
    theirs = torch.nn.ModuleList(torch.nn.Embedding.from_pretrained(one, False, sparse=True) for one in weights)
    rows = torch.randint(3000, (tables, 96), device=device)
    batch = gpuemb.JaggedBatch(keys, raw_ids(rows).view(-1), torch.full((32 * tables,), 3, device=device))
    forwards = [
        lambda: [part.values() for part in ours(batch).values()],
        lambda: [table(own) for table, own in zip(theirs, rows, strict=True)],
    ]
    torch.testing.assert_close(forwards[0](), forwards[1]())
    gradients = [torch.randn(96, 24, device=device) for _ in keys]

    def step(forward: Callable[[], list[torch.Tensor]], optimizer: torch.optim.Optimizer, _: int) -> None:
        with torch.set_grad_enabled(trains):
            outputs = forward()
        if trains:
            torch.autograd.backward(outputs, gradients)
            optimizer.step()
            optimizer.zero_grad()

    optimizers = gpuemb.optim.Adagrad(ours, lr=0.01), torch.optim.Adagrad(theirs.parameters(), lr=0.01)
    return partial(step, forwards[0], optimizers[0]), partial(step, forwards[1], optimizers[1])


def table_calls(method: str, size: int, device: torch.device) -> Calls:
    """torch's table has a flag and a time beside each row."""
    case = Case(ids=size, pattern="uniform", ttl=3600 if method == "expire" else None)
    weight, values = torch.randn(case.rows, case.dim, device=device), torch.randn(size, case.dim, device=device)
    is_used, touched = torch.ones(case.rows, dtype=torch.bool, device=device), torch.ones(case.rows, device=device)
    table = gpuemb.Embedding.from_pretrained(weight, ids=raw_ids(torch.arange(case.rows)), ttl=case.ttl).table
    rows = [row_numbers(case, batch).to(device) for batch in range(BATCHES)]
    ids = [raw_ids(part) for part in rows]
    if method == "ids after an erase":  # which leaves a gap in the rows
        table.erase(ids[0])
    methods: dict[str, Any] = {
        "read": (table.read, partial(weight.index_select, 0)),
        "write": (lambda ids: table.write(ids, values), lambda rows: weight.index_put_((rows,), values)),
        "contains": (table.contains, partial(is_used.index_select, 0)),
        "erase and write": (
            lambda ids: (table.erase(ids), table.write(ids, values)),
            lambda rows: (weight.index_fill_(0, rows, 0), weight.index_put_((rows,), values)),
        ),
        "len": (lambda _: len(table), lambda _: int(is_used.count_nonzero())),
        "stats": (lambda _: table.stats(), lambda _: {"rows": int(is_used.count_nonzero()), "bytes": weight.nbytes}),
        "ids": (lambda _: table.ids(), lambda _: is_used.nonzero()),
        "ids after an erase": (lambda _: table.ids(), lambda _: is_used.nonzero()),
        "expire": (lambda _: table.expire(), lambda _: (touched < 0).nonzero()),
    }
    ours, theirs = methods[method]
    return lambda index: ours(ids[index % BATCHES]), lambda index: theirs(rows[index % BATCHES])


def all_cases() -> Iterator[tuple[str, bool, Callable[[torch.device], Calls]]]:
    for trains, action in ((True, "step"), (False, "lookup")):
        for change in CHANGES:
            if change.get("dtype") != torch.int8 if trains else not {"optimizer", "max_rows"} & change.keys():
                name = ", ".join(f"{key}={value}" for key, value in change.items()) or "usual"
                yield f"{action}: {name}", trains, partial(module_calls, replace(Case(), **change), trains)
        for tables in (1, 1000):
            yield f"{action}: tables={tables}", trains, partial(collection_calls, tables, trains)
            yield f"{action}: tables={tables}, unpooled", trains, partial(sequence_calls, tables, trains)
    for method in ("read", "write", "contains", "erase and write"):
        for size in (1, 1_000_000):
            yield f"{method}: ids={size}", False, partial(table_calls, method, size)
    for method in ("len", "stats", "ids", "ids after an erase", "expire"):
        yield method, False, partial(table_calls, method, 1)
    for operation in OPERATIONS:
        for rows in (1000, 2_000_000):
            yield f"{operation}: rows={rows}", False, partial(copy_calls, operation, rows)


def measure(pair: Calls, trains: bool, device: torch.device) -> dict[str, float]:
    calls = dict(zip(("gpuemb", "torch"), pair, strict=True))
    slowest = max(min(time_calls(call, 1, device) for _ in range(2)) for call in calls.values())
    times = compare(calls, min(max(round(30 / slowest), 1), 500), device, 3 if slowest > 200 else 9)
    ours, theirs = times["gpuemb"]["ms"], times["torch"]["ms"]
    return {"ms": ours, "torch_ms": theirs, "of_allowed": ours / (theirs if trains else 2 * theirs + 0.03)}


def print_worst_first(results: dict[str, dict[str, float]]) -> None:
    for name, result in sorted(results.items(), key=lambda item: -item[1]["of_allowed"]):
        print(f"{name:52} " + "{ms:9.3f} ms, torch {torch_ms:9.3f}: {of_allowed:.2f} of allowed".format(**result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="only cases whose names contain one of these")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--record", action="store_true")
    options, results = parser.parse_args(), {}
    torch.sparse.check_sparse_tensor_invariants.disable()
    for name, trains, build in all_cases():
        if options.texts and not any(text in name for text in options.texts):
            continue
        results[name] = measure(build(options.device), trains, options.device)
        gc.collect()
    print_worst_first(results)
    first_touch = first_touch_bandwidth()
    print(f"unused host memory arrives at {first_touch / 1e9:.1f} GB/s")
    if options.record:
        record("corners", {**results, "first_touch_bytes_per_s": first_touch}, options.device)


if __name__ == "__main__":
    main()
