"""Runs under torchrun with three ranks. Each scenario runs on all three, and on the first two."""

import copy
import json
import math
import secrets
import sys
import traceback
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gpuemb
from gpuemb.distributed import shard
from tests.distributed.support import (
    IDS,
    Everything,
    assert_same_model,
    assert_same_rows,
    examples,
    optimizer_for,
    tables_of,
    train_step,
)
from tests.engine.support import assert_close
from tests.ps.support import LocalShard, addresses

# Examples for each rank at each step.
SIZES = [(7, 7, 7), (9, 0, 2), (0, 0, 0), (0, 11, 1), (1, 2, 12), (6, 5, 0)]


class Pair:
    """A sharded model under DDP, and the same model in one process, which sees all ranks' examples."""

    def __init__(self, group, rule="RowwiseAdagrad", device="cpu"):
        self.rank, self.ranks, self.device = group.rank(), group.size(), device
        self.single, self.model = Everything(0, device), shard(Everything(self.rank, device), group)
        self.wrapped = DistributedDataParallel(self.model, process_group=group)
        self.optimizers = optimizer_for(self.model, rule), optimizer_for(self.single, rule)

    def step(self, step, accumulated=1, scalers=(None, None), **options):
        sizes = SIZES[step % len(SIZES)][: self.ranks]
        batches = [examples(sum(sizes), 10 * step + part).to(self.device) for part in range(accumulated)]
        own = [batch.split(sizes)[self.rank] for batch in batches]
        # After the first, ranks see different times, and the latest counts.
        gpuemb.set_time(self.model, 10 * step + self.rank * bool(step))
        gpuemb.set_time(self.single, 10 * step + (self.ranks - 1) * bool(step))
        ours = train_step(self.wrapped, self.optimizers[0], own, 10, scaler=scalers[0], **options)
        return ours, train_step(self.single, self.optimizers[1], batches, 10 * self.ranks, scaler=scalers[1], **options)


def matches_one_process(group, directory, rule, device="cpu"):
    pair = Pair(group, rule, device)
    for step in range(len(SIZES)):
        pair.step(step, accumulated=1 + step % 2)
    assert_same_model(pair.model, pair.single)
    assert pair.single.bags.tables["mean"].stats()["expired"]
    for table, whole in zip(tables_of(pair.model), tables_of(pair.single), strict=True):
        shares = [None] * group.size()
        dist.all_gather_object(shares, table.ids().tolist(), group)
        assert all(shares)
        assert sorted(one for share in shares for one in share) == sorted(whole.ids().tolist())


def clipping_is_global(group, directory):
    pair = Pair(group, "SGD")
    for step, order in enumerate([2, 1, 2, math.inf, 2]):
        ours, expected = pair.step(step, clip=order)
        assert_close(ours, expected, 1e-4)
    assert expected > 0.3
    assert_same_model(pair.model, pair.single)


def overflow_in_one_ranks_rows_skips_the_step_on_all(group, directory):
    pair, scalers = Pair(group, "SGD"), [torch.amp.GradScaler("cpu", init_scale=1024) for _ in range(2)]

    def poison(module, inputs, output):
        output["b"].values().register_hook(lambda gradient: gradient * math.inf)

    for step in range(5):
        poisoned = [pair.single] + [pair.model] * (pair.rank == 0) if step == 1 else []
        hooks = [model.sequence.register_forward_hook(poison) for model in poisoned]
        pair.step(step, scalers=scalers, clip=2 if step == 3 else None)
        for hook in hooks:
            hook.remove()
    assert scalers[0].get_scale() == scalers[1].get_scale() == 512
    assert_same_model(pair.model, pair.single)


def a_rank_without_gradients_still_steps_its_rows(group, directory):
    module = shard(gpuemb.Embedding(2, initializer=gpuemb.init.Constant()), group)
    optimizer, rows = gpuemb.optim.SGD(module, lr=group.size()), module(IDS)
    if group.rank() == 0:
        rows.sum().backward()
    optimizer.step()
    assert_close(module.table.read(IDS), -torch.ones(len(IDS), 2))


