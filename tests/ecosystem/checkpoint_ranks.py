"""Run by three ranks. Saves with torch.distributed.checkpoint, and loads into each other number of ranks."""

import copy
import pickle
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import gpuemb
from gpuemb.distributed.checkpoint import LoadPlanner, full_state_dict
from tests.distributed.support import Everything, assert_same_model, tables_of, train_alike


def main(directory):
    dist.init_process_group("gloo")
    groups = {ranks: dist.new_group(range(ranks)) for ranks in (1, 2, 3)}
    for name, saver in [("three", gpuemb.distributed.shard(Everything())), ("plain", Everything())]:
        train_alike([saver], range(5))
        dcp.save({"model": saver}, checkpoint_id=directory / name)
        if name == "three":
            a_ranks_part_cannot_be_saved_alone(saver, directory / "part", groups[2])
            dcp.async_save({"model": saver}, checkpoint_id=directory / "async").result()
            gpuemb.save(directory / "async-snapshot", saver)
        if name == "three" or not dist.get_rank():
            gpuemb.save(directory / f"{name}-snapshot", saver)
        gathers_what_a_snapshot_holds(saver, directory / f"{name}-snapshot")
    dist.barrier()
    for name, ranks in [("three", 3), ("three", 2), ("three", 1), ("plain", 2), ("async", 2)]:
        if dist.get_rank() < ranks:
            loads_as_a_snapshot_does(directory / name, groups[ranks])
    dist.barrier()
    print("loaded")
    dist.destroy_process_group()


def a_ranks_part_cannot_be_saved_alone(model, path, first_two):
    own = model.state_dict()
    cloned = {key: tensor.detach().cpu().clone() for key, tensor in own.items()}
    by_torch = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    for part in (own, cloned, copy.deepcopy(own), by_torch):
        for save in (torch.save, safetensors.torch.save_file, lambda part, _: pickle.dumps(part)):
            with pytest.raises(RuntimeError, match="only one rank's rows"):
                save(part, path)
    path = path.with_name("too-few")
    for too_few in [{"no_dist": True}, *[{"process_group": first_two}] * (dist.get_rank() < 2)]:
        with pytest.raises(dcp.CheckpointException, match="only one rank's rows"):
            dcp.save({"model": model}, checkpoint_id=path, **too_few)
        with pytest.raises(dcp.CheckpointException, match="only one rank's rows"):
            dcp.async_save({"model": model}, checkpoint_id=path, **too_few).result()
    assert not (path / ".metadata").exists()


def gathers_what_a_snapshot_holds(saver, snapshot):
    whole = full_state_dict(saver)
    if not dist.get_rank():
        torch.save(whole, f"{snapshot}.pt")
        model, expected = Everything(1), Everything(2)
        model.load_state_dict(torch.load(f"{snapshot}.pt"))
        gpuemb.load(snapshot, expected)
        train_alike([model, expected], range(5, 8))
        assert_same_model(model, expected)


def loads_as_a_snapshot_does(path, group):
    model, expected = (
        gpuemb.distributed.shard(Everything(seed), group) if group.size() > 1 else Everything(seed) for seed in (1, 2)
    )
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch|Missing key"):
        dcp.load({"model": model}, checkpoint_id=path, process_group=group)
    dcp.load({"model": model}, checkpoint_id=path, process_group=group, planner=LoadPlanner())
    gpuemb.load(f"{path}-snapshot", expected)
    assert [len(table) for table in tables_of(model)] == [len(table) for table in tables_of(expected)]
    # Training on shows that optimizer state, counts, seeds and times came too.
    train_alike([model, expected], range(5, 8))
    assert_same_model(model, expected)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
