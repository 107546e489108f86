"""Run by two ranks. Lightning's DDP strategy on a sharded model."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gpuemb
from gpuemb.distributed.checkpoint import full_state_dict
from tests.ecosystem.test_lightning import Clicks, fit

# With its own sampler, Lightning orders a resumed epoch differently.
DDP = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}


class Sharded(Clicks):
    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__(gpuemb.EmbeddingBag(4))

    def setup(self, stage):
        if self.tables.remote is None:
            gpuemb.distributed.shard(self)


class Gathering(Sharded):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = full_state_dict(self)


def main(directory):
    unbroken, resumed = Gathering(0), Gathering(1)
    whole = fit(unbroken, directory / "unbroken", 2, **DDP)
    fit(resumed, directory / "broken", 2, resume=fit(Gathering(0), directory / "broken", 1, **DDP), **DDP)
    single = Clicks.load_from_checkpoint(whole, tables=gpuemb.EmbeddingBag(4))
    assert len(unbroken.tables.table) < len(single.tables.table)
    rows = unbroken.tables.table.read(range(30))
    assert torch.equal(resumed.tables.table.read(range(30)), rows)
    assert torch.equal(single.tables.table.read(range(30)), rows)
    print("resumed")
    stock = Sharded(0)
    fit(stock, directory / "stock", 1, enable_checkpointing=False, **DDP)
    if stock.trainer.is_global_zero:  # the only rank that writes
        with pytest.raises(RuntimeError, match="on_save_checkpoint"):
            stock.trainer.save_checkpoint(directory / "stock.ckpt")
        assert not (directory / "stock.ckpt").exists()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