def checkpointing_and_compiling(group, directory):
    single, model = Everything(), shard(Everything(), group)
    runs = [partial(checkpoint, model, use_reentrant=False), model]
    model.weighted.compile(backend="eager")
    optimizers = optimizer_for(model, "SGD"), optimizer_for(single, "SGD")
    for step, run in enumerate(runs):
        (run(examples(9, step)) / 10).backward()
        optimizers[0].step()
        optimizers[0].zero_grad()
        train_step(single, optimizers[1], [examples(9, step)] * group.size(), 10 * group.size())
    assert_same_model(model, single)


def rows_state_and_counts_from_before_move_to_their_owners(group, directory):
    single = Everything()
    optimizer = optimizer_for(single, "Adam")
    train_step(single, optimizer, [examples(20, 0)], 20)
    for model in (copy.deepcopy(single), copy.deepcopy(single) if group.rank() == 0 else Everything(1)):
        shard(model, group)
        assert_same_rows(model, single)
        assert len(model.weighted.table) < len(single.weighted.table)
    waiting = torch.tensor(model.bags.tables["items"].stats()["waiting"])
    dist.all_reduce(waiting, group=group)
    assert waiting == single.bags.tables["items"].stats()["waiting"] > 0
    wrapped = DistributedDataParallel(model, process_group=group)
    train_step(wrapped, optimizer_for(model, "Adam"), [examples(20, 1)], 20)
    train_step(single, optimizer, [examples(20, 1)] * group.size(), 20 * group.size())
    assert_same_model(model, single)


def table_methods_reach_the_owners(group, directory):
    module = gpuemb.Embedding(3, max_rows=100)
    table, rank = module.table, group.rank()
    shard(module, group)
    ids, rows = IDS[:60].view(3, 20), torch.arange(180.0).view(3, 20, 3)
    table.write(ids[rank], rows[rank])
    assert torch.equal(table.read(ids[: group.size()]), rows[: group.size()])
    table.erase(ids[0] if rank == 1 else [])
    assert table.contains(ids[:2]).tolist() == [[False] * 20, [True] * 20]
    table.write(torch.arange(1000) * 6, torch.zeros(1000, 3))
    assert int(table.contains(torch.arange(1000) * 6).sum()) == 100


def state_dicts_hold_a_share_and_say_so(group, directory):
    single = Everything()
    train_step(single, optimizer_for(single), [examples(20, 0)], 20)
    model, other = shard(Everything(1), group), shard(Everything(2), group)
    model.load_state_dict(single.state_dict())
    own = model.state_dict()
    with pytest.raises(RuntimeError, match="only one rank's rows"):
        torch.save(own, directory / "part.pt")
    other.load_state_dict(own)
    assert_same_model(other, single)
    assert len(other.weighted.table) < len(single.weighted.table)
    with pytest.raises(RuntimeError, match="Missing key"):
        Everything().load_state_dict(own)
    with pytest.raises(RuntimeError, match="cannot be copied"):
        copy.deepcopy(model)


def snapshots_load_into_any_number_of_ranks(group, directory):
    """The three ranks go first, and the two load what those saved."""
    pair, path = Pair(group, "Adam"), directory / "snapshots"
    if group.size() == 2:
        gpuemb.load(path, pair.wrapped, optimizers=[pair.optimizers[0]])
        gpuemb.load(path, pair.single, optimizers=[pair.optimizers[1]])
        assert 0 < len(pair.model.weighted.table) < len(pair.single.weighted.table)
    for step in range(4) if group.size() == 3 else range(4, 7):
        pair.step(step)
    assert_same_model(pair.model, pair.single)
    gpuemb.save(path, pair.wrapped, optimizers=[pair.optimizers[0]], extras={"ranks": group.size()})
    loaded = Everything(5)
    assert gpuemb.load(path, loaded).extras == {"ranks": group.size()}
    assert_same_model(loaded, pair.single)
    with pytest.raises((OSError, RuntimeError), match="must be the same directory"):
        gpuemb.save(directory / f"own{pair.rank}", pair.model)


def all_ranks_publish_one_stream(group, directory):
    pair, path, replica = Pair(group), directory / f"stream{group.size()}", Everything(5)
    subscriber, kinds = gpuemb.Subscriber(replica, path), []
    with gpuemb.Publisher(pair.wrapped, path) as publisher:
        for step in range(7):
            pair.step(step)
            if step == 2 and pair.rank == 1:
                publisher._position = None  # as when its deletion log overflows
            version = publisher.publish()
            kinds.append(publisher.manifest.kind)
            subscriber.poll()
            assert subscriber.version == version
            assert_same_model(replica, pair.single)
        with pytest.raises(RuntimeError, match="another writer"):
            gpuemb.Publisher(pair.model, path).publish()
    assert kinds[:4] == ["base", "delta", "base", "delta"]
    with pytest.raises(ValueError, match="needs all the rows"):
        gpuemb.Subscriber(pair.model, path)


