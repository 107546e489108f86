"""The change stream into the tier, from a Publisher, and out of it, to followers."""

import pytest
import torch

import gpuemb
from gpuemb.distributed.routing import owner_of
from gpuemb.ps import Publisher, attach
from gpuemb.ps.bodies import Spool
from gpuemb.ps.tier import Tier
from gpuemb.rpc.errors import RpcError
from gpuemb.store.replica import Replica
from tests.distributed.support import IDS, Everything, assert_same_model, train_alike
from tests.engine.support import assert_close
from tests.ps.support import addresses


def follow(tier, replica, **options):
    """Brings a replica up to date, and returns what each shard sent."""
    manifests = []
    for shard in range(len(tier)):
        with Spool(1000) as spool:
            update = spool.receive(tier.versions(shard, replica.version(shard), **options))
            replica.apply(update)
        manifests.append(update.manifest)
    return manifests


def kinds(manifests):
    return [manifest.kind for manifest in manifests]


def test_followers_get_a_base_then_deltas_and_a_base_after_a_restart(start_shards):
    shards, model, copy = start_shards(2), Everything(), Everything(1)
    attached, replica = attach(model, addresses(shards)), Replica(copy, shard_of=owner_of)
    tier = Tier(addresses(shards))
    for steps, expected in [(range(3), ["base", "base"]), (range(3, 7), ["delta", "delta"]), ([8], ["delta", "base"])]:
        train_alike([model], steps)
        attached.publish_dense({"step": steps[-1]})
        if expected == ["delta", "base"]:
            shards[1].stop()
            shards[1].start()
        manifests = follow(tier, replica)
        assert kinds(manifests) == expected
        assert [manifest.extras["step"] for manifest in manifests] == [steps[-1]] * 2
        assert_same_model(copy, model)
    assert [manifest.size for manifest in follow(tier, replica, dense=False)] == [0, 0]


def test_a_follower_that_was_long_away_still_gets_a_delta(start_shards, monkeypatch):
    monkeypatch.setattr("gpuemb.ps.versions._MOST_POSITIONS", 4)
    module, copies = gpuemb.Embedding(4), [gpuemb.Embedding(4) for _ in range(2)]
    tier, (slow, quick) = attach(module, addresses(start_shards(1))).tier, map(Replica, copies)
    follow(tier, quick), follow(tier, slow)
    for one in IDS[:10]:
        module.table.write(one, torch.rand(4))
        follow(tier, quick)
    assert kinds(follow(tier, slow, dtype=torch.float16)) == ["delta"]
    assert_close(copies[0].table.read(IDS), module.table.read(IDS), 1e-3)


def test_a_publisher_feeds_the_tier(start_shards, device):
    shards, (model, reader, copy) = start_shards(3), (Everything(seed, device) for seed in range(3))
    publisher, replica = Publisher(model, addresses(shards)), Replica(copy, shard_of=owner_of)
    attached = attach(reader, addresses(shards))
    for step in range(3):
        train_alike([model], range(3 * step, 3 * step + 3))
        model.weighted.table.erase(IDS[step::5])
        if step == 2:
            shards[0].stop(saving=False)
            shards[0].start()
        publisher.publish()
        attached.load_dense()
        assert kinds(follow(publisher.tier, replica)).count("base") == (3, 0, 1)[step]
        for other in (reader, copy):
            assert_same_model(other, model)


def test_a_publisher_and_workers_do_not_share_a_tier(start_shards):
    published, trained = (addresses(start_shards(1)) for _ in range(2))
    Publisher(Everything(), published)
    model = Everything()
    attach(model, published)
    with pytest.raises(RpcError, match="fed by a Publisher"):
        model.weighted.table.erase(IDS)
    attach(Everything(), trained)
    with pytest.raises(RpcError, match="trained by attached workers"):
        Publisher(Everything(), trained)


def test_dense_weights_arrive_after_the_first_rows(start_shards, monkeypatch):
    shards, upload, finished = start_shards(3), Tier.upload, []

    def noting(tier, shard, *arguments):
        assert shard or sorted(finished) == [1, 2]
        reply = upload(tier, shard, *arguments)
        finished.append(shard)
        return reply

    publisher = Publisher(Everything(), addresses(shards))
    monkeypatch.setattr(Tier, "upload", noting)
    publisher.publish()
    assert len(finished) == 3


def test_a_snapshot_that_is_being_copied_outlasts_newer_ones(start_shards):
    (local,), module = start_shards(1, keep=1), gpuemb.Embedding(4)
    attach(module, [local.address])
    module.table.write(IDS, torch.ones(len(IDS), 4))
    with local.shard.exporting() as snapshot:
        local.shard.save()
        snapshot.verify()
    local.shard.save()
    assert len(list((local.directory / "snapshots").glob("*.json"))) == 1
