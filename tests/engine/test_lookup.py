"""Outputs and gradients against torch's own modules."""

import pytest
import torch

import gpuemb
from tests.engine.support import (
    EXTREMES,
    assert_close,
    distinct_ids,
    id_set,
    random_bags,
    tensor,
    trained,
    twins,
)


def compare_step(ours, theirs, ids, rows, *arguments):
    optimizers = gpuemb.optim.SGD(ours, lr=0.5), torch.optim.SGD(theirs.parameters(), lr=0.5)
    outputs = ours(ids[rows], *arguments), theirs(rows, *arguments)
    assert_close(*outputs)
    gradient = torch.randn_like(outputs[0])
    for output, optimizer in zip(outputs, optimizers, strict=True):
        output.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
    assert_close(ours.table.read(ids), theirs.weight, 1e-4)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("dim", [1, 3, 8, 16, 17, 32, 64, 100, 128, 129, 600, 4096])
def test_bags_match_torch(device, mode, dim):
    ours, theirs, ids = twins(device, dim=dim, mode=mode)
    compare_step(ours, theirs, ids, *random_bags(device, len(ids)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8])
def test_narrow_rows_of_each_width_pool_as_they_read(dtype):
    """The CPU has a loop for each number of vectors in a row."""
    for dim in (1, 4, 5, 9, 13, 16, 17, 25, 32, 33, 49, 64, 65):
        module, ids = gpuemb.EmbeddingBag(dim, mode="sum", dtype=dtype).eval(), distinct_ids(12)
        rows = torch.randn(len(ids), dim)
        module.table.write(ids, rows)
        assert_close(stored := module.table.read(ids), rows, 0.02)
        assert_close(module(ids.view(4, 3)), stored.view(4, 3, dim).sum(1))


@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 5), (2, 0, 4), (2, 3, 4)])
def test_embedding_takes_any_shape(device, shape):
    ours, theirs, ids = twins(device, kind="Embedding")
    compare_step(ours, theirs, ids, torch.randint(len(ids), shape, device=device))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_matrix_input_and_padding(device, mode):
    ours, theirs, ids = twins(device, rows=4, mode=mode, padding_idx=1)
    rows = torch.randint(4, (30, 3), device=device)
    rows[0] = 1
    compare_step(ours, theirs, ids, rows)


def test_embedding_padding_reads_its_row_or_zeros_and_never_trains(device):
    ours, theirs, ids = twins(device, rows=4, kind="Embedding", padding_idx=1)
    compare_step(ours, theirs, ids, torch.randint(4, (30,), device=device))
    module, table, step = trained(4, device, padding_idx=-1)
    step([-1, 5])
    assert id_set(table) == {5}
    assert not module(tensor([-1], device)).any()


def test_include_last_offset(device):
    ours, theirs, ids = twins(device, mode="mean", include_last_offset=True)
    compare_step(ours, theirs, ids, tensor([1, 2, 3, 3], device), tensor([0, 1, 1, 4, 4], device))


def test_default_mode_is_torchs():
    assert gpuemb.EmbeddingBag(4).mode == torch.nn.EmbeddingBag(1, 4).mode


@pytest.mark.parametrize("dim", [5, 16, 200])
@pytest.mark.parametrize("frozen", [False, True])
def test_per_sample_weights_and_their_gradient(device, dim, frozen):
    ours, theirs, ids = twins(device, dim=dim, mode="sum", padding_idx=2)
    rows, offsets = random_bags(device, len(ids))
    weights = torch.randn(len(rows), device=device, requires_grad=True)
    gradient = torch.randn(len(offsets), dim, device=device)
    ours.requires_grad_(not frozen)
    gradients = [
        torch.autograd.grad(one(x, offsets, weights), weights, gradient)[0]
        for one, x in ((ours, ids[rows]), (theirs, rows))
    ]
    assert_close(*gradients, 1e-4)
    if not frozen:
        compare_step(ours, theirs, ids, rows, offsets, weights.detach())


