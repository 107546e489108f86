import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import gpuemb
from gpuemb.distributed.routing import owner_of
from gpuemb.ps import attach
from tests.distributed.support import IDS, Everything, assert_same_model, assert_same_rows, train_alike
from tests.engine.support import assert_close, id_set, train
from tests.ps.support import addresses


@pytest.mark.parametrize(("rule", "shards"), [("SGD", 1), ("Adagrad", 2), ("Ftrl", 3)])
def test_one_worker_matches_one_process(start_shards, rule, shards):
    single, model = Everything(), Everything()
    attach(model, addresses(start_shards(shards)))
    train_alike([single, model], range(7), rule)
    assert_same_model(model, single)


def test_on_each_backend(start_shards, device):
    single, model = Everything(device=device), Everything(device=device)
    attach(model, addresses(start_shards(2)))
    train_alike([single, model], range(4), "Adam")
    assert_same_model(model, single)


@pytest.mark.parametrize("order", [2, math.inf])
def test_clipping_and_grad_scaler(start_shards, order):
    single, model = Everything(), Everything()
    attach(model, addresses(start_shards(3)))
    assert_close(*train_alike([single, model], range(4), "SGD", clip=order), 1e-4)
    for one in (single, model):
        one.weighted.register_full_backward_pre_hook(lambda module, gradients: (gradients[0] * math.inf,))
    assert not any(norm.isfinite() for norm in train_alike([single, model], [4], "SGD", clip=order))
    assert_same_model(model, single)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_rows_round_as_in_one_process(start_shards, dtype):
    single, module = (gpuemb.Embedding(7, dtype=dtype, seed=1) for _ in range(2))
    attach(module, addresses(start_shards(2)))
    for one in (single, module):
        optimizer = gpuemb.optim.SGD(one, lr=0.001)
        for step in range(3):
            train(one, optimizer, IDS[step::2])
    assert torch.equal(module(IDS), single(IDS))


def test_table_methods_speak_for_all_shards(start_shards, monkeypatch):
    monkeypatch.setattr("gpuemb.ps.attached._BYTES_IN_A_CALL", 500)
    module, rows = gpuemb.Embedding(3, ttl=10), torch.randn(len(IDS), 3)
    table = module.table
    attach(module, ",".join(addresses(start_shards(3))))
    assert id_set(table) == set()
    table.write(IDS[:60], rows[:60])
    assert torch.equal(table.read(IDS), torch.cat([rows[:60], 0 * rows[60:]]))
    assert table.read(IDS[:0]).shape == (0, 3)
    table.erase(IDS)
    gpuemb.set_time(module, 100)
    table.write(torch.cat([IDS, IDS]), torch.cat([-rows, rows]))
    table.erase(IDS[:10].tolist())
    rows[:10] = 0
    assert torch.equal(table.read(IDS.view(2, -1)), rows.view(2, -1, 3))
    assert table.contains(IDS[8:12]).tolist() == [False, False, True, True]
    assert id_set(table) == set(IDS[10:].tolist())
    assert "rows=110" in repr(module)
    gpuemb.set_time(module, 111)
    assert table.expire() == table.stats()["expired"] == 110


def test_ids_that_come_from_a_collective(start_shards):
    module, rows = gpuemb.Embedding(3), torch.randn(len(IDS), 3)
    attach(module, addresses(start_shards(2)))
    module.table.write(IDS, rows)
    assert torch.equal(module(AsyncCollectiveTensor(IDS)), rows)


def test_ids_with_a_common_stride_spread_evenly():
    for stride in (1, 3, 1 << 32, 6 << 40):
        assert owner_of(torch.arange(30_000) * stride, 3).bincount().min() > 9_700


def test_routing_is_murmurhash3():
    """Snapshots of shards depend on it."""

    def finalize(bits):
        for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            bits = (bits ^ bits >> 33) * multiplier % 2**64
        return bits ^ bits >> 33

    assert owner_of(IDS, 1000).tolist() == [(finalize(one % 2**64) >> 32) * 1000 >> 32 for one in IDS.tolist()]


def test_a_prefetched_batch_is_pulled_once_and_ahead(start_shards):
    module = gpuemb.Embedding(2, initializer=gpuemb.init.Constant())
    attach(module, addresses(start_shards(2)))
    optimizer = gpuemb.optim.SGD(module, lr=1)
    train(module, optimizer, IDS)
    module.prefetch(IDS)
    module.remote._prefetched[0].pull[1]()  # wait for it
    train(module, optimizer, IDS[:10])
    assert module(IDS)[:, 0].tolist() == [-1] * len(IDS)
    assert module(IDS)[:11, 0].tolist() == [-2] * 10 + [-1]
    module.prefetch(IDS)
    module.table.erase(IDS)
    assert not module(IDS).any()


def test_prefetch_does_nothing_for_local_rows_and_serves_collections(start_shards):
    tables = gpuemb.EmbeddingBagCollection([gpuemb.TableConfig("a", 2)])
    batch = gpuemb.JaggedBatch(["a"], IDS[:5], torch.tensor([2, 3]))
    tables.prefetch(batch)
    expected = tables(batch).values()
    attach(tables, addresses(start_shards(2)))
    tables.prefetch(batch)
    assert torch.equal(tables(batch).values(), expected)
    assert tables.tables["a"].stats()["lookups"] == 5


def test_rows_from_before_go_to_new_shards_but_not_to_trained_ones(start_shards):
    shards, single = addresses(start_shards(3)), Everything()
    train_alike([single], range(3), "Adam")
    first, late = copy.deepcopy(single), copy.deepcopy(single)
    attach(first, shards)
    train_alike([single, first], range(3, 7), "Adam")
    attach(late, shards)
    assert_same_model(first, single)
    assert_same_rows(late, single)


def test_workers_that_start_together_agree_on_seeds_and_lose_no_push(start_shards):
    shards = addresses(start_shards(3))
    modules = [gpuemb.Embedding(4, seed=seed) for seed in range(4)]

    def work(module):
        attach(module, shards)
        optimizer = gpuemb.optim.SGD(module, lr=1)
        for _ in range(10):
            train(module, optimizer, IDS)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, modules))
    (seed,) = {module.table.config.seed for module in modules}
    assert_close(modules[0](IDS), gpuemb.Embedding(4, seed=seed)(IDS) - 40)


def test_dense_weights_lie_beside_the_rows(start_shards):
    shards, model, other = start_shards(2), Everything(), Everything(1)
    tier = attach(model, addresses(shards))
    assert tier.load_dense() is None
    train_alike([model], range(4))
    tier.publish_dense({"step": 4})
    for shard in shards:
        shard.stop()
        shard.start()
    assert attach(other, addresses(shards)).load_dense() == {"step": 4}
    assert_same_model(other, model)


def test_copies_say_where_the_rows_are(start_shards):
    model = Everything()
    attach(model, addresses(start_shards(1)))
    with pytest.raises(RuntimeError, match="would lose them"):
        model.state_dict()
    with pytest.raises(RuntimeError, match="before attach"):
        model.load_state_dict(Everything().state_dict())
    with pytest.raises(RuntimeError, match="cannot be copied"):
        copy.deepcopy(model)
