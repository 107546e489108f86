"""The cuckoo index and growth."""

import pytest
import torch

import gpuemb
from gpuemb.table import growth
from tests.engine.support import distinct_ids, id_set, trained

BITS = 2**64 - 1


def write_numbered(table, ids):
    table.write(ids, (ids % 1000).float()[:, None].expand(-1, table.dim))


def holds_numbered(table, ids):
    return torch.equal(table.read(ids)[:, -1].cpu(), (ids % 1000).float())


@pytest.mark.parametrize("load", [0.9, 0.97])
def test_inserts_erases_and_finds_at_high_load(device, load):
    count = 6000
    module = gpuemb.Embedding(1, device=device)
    table, ids = module.table, distinct_ids(count + count // 2)
    module.group.growth.reserve(torch.tensor([count]).numpy())
    table.storage.rehash(round(count / load / 4))
    write_numbered(table, ids[:count])
    assert table.stats()["index_load"] == pytest.approx(load, abs=0.001)
    assert holds_numbered(table, ids[:count])
    assert not table.contains(ids[count:]).any()
    table.erase(ids[: count // 2].repeat(2))
    write_numbered(table, ids[count:])
    assert id_set(table) == set(ids[count // 2 :].tolist())
    assert holds_numbered(table, ids[count // 2 :])


def unmix(bits):
    """Inverts the kernels' hash."""
    inverse = pow(0xD6E8FEB86659FD93, -1, 2**64)
    for _ in range(2):
        bits = (bits ^ bits >> 32) * inverse & BITS
    return bits ^ bits >> 32


def test_ids_that_all_want_one_bucket_are_stashed_and_then_rehashed(device):
    _, table, step = trained(2, device, seed=0, initializer=gpuemb.init.Constant())
    colliding = torch.tensor([unmix(low) for low in range(100)], dtype=torch.uint64).view(torch.int64)
    step(colliding)
    assert table.storage.counters()["stash_reach"] >= 20
    assert table.read(colliding).eq(-1).all()
    table.erase(colliding[:10])
    for _ in range(1 + growth.STEPS_AHEAD + 1):
        step(colliding[10:])
    assert table.storage.counters()["stash_reach"] == 0
    assert id_set(table) == set(colliding[10:].tolist())
    assert table.read(colliding[10:]).eq(-5).all()


def test_many_threads_erase_the_same_stashed_ids(threads):
    threads(4)
    table = gpuemb.Embedding(1, seed=0).table
    colliding = torch.tensor([unmix(low) for low in range(300)], dtype=torch.uint64).view(torch.int64)
    write_numbered(table, colliding)
    assert table.storage.counters()["stash_reach"]
    table.erase(colliding[1:].repeat(100))
    assert table.ids().tolist() == colliding[:1].tolist()


@pytest.mark.parametrize("stride", [1, 2**20, 2**32, 2**48])
def test_growth_from_empty_keeps_every_row(device, stride, monkeypatch):
    monkeypatch.setattr("gpuemb.table.group._SLAB_BYTES", 8192)
    _, table, step = trained(3, device, gpuemb.optim.Adagrad, initializer=gpuemb.init.Constant())
    ids = torch.arange(3000) * stride
    for part in ids.tensor_split([1, 2, 40, 41, 700, 701, 1500]):
        step(part.repeat(2))
    assert id_set(table) == set(ids.tolist())
    assert table.read(ids).eq(-1).all()


def test_the_last_of_repeated_ids_wins_a_write(device):
    table = gpuemb.Embedding(1, device=device).table
    table.write(torch.arange(3000) % 3, torch.arange(3000.0)[:, None])
    assert table.read([0, 1, 2, 3])[:, 0].tolist() == [2997, 2998, 2999, 0]


def test_freed_rows_are_reused_and_an_emptied_index_shrinks(device):
    table = gpuemb.Embedding(4, device=device).table
    for part in distinct_ids(12_000).split(2000):
        write_numbered(table, part)
        assert holds_numbered(table, part)
        table.erase(part)
    assert table.storage.counters()["used_rows"] == 2000
    table.expire()
    assert table.storage.slots < 100
    assert len(table) == 0


def test_one_table_on_many_threads(threads):
    threads(8)
    _, table, step = trained(1, "cpu", initializer=gpuemb.init.Constant())
    ids = distinct_ids(300_000)
    for part in ids.split(100_000):
        step(part.repeat(3))
    table.erase(ids[::2].repeat(2))
    step(ids)
    assert len(table) == len(ids)
    assert torch.equal(table.read(ids)[:, 0], -1.0 - 3 * (torch.arange(len(ids)) % 2))


@pytest.mark.large
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_table_past_2_to_the_31_elements(where):
    rows, dim = 2**19 + 64, 4096
    _, table, step = trained(dim, where, dtype=torch.bfloat16, initializer=gpuemb.init.Constant())
    for part in torch.arange(rows).split(4096):
        table.write(part, (part % 128).float()[:, None].expand(-1, dim))
    step([rows - 1])
    assert table.read([0, 1, rows - 2, rows - 1])[:, -1].tolist() == [0, 1, 62, 62]