def test_max_sends_a_tie_to_one_row_and_pools_negatives(device):
    module = gpuemb.EmbeddingBag.from_pretrained(-torch.ones(2, 3, device=device), freeze=False, mode="max")
    optimizer = gpuemb.optim.SGD(module, lr=1)
    output = module(tensor([[1, 0, 1]], device))
    output.sum().backward()
    optimizer.step()
    assert output.tolist() == [[-1] * 3]
    assert module.table.read([0, 1]).tolist() == [[-1] * 3, [-2] * 3]


@pytest.mark.parametrize(("count", "offsets"), [(0, []), (0, [0, 0]), (2, [0, 2, 2])])
def test_empty_batches_and_trailing_empty_bags(device, count, offsets):
    module = gpuemb.EmbeddingBag(4, device=device)
    optimizer = gpuemb.optim.Adam(module)
    output = module(torch.arange(count, device=device), tensor(offsets, device))
    output.sum().backward()
    optimizer.step()
    assert output.shape == (len(offsets), 4)
    assert not output[1:].any()
    assert len(module.table) == count


def test_one_hot_id_and_one_huge_bag(device):
    ours, theirs, ids = twins(device, rows=3, mode="mean")
    compare_step(ours, theirs, ids, (torch.rand(5000, device=device) < 0.01).long(), tensor([0, 4990], device))


@pytest.mark.parametrize("dim", [128, 130])
def test_an_output_larger_than_the_cache(dim):
    ours, theirs, ids = twins("cpu", rows=20_000, dim=dim, kind="Embedding")
    compare_step(ours, theirs, ids, torch.randint(len(ids), (40_000,)))


def test_every_value_is_an_id_with_its_own_row(device):
    _, table, step = trained(2, device, initializer=gpuemb.init.Constant())
    step([one for count, one in enumerate(EXTREMES, 1) for _ in range(count)])
    assert table.read(EXTREMES)[:, 0].tolist() == [-count for count in range(1, len(EXTREMES) + 1)]


def test_unsigned_and_narrow_ids(device):
    module = gpuemb.Embedding(4, device=device)
    signed = tensor([-1, 5, -(2**63)], device)
    assert torch.equal(module(signed.view(torch.uint64)), module(signed))
    assert torch.equal(module(signed[:2].int()), module(signed[:2]))
    module.table.write([2**64 - 1], torch.ones(1, 4))
    assert module.table.contains([-1, 5]).tolist() == [True, False]


def test_strided_inputs_and_gradients_are_read_right_and_left_alone(device):
    ours, theirs, ids = twins(device, mode="sum")
    rows = torch.randint(len(ids), (4, 12), device=device)
    given, weights = ids[rows].t()[::2], torch.randn(4, 12, device=device).t()[::2]
    before = given.clone(), weights.clone()
    optimizer, gradient = gpuemb.optim.SGD(ours, lr=1), torch.randn(8, 6, device=device).t()
    ours(given, per_sample_weights=weights).backward(gradient)
    optimizer.step()
    theirs(rows.t()[::2], per_sample_weights=weights).backward(gradient)
    assert_close(ours.table.read(ids), theirs.weight - theirs.weight.grad)
    assert torch.equal(given, before[0])
    assert torch.equal(weights, before[1])


def test_output_can_be_changed_in_place(device):
    module = gpuemb.Embedding(4, device=device, initializer=gpuemb.init.Constant())
    optimizer = gpuemb.optim.SGD(module, lr=1)
    module(tensor([[7]], device)).mul_(3).sum().backward()
    optimizer.step()
    assert module.table.read([7]).tolist() == [[-3] * 4]


def test_a_forward_pass_only_reads(device):
    module, table, step = trained(8, device, lr=0.0)
    ids = distinct_ids(50).to(device)
    first = module(ids)
    first.sum().backward()
    assert first.abs().min() > 0
    assert len(table) == 0
    module.zero_grad()
    assert not module.eval()(ids).any()
    module.train()
    step(ids.flip(0))
    assert torch.equal(table.read(ids), first)


def test_a_missing_id_counts_toward_the_mean(device):
    module = gpuemb.EmbeddingBag.from_pretrained(torch.ones(1, 2, device=device), mode="mean").eval()
    assert module(tensor([[0, 77]], device)).tolist() == [[0.5, 0.5]]
