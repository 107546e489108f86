import copy
import signal
import threading

import numpy as np
import pytest
import torch

import gpuemb
from gpuemb import TableConfig
from gpuemb.distributed.routing import owner_of
from gpuemb.nn.module import KEY_SEPARATOR
from gpuemb.table import exchange
from gpuemb.table.borrowed import BorrowedTables, Loan
from tests.engine.support import assert_close, distinct_ids, power_law

KEYS = ["a", "unused", "b"]
CONFIGS = [
    TableConfig("x", 5, features=["a", "b"], admit_after=3, admit_probability=0.5, unknown="shared"),
    TableConfig("y", 130, features=["b"], mode="max"),
]


def make_batch(device):
    return gpuemb.JaggedBatch(KEYS, power_law(900, 400), torch.full((300,), 3)).to(device)


@pytest.mark.parametrize("owners", [1, 7])
def test_each_owner_gets_its_distinct_ids(device, owners):
    module, batch = gpuemb.EmbeddingBagCollection(CONFIGS, device=device), make_batch(device)
    group, layout = module.group, module.layout_for(KEY_SEPARATOR.join(KEYS))
    batches = [exchange.batch_of_ids(group, layout, batch.values(), batch.length_per_key())]
    lengths = exchange.count_distinct(group, batches, owners)
    parcels = [exchange.Parcel(group.backend.empty((int(own.sum()),), torch.int64)) for own in lengths]
    exchange.collect(group, batches, lengths, parcels)
    a, _, b = batch.values().split(300)
    for owner, (parcel, own) in enumerate(zip(parcels, lengths.tolist(), strict=True)):
        expected = [ids[owner_of(ids, owners) == owner].unique().tolist() for ids in (torch.cat([a, b]), b, b[:0])]
        assert [sorted(ids.tolist()) for ids in parcel.ids.split(own)] == expected


