"""The parameter server against Redis, and against a local step plus a bare exchange of the same bytes.

python -m benchmarks.parameter_server [--rows 1000000] [--shards 1] [--record] [pull] [step] [small]

Every server is a process of its own on loopback. `pull` needs `redis-server` on the path.
`step` is the `multihot` workload. At full size, it takes about 5 GB of memory and 2 GB of scratch disk.
"""

import argparse
import dataclasses
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch

import gpuemb
from benchmarks.contestants import Gpuemb, first_rows
from benchmarks.step import BATCHES, random_gradient
from benchmarks.timing import compare, record
from benchmarks.workloads import make_batches, raw_ids, workloads
from gpuemb.cli.allocator import keep_freed_memory, keep_message_memory
from gpuemb.rpc.client import Client
from gpuemb.rpc.lifecycle import announce, start_service
from gpuemb.rpc.lines import Wait
from gpuemb.rpc.security import Listener, Role
from gpuemb.rpc.server import GrpcServer, Method

CPU = torch.device("cpu")
PULLED, DIM = 10_000, 64


@contextmanager
def child(*command: str) -> Iterator[Any]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout
        finally:
            process.kill()


@contextmanager
def servers(count: int, arguments: Callable[[str], list[str]]) -> Iterator[list[str]]:
    """`arguments` takes a scratch directory. Yields the addresses."""
    with ExitStack() as stack:
        directories = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(count)]
        outputs = [stack.enter_context(child(sys.executable, "-m", *arguments(one))) for one in directories]
        yield [output.readline().split("=")[1].strip() for output in outputs]


def shards(count: int) -> Any:
    return servers(count, lambda directory: ["gpuemb", "ps", "--dir", directory, "--port", "0"])


def bare_servers(count: int) -> Any:
    return servers(count, lambda _: ["benchmarks.parameter_server", "--serve-bytes"])


@contextmanager
def redis_client() -> Iterator[Any]:
    import redis

    if not redis.utils.HIREDIS_AVAILABLE:
        raise RuntimeError("Redis gets its fastest parser: pip install hiredis")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--appendonly", "no"]
    with child("redis-server", *options) as output:
        next(line for line in output if "Ready to accept" in line)
        yield redis.Redis("127.0.0.1", port, socket_read_size=1 << 20)


def run_pull(rows: int, shard_count: int, rounds: int) -> dict[str, Any]:
    generator, module = torch.Generator().manual_seed(0), gpuemb.Embedding(DIM)
    numbers = [torch.randperm(rows, generator=generator)[:PULLED] for _ in range(BATCHES)]
    batches = [raw_ids(one) for one in numbers]
    with shards(shard_count) as addresses, bare_servers(shard_count) as bare, redis_client() as redis:
        tier = gpuemb.ps.attach(module, addresses).tier
        for part in torch.arange(rows).split(50_000):
            ids, values = raw_ids(part), first_rows(part, DIM)
            module.table.write(ids, values)
            redis.mset(dict(zip(keys_of(ids), map(bytes, values.numpy()), strict=True)))

        def mget(index: int) -> torch.Tensor:
            values = bytearray().join(redis.mget(keys_of(batches[index % BATCHES])))
            return torch.frombuffer(values, dtype=torch.float32).view(-1, DIM)

        calls = {"gpuemb": lambda index: module.table.read(batches[index % BATCHES]), "redis": mget}
        for call in calls.values():
            torch.testing.assert_close(call(0), first_rows(numbers[0], DIM), rtol=0, atol=0)
        exchange = bare_exchange(bare, traffic_of(lambda: module.table.read(batches[0]), tier.clients))
        times = compare({**calls, "exchange": exchange}, 5 * BATCHES, CPU, rounds)
    return {**times, "speedup": times["redis"]["ms"] / times["gpuemb"]["ms"]}


def keys_of(ids: torch.Tensor) -> list[bytes]:
    return list(ids.numpy().view("V8").tolist())


def serve_bytes() -> None:
    """Does no work: a request's first 8 bytes say how long its ready-made reply is."""
    keep_message_memory()  # as the shard does
    stop, reply = start_service(), cache(lambda length: b"\1" * length)
    method = Method(lambda body, _: reply(int.from_bytes(body[:8], "little")), Role.READ)
    server = GrpcServer(Listener(), 0, {"bare": {"Call": method}})
    announce(grpc=server.address)
    stop.wait()


