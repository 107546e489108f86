"""Lightning's automatic optimization with Combined, against the same module on torch's own tables."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

import gpuemb
from tests.distributed.support import torchrun
from tests.engine.support import assert_close, assert_same_state

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Clicks(lightning.LightningModule):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.head = tables, torch.nn.Linear(4, 1)

    def training_step(self, batch):
        ids, labels = batch
        pooled = self.tables(ids) if isinstance(ids, torch.Tensor) else self.tables(ids).values()
        return (self.head(pooled).squeeze(1) - labels).square().mean()

    def configure_optimizers(self):
        if isinstance(self.tables, torch.nn.EmbeddingBag):
            rows = torch.optim.Adagrad(self.tables.parameters(), lr=0.1)
        else:
            rows = gpuemb.optim.Adagrad(self, lr=0.1)
        optimizer = gpuemb.optim.Combined(rows, torch.optim.Adam(self.head.parameters(), lr=0.01))
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


def fit(model, directory, epochs, *, jagged=False, resume=None, **options):
    generator = torch.Generator().manual_seed(0)
    batches = [(torch.randint(30, (8, 3), generator=generator), torch.randn(8, generator=generator)) for _ in range(5)]
    if jagged:
        batches = [(gpuemb.JaggedBatch(["a"], ids.view(-1), torch.full((8,), 3)), labels) for ids, labels in batches]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, default_root_dir=directory, **quiet, **options)
    trainer.fit(model, DataLoader(batches, batch_size=None), ckpt_path=resume)
    return trainer.checkpoint_callback and trainer.checkpoint_callback.best_model_path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_clip_val": 0.1},
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1},
        {"precision": "bf16-mixed"},
    ],
    ids=str,
)
def test_training_matches_torchs_tables(tmp_path, options):
    theirs = Clicks(torch.nn.EmbeddingBag(30, 4))
    ours = gpuemb.convert(copy.deepcopy(theirs))
    for name, model in [("theirs", theirs), ("ours", ours)]:
        fit(model, tmp_path / name, 2, **options)
    assert_close(ours.tables.table.read(range(30)), theirs.tables.weight, 1e-4)
    assert_close(ours.head.weight, theirs.head.weight, 1e-4)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        return Clicks(gpuemb.EmbeddingBagCollection([gpuemb.TableConfig("a", 4)]))

    unbroken, resumed = make(0), make(1)
    fit(unbroken, tmp_path / "unbroken", 3, jagged=True)
    checkpoint = fit(make(0), tmp_path / "broken", 1, jagged=True)
    fit(resumed, tmp_path / "broken", 3, jagged=True, resume=checkpoint)
    assert len(resumed.tables.tables["a"]) > 20
    assert_same_state(resumed, unbroken)


def test_checkpoints_of_a_model_that_is_sharded_under_ddp(tmp_path):
    assert torchrun(2, "tests.ecosystem.lightning_ranks", tmp_path).count("resumed") == 2
