import threading
import time
import weakref
from contextlib import ExitStack, closing

import pytest
import torch

import gpuemb
from gpuemb.models import ModelSpec
from gpuemb.serving.building import Recipe
from gpuemb.store.manifest import Version
from gpuemb.sync.feeds import DirectoryFeed, TierFeed
from gpuemb.sync.protocol import Held
from gpuemb.training.saved import model_extras
from tests.ps.support import Relay, addresses
from tests.rpc.support import wait_until
from tests.serving.models import Factors
from tests.serving.support import click_model, fetch, metric
from tests.sync.support import IDS, attached, change, converges, port_of, pushed_server, rows_of, syncing


def test_servers_come_up_from_nothing_and_follow(source):
    model, publish, feed = source
    with pushed_server() as first, pushed_server(max_request_bytes=4096) as second, syncing(feed(), first, second):
        for _ in range(4):
            publish()
            converges(first, model)
            converges(second, model)
            change(model)
        wait_until(lambda: metric(first.http_address, "gpuemb_update_failing") == 0)


def test_a_new_daemon_goes_on_with_deltas_and_a_restarted_server_gets_a_base(source):
    model, publish, feed = source
    publish()
    with ExitStack() as first_life:
        server = first_life.enter_context(pushed_server())
        with syncing(feed(), server):
            converges(server, model)
        change(model)
        publish()
        with syncing(feed(), server) as daemon:
            converges(server, model)
            assert daemon.metric("pushes_total", server, kind="base") is None
            first_life.close()
            wait_until(lambda: daemon.metric("failing", server, stream="0"))
            with pushed_server(port_of(server)) as again:
                converges(again, model)
                wait_until(lambda: not daemon.metric("failing", server, stream="0"))


def test_a_stalled_server_delays_no_other_and_shows_its_lag(source):
    model, publish, feed = source
    publish()
    released = threading.Event()
    with (
        pushed_server() as quick,
        pushed_server() as slow,
        closing(Relay(slow.address)) as relay,
        syncing(feed(), relay, quick) as daemon,
    ):
        converges(slow, model)
        relay.on_reply = released.wait
        try:
            for _ in range(3):
                change(model)
                publish()
                converges(quick, model)
            wait_until(lambda: daemon.metric("lag_seconds", relay, stream="0") > 0.3)
            wait_until(lambda: daemon.metric("lag_seconds", quick, stream="0") < 0.3)
        finally:
            released.set()
        relay.cut()
        converges(slow, model)


def test_dense_weights_have_an_interval_of_their_own_and_a_restart_forgets_none(source):
    model, publish, feed = source
    publish()
    with pushed_server() as server:
        with syncing(feed(), server):
            converges(server, model)
        with syncing(feed(), server, dense_every=10**9) as daemon:
            started = daemon.metric("lag_seconds", server, stream="dense")
            wait_until(lambda: daemon.metric("lag_seconds", server, stream="dense") > started + 0.2)
            weights = server.source.held().dense
            change(model)
            publish()
            wait_until(lambda: rows_of(server, "user").equal(model.embeddings.tables["user"].read(IDS)))
            assert server.source.held().dense == weights
        with syncing(feed(), server) as daemon:
            converges(server, model)
            wait_until(lambda: daemon.metric("pushes_total", server, kind="dense") == 1)


def test_a_shard_makes_one_delta_a_round_for_all_servers(start_shards):
    (shard,), model = start_shards(1), click_model()
    with attached(model, [shard]) as tier, ExitStack() as stack:
        tier.publish_dense(model_extras(model))
        servers = [stack.enter_context(pushed_server()) for _ in range(3)]
        feed = stack.enter_context(closing(TierFeed([shard.address])))
        for server in servers:
            with syncing(TierFeed([shard.address]), server):
                converges(server, model)
        for due in (float("inf"), 0):
            for server in servers:
                for update in feed.rows(0, server.source.held(), due):
                    server.source.apply(update)
        due = time.monotonic()
        updates = [update for server in servers for update in feed.rows(0, server.source.held(), due)]
        assert len(updates) == 3
        assert updates[0] is updates[1] is updates[2]


@pytest.mark.parametrize("held", [Held(), Held(versions={0: Version("earlier", 0, 1, 1)})])
def test_a_shard_makes_one_base_for_all_servers_that_need_one_and_it_is_not_kept(start_shards, held):
    (shard,), model = start_shards(1), click_model()
    with attached(model, [shard]), closing(TierFeed([shard.address])) as feed:
        list(feed.rows(0, Held(), 0))
        list(feed.rows(0, Held(), time.monotonic()))
        due = time.monotonic()
        bases = [update for _ in range(3) for update in feed.rows(0, held, due)]
        assert [base.manifest.kind for base in bases] == ["base"] * 3
        assert bases[0] is bases[1] is bases[2]
        assert next(feed.rows(0, held, time.monotonic())) is not bases[0]
        kept = weakref.ref(bases[0])
        del bases
        assert kept() is None


