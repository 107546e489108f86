"""A model that uses every kind of table, to train both in one process and spread out."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

import gpuemb
from gpuemb import TableConfig
from gpuemb.nn.module import table_modules
from tests.engine.support import assert_close, distinct_ids, power_law

IDS = distinct_ids(120)
KEYS = ["a", "b", "unused"]


class Everything(torch.nn.Module):
    def __init__(self, seed=0, device="cpu"):
        super().__init__()
        torch.manual_seed(seed)
        self.bags = gpuemb.EmbeddingBagCollection(
            [
                TableConfig("mean", 5, features=["a", "b"], mode="mean", padding_idx=-1, ttl=25),
                TableConfig("max", 3, features=["a"], mode="max"),
                TableConfig("items", 8, features=["b"], admit_after=3, admit_probability=0.7, unknown="shared"),
            ],
            hbm_limit="1MiB",
        )
        self.sequence = gpuemb.EmbeddingCollection([TableConfig("b", 2)])
        self.weighted = gpuemb.EmbeddingBag(4, mode="sum", initializer=gpuemb.init.Uniform(-1, 1))
        self.weights = torch.nn.Parameter(torch.tensor([0.5, 2.0]))
        self.head = torch.nn.Linear(25, 1)
        self.to(device)

    def forward(self, examples):
        """The summed loss. An example is six ids, of which bags take the first 0 to 3, and a label."""
        ids, lengths, labels = examples[:, :6], examples[:, 6:9], examples[:, 9].float()
        parts = [ids[:, key : key + 3][torch.arange(3, device=ids.device) < lengths[:, key, None]] for key in range(3)]
        batch = gpuemb.JaggedBatch(KEYS, torch.cat(parts), lengths.T.reshape(-1))
        weights = self.weights.expand(len(ids), 2)
        # Used twice, so each backward pass must find its own batch's rows for the weights' gradient.
        weighted = self.weighted(ids[:, :2], None, weights) * self.weighted(ids[:, 4:], None, weights)
        scores = self.head(torch.cat([self.bags(batch).values(), weighted], 1)).squeeze(1)
        return (scores - labels).square().sum() + self.sequence(batch)["b"].values().sin().sum()


def examples(count, step):
    generator = torch.Generator().manual_seed(step)
    ids = IDS[power_law(6 * count, len(IDS), generator)].view(count, 6)
    return torch.cat([ids, torch.randint(4, (count, 4), generator=generator)], 1)


def optimizer_for(model, rule="RowwiseAdagrad"):
    options = {"SGD": {}, "Adam": {"eps": 1e-4}}.get(rule, {"initial_accumulator_value": 0.01})
    rows = getattr(gpuemb.optim, rule)(model, lr=0.05, weight_decay=0.01, **options)
    return gpuemb.optim.Combined(rows, torch.optim.SGD(model.parameters(), lr=0.05))


def train_step(model, optimizer, batches, divisor, *, clip=None, scaler=None):
    """One step on the accumulated batches. Returns the gradient's norm, if it is clipped."""
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for batch in batches:
        scaler.scale(model(batch) / divisor).backward()
    norm = None
    if clip is not None:
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3, norm_type=clip)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return norm


def tables_of(model):
    return [table for _, module in table_modules(model) for table in module.tables.values()]


def assert_same_rows(model, expected):
    for table, other in zip(tables_of(model), tables_of(expected), strict=True):
        assert len(other)
        assert torch.equal(table.contains(IDS).cpu(), other.contains(IDS).cpu()), table.name
        assert_close(table.read(IDS), other.read(IDS), 1e-4)


def assert_same_model(model, expected):
    assert_same_rows(model, expected)
    for parameter, other in zip(model.parameters(), expected.parameters(), strict=True):
        assert_close(parameter, other, 1e-4)
    batch = examples(20, 1000).to(model.weights.device)
    with torch.no_grad():
        assert_close(model.eval()(batch), expected.eval()(batch), 1e-4)
    model.train(), expected.train()


def torchrun(ranks, *arguments, env=None):
    """Runs a module on loopback, and returns what it printed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port} -m"
    result = subprocess.run(
        [sys.executable, *launch.split(), *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | (env or {}),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def train_alike(models, steps, rule="RowwiseAdagrad", **options):
    """Gives each model the same empty, uneven and accumulated batches. Returns each one's last gradient norm."""
    norms = []
    for model in models:
        optimizer, scaler = optimizer_for(model, rule), torch.amp.GradScaler("cpu", enabled="clip" in options)
        for step in steps:
            gpuemb.set_time(model, 10 * step)
            sizes = [(20, 0, 1, 33, 7)[step % 5]] + [5] * (step % 3 == 2)
            batches = [examples(size, step).to(model.weights.device) for size in sizes]
            norm = train_step(model, optimizer, batches, 20, scaler=scaler, **options)
        norms.append(norm)
    return norms
