"""`gpuemb train --follow`."""

import json

import pytest

import gpuemb
from gpuemb.data.streams.connect import open_sink
from gpuemb.online.demo.processes import Processes
from gpuemb.training.checkpoints import newest_extras
from gpuemb.training.saved import build_model, load_model
from gpuemb.training.trainer import Trainer
from tests.cli.test_train import OPTIONS, log, report, run  # noqa: F401
from tests.data.test_example_stream import broker_topic, mock_topic, place  # noqa: F401
from tests.ps.conftest import start_shards  # noqa: F401
from tests.ps.support import addresses
from tests.store.support import same, served

NOW = 1_702_000_000


def put(where, users, **fields):
    records = ({"user": user, "item": user % 3, "click": int(user % 3 == 0), "time": NOW} | fields for user in users)
    open_sink(where).write([json.dumps(each).encode() for each in records])


def users_of(model):
    """Those of the stream, which are small numbers."""
    return sorted(user for user in model.embeddings.tables["user"].ids().tolist() if 0 <= user < 10**6)


@pytest.fixture
def follower(log, tmp_path_factory):  # noqa: F811
    def command(source, out=None):
        out = out or tmp_path_factory.mktemp("model")
        timers = ["--until-idle", "0.01", "--publish-every", "0.01"]
        return ["train", log, *OPTIONS, "--batch-size", 32, *timers, "--follow", source, "--out", out]

    return command


def test_a_restart_takes_only_what_is_new_and_needs_no_history(follower, log, place, tmp_path):  # noqa: F811
    source = place if isinstance(place, str) else place / "stream"
    command = follower(source, tmp_path / "model")
    put(source, range(100))
    first = report(*command)
    log.unlink()
    put(source, range(100, 150))
    second = report(*command)
    assert (first["train_examples"], first["stream_examples"], first["resumed_at"]) == (500, 100, 0)
    assert (second["train_examples"], second["stream_examples"], second["resumed_at"]) == (500, 150, 600)
    assert users_of(load_model(tmp_path / "model")) == list(range(150))


def test_a_crash_neither_skips_nor_repeats_an_example(follower, tmp_path, monkeypatch):
    source, cut, step = tmp_path / "stream", tmp_path / "cut", Trainer.step
    for first in range(0, 6400, 1600):
        put(source, range(first, first + 1600))
    report(*follower(source, tmp_path / "whole"))

    def step_until_saved(trainer, batch):
        step(trainer, batch)
        position = (newest_extras(str(cut)) or {}).get("position", {}).get("stream")
        if position and position["examples"]:
            raise OSError("the machine went down")

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step_until_saved)
        assert "went down" in run(*follower(source, cut), "--snapshot-every", "0.001").stderr
    resumed = report(*follower(source, cut))
    assert 500 < resumed["resumed_at"] < 6900
    assert resumed["stream_examples"] == 6400
    assert same(served(load_model(cut)), served(load_model(tmp_path / "whole")))


def test_on_parameter_servers_a_crash_repeats_one_batch(follower, start_shards, tmp_path, monkeypatch):  # noqa: F811
    put(tmp_path / "stream", range(200))
    timers = ["--publish-every", "1h", "--dense-every", "1h"]
    command = [*follower(tmp_path / "stream"), *timers, "--ps", ",".join(addresses(start_shards(2)))]
    step, trained = Trainer.step, []

    def counting(trainer, batch):
        step(trainer, batch)
        trained.append(len(batch))
        if sum(trained) == 500 + 4 * 32:
            raise OSError("the machine went down")

    monkeypatch.setattr(Trainer, "step", counting)
    assert "went down" in run(*command).stderr
    assert report(*command)["stream_examples"] == 200
    assert sum(trained) == 500 + 200 + 32


def test_it_publishes_as_examples_come_and_saves_on_sigterm(log, tmp_path):  # noqa: F811
    source, out = tmp_path / "stream", tmp_path / "model"
    with Processes(tmp_path) as processes:
        processes.start("train", log, *OPTIONS, "--follow", source, "--out", out, "--publish-every", 0.05, "--json")
        processes.wait_until(lambda: any(out.glob("stream/*.json")), "a base")
        replica = build_model(out)
        subscriber = gpuemb.Subscriber(replica, out)
        for count in (10, 20):
            put(source, range(count - 10, count))
            processes.wait_until(lambda n=count: subscriber.poll() and users_of(replica) == [*range(n)], "a delta")
        assert json.loads(processes.stop("train"))["stream_examples"] == 20
    assert newest_extras(str(out))["position"]["stream"]["examples"] == 20
    assert same(served(replica), served(load_model(out)))