def test_servers_go_back_with_a_shard_that_lost_its_updates(start_shards):
    shards, model = start_shards(2), click_model()
    with attached(model, shards) as tier, pushed_server() as server, syncing(TierFeed(addresses(shards)), server):
        tier.publish_dense(model_extras(model))
        tier.snapshot()
        table = model.embeddings.tables["user"]
        table.write(IDS, lost := torch.randn(len(IDS), 8))
        converges(server, model)
        shards[0].stop(saving=False)
        table_of_other = shards[1].shard.model.parts["embeddings"].tables["item"]
        table_of_other.write(some := table_of_other.ids()[:1], row := torch.randn(1, 8))
        wait_until(lambda: server.replica.tables["item"].read(some).equal(row))  # the other shard goes on
        shards[0].start()
        assert not table.read(IDS).equal(lost)
        converges(server, model)


def test_a_server_is_not_ready_on_untrained_dense_weights(start_shards):
    shards, model = start_shards(2), Factors()
    with (
        attached(model, shards) as tier,
        pushed_server(recipe=Recipe(factory=Factors)) as server,
        syncing(TierFeed(addresses(shards)), server, dense_every=10**9),
    ):
        wait_until(lambda: server.replica.status.problem == "waiting for the dense weights")
        assert fetch(server.http_address, "/v2/health/ready")[0] == 400
        tier.publish_dense()
        wait_until(lambda: fetch(server.http_address, "/v2/health/ready")[0] == 200)


def test_rows_can_cross_as_half_precision(start_shards):
    shards, model = start_shards(1), click_model()
    with (
        attached(model, shards),
        pushed_server() as server,
        syncing(TierFeed(addresses(shards), dtype=torch.float16), server),
    ):
        wait_until(lambda: server.replica.tables)
        assert rows_of(server, "user").equal(model.embeddings.tables["user"].read(IDS).half().float())


def test_a_snapshot_of_several_shards_is_pushed(start_shards, tmp_path):
    model = click_model()
    with attached(model, start_shards(2)), pushed_server() as server, syncing(DirectoryFeed(tmp_path / "out"), server):
        for _ in range(2):
            change(model)
            gpuemb.save(tmp_path / "out", model, extras=model_extras(model))
            converges(server, model)


def test_a_damaged_delta_is_refused_and_mended_by_a_base(tmp_path):
    model = click_model()
    with gpuemb.Publisher(model, tmp_path, extras=model_extras(model)) as publisher, pushed_server() as server:
        publisher.publish()
        with syncing(DirectoryFeed(tmp_path), server):
            converges(server, model)
        before = rows_of(server, "user")
        change(model)
        publisher.publish(dense=False)
        newest = max(tmp_path.glob("stream/*/*.safetensors"))
        newest.write_bytes(newest.read_bytes()[:-1] + b"?")
        with syncing(DirectoryFeed(tmp_path), server):
            wait_until(lambda: list(tmp_path.glob("stream/*.damaged")))
            assert "checksum" in server.replica.status.problem
            assert rows_of(server, "user").equal(before)
            publisher.publish()
            converges(server, model)


def test_another_model_is_refused_with_the_cause_while_the_old_one_serves(tmp_path, caplog):
    model, other = click_model(), click_model(ModelSpec(["user", "item"], ["price"], dim=4))
    gpuemb.save(tmp_path, model, extras=model_extras(model))
    with pushed_server() as server, syncing(DirectoryFeed(tmp_path), server) as daemon:
        converges(server, model)
        gpuemb.save(tmp_path, other, extras=model_extras(other))
        wait_until(lambda: daemon.metric("failing", server, stream="0"))
        assert "was saved with dim 4" in caplog.text
        converges(server, model)


def test_a_restarted_server_gets_the_newest_weights_at_once_and_not_the_base_s(tmp_path):
    model = click_model()
    with gpuemb.Publisher(model, tmp_path, extras=model_extras(model)) as publisher, ExitStack() as first_life:
        publisher.publish()
        change(model)
        publisher.publish()
        server = first_life.enter_context(pushed_server())
        with syncing(DirectoryFeed(tmp_path), server, dense_every=10**9) as daemon:
            converges(server, model)
            wait_until(lambda: daemon.metric("lag_seconds", server, stream="dense") > 0.2)
            first_life.close()
            with pushed_server(port_of(server)) as again:
                converges(again, model)
