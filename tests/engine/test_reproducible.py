import pytest
import torch

import gpuemb
from gpuemb.kernels import cpu, devices
from tests.emulator.backend import EmulatorBackend
from tests.engine.support import assert_close, assert_same_state, distinct_ids, power_law, trained


def first_vectors(device, dim=24, count=200, **options):
    return gpuemb.Embedding(dim, device=device, **options)(distinct_ids(count).to(device)).detach().cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_first_vectors_are_the_same_on_every_backend(device, dtype, monkeypatch):
    here = first_vectors(device, seed=5, dtype=dtype)
    monkeypatch.setattr(devices, "CpuBackend", cpu.CpuBackend)
    assert torch.equal(here, first_vectors("cpu", seed=5, dtype=dtype))
    assert not torch.equal(here, first_vectors("cpu", seed=6, dtype=dtype))


def test_the_default_seed_comes_from_torchs_generator():
    vectors = []
    for _ in range(2):
        torch.manual_seed(3)
        vectors += [first_vectors("cpu"), first_vectors("cpu")]
    assert torch.equal(vectors[0], vectors[2])
    assert not torch.equal(vectors[0], vectors[1])


@pytest.mark.parametrize(
    ("initializer", "distribution"),
    [
        (None, torch.distributions.Normal(0, 0.01)),
        (gpuemb.init.Uniform(-1, 3), torch.distributions.Uniform(-1, 3)),
    ],
)
def test_first_vectors_follow_their_distribution(initializer, distribution):
    vectors = gpuemb.Embedding(64, initializer=initializer)(torch.arange(16384)).detach()
    quantiles = distribution.cdf(vectors.view(-1).sort().values)
    assert (quantiles - torch.linspace(0, 1, len(quantiles))).abs().max() < 0.002
    for matrix in (vectors.t(), vectors.view(-1, 4 * 64).t()):
        assert (torch.corrcoef(matrix) - torch.eye(len(matrix))).abs().max() < 5.5 / matrix.shape[1] ** 0.5


def busy_run(device, size):
    """Training that uses every source of randomness and order."""
    torch.manual_seed(0)
    options = {
        "admit_after": 2,
        "admit_probability": 0.7,
        "ttl": 2,
        "max_rows": size // 20,
        "unknown": "shared",
    }
    module = gpuemb.EmbeddingBag(20, mode="mean", device=device, dtype=torch.float16, **options)
    optimizer = gpuemb.optim.RowwiseAdagrad(module, lr=0.1)
    for step in range(5):
        gpuemb.set_time(module, step)
        for _ in range(2):
            output = module(power_law(size, size).view(-1, 4).to(device))
            output.backward(torch.randn(output.shape).to(device))
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
    assert module.table.stats()["evicted"]
    return {
        key: value for key, value in module.state_dict().items() if not key.endswith(("progress", "touched", "seen"))
    }


def test_the_cpu_repeats_bitwise_at_any_thread_count(threads):
    threads(1)
    expected = busy_run("cpu", 40_000)
    for count in (2, 3, 7, 40):
        threads(count)
        assert_same_state(busy_run("cpu", 40_000), expected)


def test_deterministic_mode_repeats_bitwise_under_any_schedule(device, monkeypatch):
    torch.use_deterministic_algorithms(True)
    try:
        expected = busy_run(device, 1200)
        monkeypatch.setattr(EmulatorBackend, "seed", 1)
        assert_same_state(busy_run(device, 1200), expected)
    finally:
        torch.use_deterministic_algorithms(False)


def test_every_backend_admits_and_evicts_the_same_ids(device, monkeypatch):
    here = busy_run(device, 1200)
    monkeypatch.setattr(devices, "CpuBackend", cpu.CpuBackend)
    for key, expected in busy_run("cpu", 1200).items():
        assert_close(here[key], expected, 2e-3 if expected.is_floating_point() else 0)


@pytest.mark.parametrize("name", ["default", "avx2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [3, 8, 21, 64, 128, 300])
def test_each_instruction_set_agrees(name, dtype, dim, monkeypatch):
    if name == "avx2" and cpu.instruction_set() == "default":
        pytest.skip("this CPU has no AVX2")

    def run():
        module, table, step = trained(dim, "cpu", gpuemb.optim.RowwiseAdagrad, 0.01, seed=1, dtype=dtype)
        first = module(torch.arange(50))
        step(torch.arange(80) % 50)
        return first, table.read(torch.arange(50))

    expected = run()
    monkeypatch.setattr(cpu, "instruction_set", lambda: name)
    first, updated = run()
    assert torch.equal(first, expected[0])
    assert_close(updated, expected[1], 1e-6 if dtype == torch.float32 else 3e-4)