def sent(batch, sender, receiver, factor):
    (lengths,) = all_lengths = exchange.count_distinct(sender, [batch], 1)
    dims, empty = np.array([5, 130, 5]), sender.backend.empty
    floats = -(-lengths * dims // 4) * 4
    ids, counts = (empty((int(lengths.sum()),), dtype) for dtype in (torch.int64, torch.int32))
    sums, starts = empty((int(floats.sum()),), torch.float32), floats.cumsum() - floats
    exchange.collect(sender, [batch], all_lengths, [exchange.Parcel(ids, counts, sums, starts)], factor)
    matrices = [sums[start:][: length * dim].view(-1, dim) for start, length, dim in np.c_[starts, lengths, dims]]
    return exchange.queue_gradients(receiver, ids, counts, lengths.tolist(), matrices)


def test_collected_gradients_from_two_senders_train_like_the_batches_themselves(device):
    sender = gpuemb.EmbeddingBagCollection(CONFIGS, device=device)
    receiver, optimizer = copy.deepcopy(sender), gpuemb.optim.SGD(sender, lr=0.1)
    for _ in range(3):
        for _ in range(2):
            output = sender(make_batch(device)).values()
            output.backward(torch.randn_like(output))
        batches, half = sender.proxy.grad.pending.batches, torch.tensor(0.5, device=device)
        queued = [sent(batch, sender.group, receiver.group, half) for batch in batches]
        assert_close(receiver.group.gradient_norm(queued, 2), sender.proxy.grad.norm() / 2, 1e-4)
        receiver.group.step(queued, "sgd", {"lr": 0.2}, None)
        optimizer.step()
    expected = sender.state_dict()
    for key, tensor in receiver.state_dict().items():
        if not key.endswith(("progress", "seen")):
            assert_close(tensor, expected[key], 1e-4)


def test_only_tables_with_an_admission_rule_get_their_repeats_back(device):
    configs = [TableConfig("plain", 4), TableConfig("counted", 4, admit_after=9)]
    group, counts = gpuemb.EmbeddingCollection(configs, device=device).group, torch.tensor([5, 6, 7], dtype=torch.int32)
    batch = exchange.queue_gradients(group, torch.arange(3), counts, [2, 1], [torch.ones(2, 4), torch.ones(1, 4)])
    assert batch.trace[:, 0].tolist() == [0, 1] + [2] * 7


@pytest.mark.parametrize("count", [0, 2**31 - 1])
def test_bad_counts_are_refused(count):
    group, counts = gpuemb.Embedding(2, admit_after=2).group, torch.tensor([count], dtype=torch.int32)
    with pytest.raises(ValueError, match="counts must"):
        exchange.queue_gradients(group, torch.tensor([1]), counts, [1], [torch.ones(1, 2)])


def test_a_wrong_length_per_key_is_refused(emulator):
    module = gpuemb.EmbeddingBagCollection([TableConfig(name, 4) for name in "ab"])
    batch = gpuemb.JaggedBatch(["a", "b"], torch.arange(8), torch.tensor([1, 7]), length_per_key=[7, 1])
    module(batch).values().sum().backward()
    with pytest.raises(ValueError, match="length_per_key"):
        exchange.count_distinct(module.group, module.proxy.grad.pending.batches, 1)


def test_borrowed_rows_are_read_in_place_even_with_no_hbm_to_spare(device, monkeypatch):
    configs = [TableConfig("a", 4, seed=1), TableConfig("b", 3, dtype=torch.bfloat16, seed=2)]
    monkeypatch.setattr(type(gpuemb.Embedding(1, device=device).group.backend), "spare_hbm", lambda _: 0)
    module, rows = gpuemb.EmbeddingCollection(configs, device=device), torch.arange(24.0, device=device)
    batch = gpuemb.JaggedBatch(["a", "b"], torch.tensor([7, 8, 9, 7, 8, 9]), torch.tensor([3, 3])).to(device)
    expected = {key: part.values().detach() for key, part in module(batch).items()}
    found = torch.tensor([1, 0, 1], dtype=torch.uint8)
    loans = [
        Loan(torch.tensor([9, 8, 8]), [2, 1], found, rows[:12], [0, 8]),
        Loan(torch.tensor([7, 9, 7]), [1, 2], found, rows[12:], [0, 4]),
    ]
    with BorrowedTables(module.group, loans).in_place():
        actual = {key: part.values() for key, part in module(batch).items()}
    expected["a"][0], expected["a"][2] = rows[12:16], rows[:4]
    expected["b"][0], expected["b"][1] = rows[19:22], rows[8:11]
    for key, wanted in expected.items():
        assert_close(actual[key], wanted)
    assert not len(module.tables["a"])


def test_a_wait_gives_its_result_or_its_error(device, threads):
    backend = gpuemb.Embedding(1, device=device).group.backend
    threads(3)
    assert backend.while_idle(threading.get_ident) == threading.get_ident()
    with pytest.raises(KeyboardInterrupt):
        backend.while_idle(lambda: signal.raise_signal(signal.SIGINT))


def test_routing_and_borrowing_on_many_threads(threads):
    threads(4)
    module, ids, owners = gpuemb.Embedding(3), distinct_ids(20_000), 3
    group, gradients = module.group, torch.randn(len(ids), 3)
    module(ids.repeat(2)).backward(gradients.repeat(2, 1))
    batches = module.proxy.grad.pending.batches
    lengths = exchange.count_distinct(group, batches, owners)
    parcels = [
        exchange.Parcel(torch.empty(n, dtype=torch.int64), torch.empty(n, dtype=torch.int32), torch.empty(3 * n), [0])
        for (n,) in lengths.tolist()
    ]
    exchange.collect(group, batches, lengths, parcels)
    for owner, parcel in enumerate(parcels):
        assert owner_of(parcel.ids, owners).eq(owner).all()
        assert parcel.counts.eq(2).all()
    loans = [Loan(one.ids, [len(one.ids)], one.counts.byte(), one.sums, one.starts) for one in parcels]
    with BorrowedTables(group, loans).in_place():
        assert torch.equal(module(ids), 2 * gradients)