def traffic_of(step: Callable[[], object], clients: Sequence[Client]) -> list[list[tuple[int, int]]]:
    """The request and reply bytes of a step's pull and push, for each shard."""
    sizes: list[list[tuple[int, int]]] = [[] for _ in clients]

    def counted(client: Client, seen: list[tuple[int, int]], method: str, body: bytes, **options: Any) -> Wait:
        reply = Client.start(client, method, body, **options)()
        seen.append((len(body), len(reply)))
        return lambda: reply

    for client, seen in zip(clients, sizes, strict=True):
        vars(client)["start"] = partial(counted, client, seen)
    step()
    for client in clients:
        del vars(client)["start"]
    return [list(call) for call in zip(*sizes, strict=True)]


def bare_exchange(addresses: Sequence[str], traffic: list[list[tuple[int, int]]]) -> Callable[[int], None]:
    """Moves the same bytes, from and to ready-made buffers, by gRPC's own stubs on channels with gpuemb's options."""
    stubs = [Client(address, "bare")._stub("unary_unary", "Call") for address in addresses]
    bodies = [[reply.to_bytes(8, "little").ljust(sent, b"\1") for sent, reply in call] for call in traffic]

    def exchange(_: int) -> None:
        for call in bodies:
            others = [stub.future(body) for stub, body in zip(stubs[1:], call[1:], strict=True)]
            stubs[0](call[0])
            for reply in others:
                reply.result()

    return exchange


def run_step(name: str, rows: int, shard_count: int, rounds: int) -> dict[str, Any]:
    workload = workloads(CPU)[name]
    workload = dataclasses.replace(workload, sizes=tuple(min(size, rows) for size in workload.sizes))
    dim = workload.dims[0]
    batches, gradient = make_batches(workload, BATCHES), random_gradient(workload, CPU)
    with shards(shard_count) as addresses, bare_servers(shard_count) as bare:
        local, remote = (Gpuemb(workload, batches, gradient, full=full) for full in (True, False))
        tier = gpuemb.ps.attach(remote.module, addresses).tier
        for table, size in zip(remote.module.tables.values(), workload.sizes, strict=True):
            for part in torch.arange(size).split(50_000):
                table.write(raw_ids(part), first_rows(part, dim))
        traffic = traffic_of(lambda: remote.step(0), tier.clients)
        local.step(0)
        torch.testing.assert_close(remote.forward(1), local.forward(1), rtol=1e-3, atol=1e-3)

        def prefetching(index: int) -> None:
            output = remote.forward(index)
            remote.module.prefetch(remote.inputs[(index + 1) % BATCHES])
            output.backward(gradient)
            remote.optimizer.step()  # type: ignore[union-attr]

        exchange = bare_exchange(bare, traffic)
        calls = {"gpuemb": remote.step, "in_process": local.step, "exchange": exchange, "prefetching": prefetching}
        times = compare(calls, BATCHES, CPU, rounds)
        began = time.perf_counter()
        tier.ask("Save")
        snapshot_seconds = time.perf_counter() - began
    return {
        **times,
        "ratio": times["gpuemb"]["ms"] / (times["in_process"]["ms"] + times["exchange"]["ms"]),
        "bytes_a_step": int(np.sum(traffic)),
        "rows_a_step": sum(reply for _, reply in traffic[0]) // (4 * dim + 1),
        "snapshot_bytes_per_s": sum(workload.sizes) * (4 * dim + 12) / snapshot_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="pull|step|small")
    parser.add_argument("--rows", type=int, default=10**6, help="in each table, at most")
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--record", action="store_true", help="write the figures to benchmarks/results/")
    parser.add_argument("--serve-bytes", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    keep_freed_memory()  # as `gpuemb train` and `gpuemb ps` do; the peers' sides get it too
    if options.serve_bytes:
        return serve_bytes()
    cases = {
        "pull": lambda: run_pull(options.rows, options.shards, options.rounds),
        "step": lambda: run_step("multihot", options.rows, options.shards, options.rounds),
        "small": lambda: run_step("small", options.rows, options.shards, options.rounds),
    }
    results: dict[str, Any] = {"rows": options.rows, "shards": options.shards}
    for name in options.cases or cases:
        results[name] = cases[name]()
        for key, one in results[name].items():
            text = "{ms:.2f} ms ({least:.2f} to {most:.2f})".format(**one) if isinstance(one, dict) else f"{one:,.2f}"
            print(f"{name} {key}: {text}", flush=True)
    if options.record:
        record("parameter_server", results, CPU)
    return None


if __name__ == "__main__":
    main()
