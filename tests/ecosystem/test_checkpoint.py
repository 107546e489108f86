"""torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)

import gpuemb
from gpuemb.distributed.checkpoint import LoadPlanner
from tests.distributed.support import Everything, examples, torchrun, train_step
from tests.engine.support import assert_same_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_a_stock_save_by_three_ranks_loads_into_any_number(tmp_path):
    assert torchrun(3, "tests.ecosystem.checkpoint_ranks", tmp_path).count("loaded") == 3


def trainee(seed):
    model = Everything(seed)
    gpuemb.set_time(model, 0)
    rows = gpuemb.optim.Adam(model, lr=0.05 + seed)
    return {"model": model, "optimizer": gpuemb.optim.Combined(rows, torch.optim.Adam(model.parameters()))}


def test_a_new_model_and_optimizer_go_on_exactly(tmp_path):
    saved, loaded = trainee(0), trainee(1)
    train_step(*saved.values(), [examples(20, 0)], 20)
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(loaded, checkpoint_id=tmp_path, planner=LoadPlanner())
    for state in (saved, loaded):
        train_step(*state.values(), [examples(20, 1)], 20)
    states = [
        {key: value for key, value in state["model"].state_dict().items() if key.endswith(("weight", "weights", "ids"))}
        for state in (saved, loaded)
    ]
    assert_same_state(*states)


@pytest.mark.parametrize("rows", [0, 3])
def test_a_bare_state_dict_loads_into_a_table_with_other_options(tmp_path, rows):
    saved = gpuemb.Embedding.from_pretrained(torch.randn(rows, 4))
    loaded = gpuemb.Embedding.from_pretrained(torch.randn(9, 4), ttl=60, admit_after=2)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    state = loaded.state_dict()
    dcp.load(state, checkpoint_id=tmp_path, planner=LoadPlanner())
    loaded.load_state_dict(state)
    assert torch.equal(loaded.table.read(range(9)), saved.table.read(range(9)))


def test_missing_tables_and_shares_are_refused(tmp_path):
    def collection(name):
        return gpuemb.EmbeddingCollection([gpuemb.TableConfig(name, 4)])

    share = {f"shard_0_of_2.{key}": value for key, value in collection("a").state_dict().items()}
    dcp.save({"whole": collection("a"), "part": share}, checkpoint_id=tmp_path)
    for key, name, cause in [
        ("whole", "b", "lacks the table"),
        ("other", "a", "no gpuemb"),
        ("part", "a", "every rank"),
    ]:
        with pytest.raises(dcp.CheckpointException, match=cause):
            dcp.load({key: collection(name)}, checkpoint_id=tmp_path, planner=LoadPlanner())


def test_torchs_state_dict_helpers(tmp_path):
    saved, loaded = trainee(0), trainee(1)["model"]
    train_step(*saved.values(), [examples(20, 0)], 20)
    dcp.save(get_model_state_dict(saved["model"]), checkpoint_id=tmp_path)
    state = get_model_state_dict(loaded)
    dcp.load(state, checkpoint_id=tmp_path, planner=LoadPlanner())
    set_model_state_dict(loaded, state)
    assert_same_state(loaded, saved["model"])


def test_torchs_optimizer_helpers_are_refused_before_they_take_a_step():
    model, optimizer = trainee(0).values()
    saved = {"model_state_dict": model.state_dict(), "optim_state_dict": optimizer.state_dict()}
    for helper, states in [(get_state_dict, {}), (get_optimizer_state_dict, {}), (set_state_dict, saved)]:
        with pytest.raises(TypeError, match="Give the objects themselves"):
            helper(model, optimizer, **states)
    assert not optimizer.state
