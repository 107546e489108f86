import json
from dataclasses import asdict

import pytest
import torch

import gpuemb
from gpuemb.models import ClickModel, ModelSpec
from gpuemb.models.interactions import fm_interaction
from gpuemb.models.layers import DenseInputs, Linear

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NAN = float("nan")


def pairs(users, items, device="cpu"):
    values = torch.cat([users, items])
    return gpuemb.JaggedBatch(["user", "item"], values, torch.ones_like(values)).to(device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("network", ["deepfm", "dlrm"])
def test_learns_a_pure_interaction(network, device):
    torch.manual_seed(0)
    model = ClickModel(ModelSpec(["user", "item"], network=network), device=device)
    optimizer = gpuemb.optim.Combined(
        gpuemb.optim.RowwiseAdagrad(model, lr=0.1), torch.optim.Adam(model.network.parameters(), 0.01)
    )
    users, items = torch.cartesian_prod(torch.arange(8), torch.arange(8)).T
    ids, labels = pairs(users, items, device), ((users + items) % 2).float().to(device)
    for _ in range(100):
        torch.nn.functional.binary_cross_entropy_with_logits(model(ids), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert torch.equal(model.eval()(ids) > 0, labels.bool())


@pytest.mark.parametrize("network", ["deepfm", "dlrm"])
def test_a_spec_rebuilds_the_model_from_json(network):
    spec = ModelSpec(["user", "item"], ["price"], network, dim=5, hidden=[7], table_options={"ttl": 60.0})
    scores = []
    for each in spec, ModelSpec(**json.loads(json.dumps(asdict(spec)))):
        torch.manual_seed(0)
        scores.append(ClickModel(each)(pairs(torch.arange(2), torch.arange(2)), torch.tensor([[1e30], [NAN]])))
    assert torch.equal(*scores)
    assert scores[0].isfinite().all()


def test_missing_dense_values_are_named():
    model = ClickModel(ModelSpec(["user", "item"], ["price"]))
    with pytest.raises(ValueError, match=r"dense must have shape \[2, 1\] for \['price'\]"):
        model(pairs(torch.arange(2), torch.arange(2)))


def test_dense_inputs_standardise_and_flag():
    raw = torch.tensor([[-5.0, 0.1, NAN], [0, 0.1, NAN], [1e6, 0.1, NAN], [NAN, 0.1, NAN]])
    fitted, loaded = DenseInputs(3), DenseInputs(3)
    fitted.fit(raw)
    loaded.load_state_dict(fitted.state_dict())
    scaled, flags = loaded(raw).split(3, 1)
    logs = torch.tensor([-1.0, 0, 1]) * raw[:3, 0].abs().log1p()
    expected = torch.zeros(4, 3)
    expected[:3, 0] = (logs - logs.mean()) / logs.std(correction=0)
    torch.testing.assert_close(scaled, expected)
    assert torch.equal(flags.bool(), raw.isnan())


@pytest.mark.parametrize(("shape", "bias"), [((2000, 300), True), ((2, 1000, 300), False)])
def test_a_large_linear_layer_matches_torchs(shape, bias):
    layer, x = Linear(300, 70, bias=bias), torch.randn(shape, requires_grad=True)
    results = []
    for output in (layer(x), torch.nn.Linear.forward(layer, x)):
        results.append([output, *torch.autograd.grad(output.sin().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def test_the_factorization_machine_has_second_and_functional_gradients():
    x = torch.randn(3, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(fm_interaction, x)
    (expected,) = torch.autograd.grad(fm_interaction(x).sum(), x)
    torch.testing.assert_close(torch.func.grad(lambda one: fm_interaction(one).sum())(x), expected)
