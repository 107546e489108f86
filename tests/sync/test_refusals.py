import random
import time
from contextlib import closing

import pytest
from typer.testing import CliRunner

import gpuemb
from gpuemb.cli import app
from gpuemb.ps.bodies import as_bodies
from gpuemb.rpc.client import Client
from gpuemb.rpc.errors import RpcError
from gpuemb.rpc.security import Credentials, Listener
from gpuemb.serving.building import Recipe
from gpuemb.serving.directory import DirectorySource
from gpuemb.store.directory import Directory
from gpuemb.sync.feeds import DirectoryFeed, TierFeed
from gpuemb.sync.protocol import SERVICE, as_frames, from_frames
from gpuemb.training.saved import model_extras
from tests.ps.support import addresses
from tests.rpc.support import make_certificate, wait_until
from tests.serving.support import click_model, serving
from tests.sync.support import IDS, attached, cached_server, converges, pushed_server, syncing


def test_tls_and_tokens_from_the_trainer_to_the_server(tmp_path, start_shards, start_serving_shards):
    certificate, key = make_certificate(tmp_path)
    listener, model = Listener("127.0.0.1", certificate, key, "read", "write"), click_model()
    reader, writer = Credentials("read", certificate), Credentials("write", certificate)
    training, replicas = start_shards(1, listener=listener), start_serving_shards(1, listener=listener)

    def feed(credentials=reader):
        return TierFeed(addresses(training), credentials)

    with attached(model, training, credentials=writer) as tier, pushed_server(listener=listener) as whole:
        tier.publish_dense(model_extras(model))
        for target in (whole, *replicas):
            for token, cause in [("read", "may only read"), ("other", "token is wrong"), (None, "needs the header")]:
                credentials = Credentials(token, certificate)
                with pytest.raises(RpcError, match=cause):
                    syncing(feed(), target, credentials=credentials)
                with closing(Client(target.address, SERVICE, credentials)) as client:
                    for method in ("Push", "PushDense"):
                        with pytest.raises(RpcError, match=cause):
                            client.upload(method, lambda: [b"rows"])
        with pytest.raises(RpcError, match="token is wrong"):
            syncing(feed(Credentials("other", certificate)), whole, credentials=writer)
        with pytest.raises(RpcError, match="token is wrong"):
            cached_server(replicas, credentials=Credentials("other", certificate))
        with syncing(feed(), whole, *replicas, credentials=writer), cached_server(replicas, credentials=reader) as hot:
            converges(hot, model)
            wait_until(lambda: whole.replica.tables)
            assert whole.replica.tables["user"].read(IDS).equal(model.embeddings.tables["user"].read(IDS))


def test_wrong_peers_are_refused_with_the_cause(tmp_path, start_shards, start_serving_shards):
    training, replicas = start_shards(2), start_serving_shards(2)
    with attached(click_model(), training), serving(DirectorySource(tmp_path, Recipe())) as follower:
        with pytest.raises(RpcError, match="follows a directory"):
            syncing(DirectoryFeed(tmp_path), follower)
        with pytest.raises(RpcError, match="neither `gpuemb serve` nor"):
            syncing(DirectoryFeed(tmp_path), training[0])
        with pytest.raises(ValueError, match="wrong shard list"):
            syncing(TierFeed(addresses(training[::-1])), *replicas)
        with pytest.raises(ValueError, match="needs the training shards"):
            syncing(TierFeed(addresses(replicas)), *replicas)
        with pytest.raises(ValueError, match="is no serving shard"):
            cached_server(training)
        with pytest.raises(ValueError, match="wrong shard list"):
            cached_server(replicas[::-1])
        with syncing(TierFeed(addresses(training)), follower, *replicas):  # one that refuses stops no other
            wait_until(lambda: all(one.shard.published for one in replicas))


def test_a_training_shard_that_takes_over_an_address_is_never_read(start_shards):
    (shard,) = start_shards(1)
    attached(click_model(), [shard]).close()
    shard.stop()
    with cached_server([shard]) as server:
        shard.start()
        wait_until(lambda: "is no serving shard" in server.replica.status.problem)
        assert not server.replica.endpoints


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sync", "--from", "absent", "--to", "localhost:1"], "neither a directory nor host:port"),
        (["sync", "--from", ".", "--to", "nowhere"], "must look like host:port"),
        (["sync", "--from", ".", "--to", "localhost:1,localhost:1"], "each once"),
        (["sync", "--from", ".", "--to", "localhost:1", "--dtype", "fp16"], "--dtype is for shards"),
        (["serve", ".", "--rows-from", "localhost:1"], "not both"),
        (["ps", "--replica", "--dir", "."], "keeps nothing on disk"),
        (["ps"], "needs --dir"),
    ],
)
def test_bad_settings_end_with_one_line(arguments, cause, monkeypatch):
    monkeypatch.setattr("gpuemb.rpc.lifecycle.start_service", lambda: None)  # it would take over pytest's signals
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, cause in result.output) == (1, True), result.output


def test_frames_carry_any_bodies():
    rng = random.Random(0)
    for _ in range(200):
        bodies = [rng.randbytes(rng.randrange(40)) for _ in range(rng.randrange(4))]
        assert list(from_frames(as_frames(bodies, rng.randrange(1, 20)))) == bodies


def test_a_mangled_push_is_refused_and_changes_nothing(tmp_path):
    model, rng = click_model(), random.Random(0)
    gpuemb.save(tmp_path, model, extras=model_extras(model))
    whole = list(as_frames(as_bodies(Directory(tmp_path).newest()[0].updates()[0]), 1 << 14))
    with pushed_server() as server, closing(Client(server.address, SERVICE)) as client:
        for _ in range(40):
            place = rng.randrange(len(whole))
            junk = rng.randbytes(rng.choice([8, 3, len(whole[place])]))
            frames = whole[:place] + rng.choice([[], [junk, *whole[place + 1 :]]])
            with pytest.raises(RpcError) as refusal:
                client.upload("Push", frames.copy, retry=False)
            assert refusal.value.code.name in ("INVALID_ARGUMENT", "DATA_LOSS")
            assert not server.replica.endpoints
        client.upload("Push", whole.copy)
        converges(server, model)


def test_after_resharding_to_fewer_shards_the_feed_says_that_its_list_is_wrong(start_shards):
    old = start_shards(2)
    with attached(click_model(), old), closing(TierFeed(addresses(old))) as feed:
        feed.check()
        for shard in old:
            shard.stop()
        [new] = start_shards(1)
        new.stop()
        new.port = old[0].port
        new.start()
        with attached(click_model(), [new]):

            def is_refused():
                with pytest.raises(RpcError) as caught:
                    feed.dense(time.monotonic())
                return "wrong shard list" in str(caught.value)

            wait_until(is_refused)
