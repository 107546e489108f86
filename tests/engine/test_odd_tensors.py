"""Tensors whose memory is not their values, which only torch's dispatcher can read."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import gpuemb
from tests.engine.support import assert_close, tensor, twins

GRADIENTS = {
    "zeros with no memory": lambda output: output.sgn().sum().backward(),
    "negated lazily": lambda output: output.backward(torch._neg_view(torch.ones_like(output))),
    "of a collective": lambda output: output.backward(AsyncCollectiveTensor(torch.ones_like(output))),
}


@pytest.mark.parametrize("kind", GRADIENTS)
def test_gradients(device, kind):
    ours, theirs, ids = twins(device, rows=6, mode="sum")
    weights, offsets = torch.randn(6, device=device).repeat(2, 1).requires_grad_(), tensor([0, 2], device)
    GRADIENTS[kind](ours(ids, offsets, weights[0]))
    GRADIENTS[kind](theirs(torch.arange(6, device=device), offsets, weights[1]))
    gpuemb.optim.SGD(ours, lr=1).step()
    assert_close(ours.table.read(ids), theirs.weight - theirs.weight.grad)
    assert_close(*weights.grad)


@pytest.mark.parametrize("wrapped", range(3))
def test_inputs_from_a_collective(device, wrapped):
    ours, _, ids = twins(device, rows=6, mode="sum")
    inputs = [ids, tensor([0, 2], device), torch.randn(6, device=device)]
    expected = ours(*inputs)
    inputs[wrapped] = AsyncCollectiveTensor(inputs[wrapped])
    assert_close(ours(*inputs), expected)


def test_table_methods(device):
    table, ids = gpuemb.Embedding(2, device=device).table, torch.arange(3, device=device)
    rows = torch.randn(3, 2, device=device)
    table.write(AsyncCollectiveTensor(ids), AsyncCollectiveTensor(rows))
    assert torch.equal(table.read(AsyncCollectiveTensor(ids)), rows)


def test_a_frozen_table_under_torch_func(device):
    ours, theirs, ids = twins(device, kind="Embedding")
    ours.requires_grad_(False)
    assert_close(
        torch.func.grad(lambda scale: (ours(ids) * scale).sum())(ids.new_ones(8).float()), theirs.weight.sum(0)
    )
    assert_close(torch.func.functionalize(ours)(ids), theirs.weight)