def parameter_servers(group, directory, stack):
    """Two parameter servers in rank 0's process."""
    shards = [LocalShard(directory / secrets.token_hex(4)) for _ in range(2 * (group.rank() == 0))]
    for one in shards:
        stack.callback(one.stop, saving=False)
    stack.callback(dist.barrier, group)
    shared = [addresses(shards)]
    dist.broadcast_object_list(shared, group=group, group_src=0)
    return shared[0]


def all_ranks_publish_to_parameter_servers(group, directory):
    pair, reader = Pair(group), Everything(5)
    with ExitStack() as stack:
        shards = parameter_servers(group, directory, stack)
        publisher = gpuemb.ps.Publisher(pair.model, shards)
        for step in range(5):
            pair.step(step)
            publisher.publish()
        dist.barrier(group)
        gpuemb.ps.attach(reader, shards).load_dense()
        assert_same_model(reader, pair.single)


def attached_workers_keep_their_dense_weights_equal_when_clipping(group, directory):
    model = Everything(group.rank())
    with ExitStack() as stack:
        gpuemb.ps.attach(model, parameter_servers(group, directory, stack))
        wrapped, optimizer = DistributedDataParallel(model, process_group=group), optimizer_for(model)
        for step in range(3):
            assert train_step(wrapped, optimizer, [examples(2 + 9 * group.rank(), step)], 5, clip=2) > 0.3
        first = model.head.weight.detach().clone()
        dist.broadcast(first, group=group, group_src=0)
        assert torch.equal(first, model.head.weight)


def mistakes_are_refused(group, directory):
    with pytest.raises(ValueError, match="dim of table 'table' is 5, not 4"):
        shard(gpuemb.Embedding(4 + group.rank()), group)
    model = torch.nn.Sequential(gpuemb.Embedding(2), torch.nn.Linear(2, 1))
    with pytest.raises(RuntimeError, match=r"Call gpuemb\.distributed\.shard"):
        DistributedDataParallel(model, process_group=group)(IDS)
    shard(model[0], group)
    with pytest.raises(RuntimeError, match="the same module"):
        DistributedDataParallel(model, process_group=group)(IDS)
    with pytest.raises(ValueError, match="already"):
        shard(model, group)
    with pytest.raises(RuntimeError, match="All ranks must make the same calls"):
        model(IDS) if group.rank() else gpuemb.optim.SGD(model).step()


SCENARIOS = {
    **{rule: partial(matches_one_process, rule=rule) for rule in ("SGD", "Adagrad", "RowwiseAdagrad", "Adam", "Ftrl")},
    **{
        scenario.__name__: scenario
        for scenario in (
            clipping_is_global,
            overflow_in_one_ranks_rows_skips_the_step_on_all,
            a_rank_without_gradients_still_steps_its_rows,
            checkpointing_and_compiling,
            rows_state_and_counts_from_before_move_to_their_owners,
            table_methods_reach_the_owners,
            state_dicts_hold_a_share_and_say_so,
            snapshots_load_into_any_number_of_ranks,
            all_ranks_publish_one_stream,
            all_ranks_publish_to_parameter_servers,
            attached_workers_keep_their_dense_weights_equal_when_clipping,
            mistakes_are_refused,
        )
    },
}


def main(directory):
    dist.init_process_group("gloo")
    outcomes = {}
    for name, scenario in SCENARIOS.items():
        for ranks in (3, 2):
            # A group for each, so that a failure leaves no collective pending for the next.
            group = dist.new_group(range(ranks), timedelta(seconds=20))
            try:
                if dist.get_rank() < ranks:
                    scenario(group, directory)
                outcomes[f"{name} {ranks}"] = "passed"
            except (Exception, pytest.fail.Exception):
                outcomes[f"{name} {ranks}"] = traceback.format_exc()
            dist.barrier()
    (directory / f"outcomes{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
