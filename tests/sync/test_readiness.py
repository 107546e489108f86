"""A server is ready only when it can give what its trainer is going to publish."""

import pytest

import gpuemb
from gpuemb.ps.model import ShardModel
from gpuemb.sync.feeds import TierFeed
from gpuemb.training.saved import model_extras
from gpuemb.training.trainer import Trainer
from tests.cli.test_train import OPTIONS, log, report  # noqa: F401
from tests.ps.support import addresses
from tests.rpc.support import wait_until
from tests.serving.support import click_model, fetch
from tests.sync.support import IDS, attached, cached_server, converges, pushed_server, rows_of, syncing

WAITING = "waiting for the dense weights"


def is_ready(server):
    return fetch(server.http_address, "/v2/health/ready")[0] == 200


@pytest.mark.parametrize("option", ["--ps", "--publish-to"])
def test_not_ready_until_gpuemb_train_has_published(log, start_shards, monkeypatch, option):  # noqa: F811
    shards, step, seen = start_shards(2), Trainer.step, []

    def look_before_the_first(trainer, batch):
        if not seen:
            for shard in shards:  # what a trainer has said must outlast a crash
                shard.stop(saving=False)
                shard.start()
            with syncing(TierFeed(addresses(shards)), server):
                wait_until(lambda: is_ready(server) or server.replica.status.problem == WAITING)
                seen.append(is_ready(server))
        step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", look_before_the_first)
    with pushed_server() as server:
        report("train", log, *OPTIONS, option, ",".join(addresses(shards)))
        assert seen == [False]
        with syncing(TierFeed(addresses(shards)), server):
            wait_until(lambda: is_ready(server))
            assert fetch(server.http_address, "/v2/models/default/ready")[0] == 200


@pytest.mark.parametrize("option", ["--ps", "--publish-to"])
def test_shards_know_the_model_before_they_show_its_tables(log, start_shards, monkeypatch, option):  # noqa: F811
    add, seen = ShardModel.add, []
    monkeypatch.setattr(ShardModel, "add", lambda self, *parts: [seen.append(self.user_extras), add(self, *parts)])
    report("train", log, *OPTIONS, option, ",".join(addresses(start_shards(2))))
    assert ["model" in extras for extras in seen] == [True, True]


def test_tables_go_on_answering_while_a_model_is_awaited(start_shards, start_serving_shards):
    shards, serving_shards, model = start_shards(2), start_serving_shards(1), click_model()
    with (
        attached(model, shards) as attachment,
        pushed_server() as whole,
        cached_server(serving_shards, hot_rows=8) as hot,
        syncing(TierFeed(addresses(shards)), whole, *serving_shards),
    ):
        wait_until(lambda: is_ready(whole) and is_ready(hot))
        cache = hot.replica.tables["user"].worker
        attached(click_model(), shards, extras=model_extras(model)).close()
        for server in (whole, hot):
            wait_until(lambda server=server: server.replica.status.problem == WAITING)
            assert not is_ready(server)
            assert fetch(server.http_address, "/v2/models/user/ready")[0] == 200
            assert rows_of(server, "user").equal(model.embeddings.tables["user"].read(IDS))
        wait_until(lambda: max(map(len, cache.known)) <= 8)
        attachment.publish_dense(model_extras(model))
        for server in (whole, hot):
            converges(server, model)
            wait_until(lambda server=server: is_ready(server))


def test_a_later_trainer_leaves_what_was_published(start_shards):
    shards, model = start_shards(2), click_model()
    with gpuemb.ps.Publisher(model, addresses(shards), extras={"run": 1}) as publisher:
        publisher.publish()
    gpuemb.ps.Publisher(model, addresses(shards), extras={"run": 2}).close()
    with attached(click_model(), shards) as reader:
        assert reader.load_dense() == {"run": 1}