def test_the_last_examples_are_published_though_the_timer_is_not_due(follower, tmp_path):
    put(tmp_path / "stream", range(50))
    report(*follower(tmp_path / "stream", tmp_path / "model"), "--publish-every", "1h")
    for snapshot in (tmp_path / "model").glob("snapshots/*.json"):
        snapshot.unlink()
    replica = build_model(tmp_path / "model")
    assert gpuemb.Subscriber(replica, tmp_path / "model").poll()
    assert users_of(replica) == list(range(50))


def test_the_joiners_examples_follow_any_history_and_bad_records_are_set_aside(follower, tmp_path):
    source, out = tmp_path / "stream", tmp_path / "model"
    joined = {"request_id": "r", "time": NOW, "item": 1, "label": 1, "negative_rate": 0.5}
    good = [joined | {"user": 1}, {"user": 2, "item": 1, "click": 0, "time": NOW}, joined | {"user": 3}]
    bad = [joined | {"user": 4, "negative_rate": 0}, {"user": 5, "time": NOW}]
    open_sink(source).write([b"{", *(json.dumps(each).encode() for each in good + bad)])
    result = report(*follower(source, out))
    assert (result["stream_examples"], result["bad_records"]) == (3, 3)
    assert users_of(load_model(out)) == [1, 2, 3]
    assert len([line for path in out.glob("set-aside/*") for line in path.read_text().splitlines()]) == 3


def test_each_example_is_scored_before_it_is_learned(follower, tmp_path):
    for _ in range(30):
        put(tmp_path / "stream", range(16), item=7, click=1)
        put(tmp_path / "stream", range(16, 32), item=7, click=0)
    result = report(*follower(tmp_path / "stream"), "--report", tmp_path / "report.html")
    assert result["frozen_auc"] == 0.5
    assert 0.9 < result["online_auc"] < 1


@pytest.mark.parametrize(("click", "warnings"), [(1, 1), (0, 0)])
def test_a_stream_of_only_positives_is_pointed_out(follower, tmp_path, caplog, click, warnings):
    put(tmp_path / "stream", range(2500), click=click)
    report(*follower(tmp_path / "stream"))
    assert caplog.text.count("all positive") == warnings


def test_only_its_own_run_is_resumed_unasked(follower, log, tmp_path):  # noqa: F811
    command = follower(tmp_path / "stream", tmp_path / "model")
    report("train", log, *OPTIONS, "--out", tmp_path / "model")
    assert report(*command)["resumed_at"] == 0
    assert "dim was 16 and is now 8" in run(*command, "--dim", 8).stderr


@pytest.mark.parametrize("option", ["--publish-to", "--ps"])
def test_parameter_servers_get_the_stream(follower, start_shards, tmp_path, option):  # noqa: F811
    shards = addresses(started := start_shards(2))
    command = [*follower(tmp_path / "stream", tmp_path / "model"), option, ",".join(shards)]
    for count in (40, 80):
        put(tmp_path / "stream", range(count - 40, count))
        assert report(*command)["stream_examples"] == count
    for shard in started:  # a trainer that has ended cannot send its rows again
        shard.stop(saving=False)
        shard.start()
    reader = build_model(tmp_path / "model")
    with gpuemb.ps.attach(reader, shards):
        assert users_of(reader) == list(range(80))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--follow {}/stream", "needs --out"),
        ("--follow {} --out {}-model", "log.csv is inside"),
        ("--follow {}/stream --out {}/stream/model", "model is inside"),
        ("--follow {}/log.csv --out {}/model", "is a file"),
        ("--follow kafka:/topic --out {}/model", "neither a directory nor"),
        ("--follow {}/stream --out {}/model --holdout 0.1", "no --holdout"),
        ("--until-idle 5", "need --follow"),
    ],
)
def test_refusals(log, tmp_path, options, message):  # noqa: F811
    result = run("train", log, *OPTIONS, *(each.format(tmp_path) for each in options.split()))
    assert result.exit_code == 1
    assert message in result.stderr
