"""`gpuemb train --ps`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gpuemb.cli import app
from gpuemb.data.synthetic import CLICK_LAYOUT, write_click_log
from gpuemb.training.saved import load_model
from gpuemb.training.trainer import Trainer
from tests.distributed.support import torchrun
from tests.engine.support import assert_close
from tests.ps.support import addresses

KUAIRAND = sorted((Path(__file__).parents[3] / "shared/data/kuairand").glob("*.parquet"))


def train(*arguments):
    result = CliRunner().invoke(app, ["train", *map(str, arguments), "--json"])
    assert result.exit_code == 0, (result.output, result.exception)
    return json.loads(result.stdout)


@pytest.fixture
def log(tmp_path):
    write_click_log(tmp_path / "clicks.csv", 3000, 0)
    columns = ["--label", CLICK_LAYOUT.label, "--features", ",".join(CLICK_LAYOUT.features)]
    return [tmp_path / "clicks.csv", *columns, "--dense", ",".join(CLICK_LAYOUT.dense), "--batch-size", 128]


def on(shards):
    return ["--ps", ",".join(addresses(shards))]


def test_one_worker_trains_the_model_of_one_process(log, start_shards, tmp_path):
    shards, expected = start_shards(3), train(*log, "--out", tmp_path / "single")
    report = train(*log, *on(shards), "--out", tmp_path / "spread")
    assert report["tables"] == expected["tables"]
    assert report["logloss"] == pytest.approx(expected["logloss"], abs=1e-5)
    single, spread = (load_model(tmp_path / name).state_dict() for name in ("single", "spread"))
    for key, value in single.items():
        if not key.endswith("progress"):
            assert_close(spread[key], value, 1e-3)
    assert train(*log, *on(start_shards(1)), "--prefetch")["logloss"] == pytest.approx(expected["logloss"], abs=0.01)


def test_a_worker_that_died_resumes_from_what_it_published(log, start_shards, monkeypatch):
    options, step = [*log, *on(start_shards(2)), "--resume", "--dense-every", "0.000001"], Trainer.step

    def dying(trainer, batch):
        if trainer.position.rows == 1280:
            raise OSError("killed")
        step(trainer, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", dying)
        assert "killed" in CliRunner().invoke(app, ["train", *map(str, options)]).output
    resumed = train(*options)
    finished = json.loads(torchrun(2, "gpuemb", "train", *options, "--json"))  # worker 0 tells the other where it is
    assert (resumed["resumed_at"], finished["resumed_at"]) == (1280, 2400)
    assert finished["logloss"] == resumed["logloss"]


def test_several_workers_need_parameter_servers(log):
    result = CliRunner().invoke(app, ["train", *map(str, log)], env={"WORLD_SIZE": "2"})
    assert "need --ps" in result.output


@pytest.mark.skipif(not KUAIRAND, reason="needs the KuaiRand sample in ../shared/data")
def test_four_workers_come_close_to_one_on_kuairand(start_shards):
    columns = ["--label", "is_click", "--features", "user_id,video_id,author_id,tab", "--time", "time_ms"]
    options = [*KUAIRAND, *columns, "--batch-size", 512]
    four = json.loads(torchrun(4, "gpuemb", "train", *options, *on(start_shards(2)), "--prefetch", "--json"))
    one = train(*options)
    assert four["tables"] == one["tables"]
    assert one["auc"] > 0.7
    assert abs(four["auc"] - one["auc"]) < 0.005


def test_a_run_loads_no_compiler_and_one_that_has_triton_exits_quietly(log, start_shards):
    def run(first):
        last = "import atexit, sys; atexit.register(lambda: print('torch._dynamo' in sys.modules, file=sys.stderr))"
        script = f"{first}; {last}; from gpuemb.cli import main; main()"
        command = [sys.executable, "-c", script, "train", *map(str, log), *on(start_shards(1)), "--json"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stderr

    # Nothing follows the line from atexit, where Triton would report leaks.
    assert run("pass").endswith("\nFalse\n")
    assert run("import triton").endswith("\nFalse\n")
