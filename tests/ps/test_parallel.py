import threading

import gpuemb
from gpuemb.ps.service import ShardService
from tests.distributed.support import IDS
from tests.engine.support import train
from tests.ps.support import addresses


def test_pulls_and_pushes_reach_all_shards_before_any_answers(start_shards, monkeypatch):
    module, check = gpuemb.Embedding(1, initializer=gpuemb.init.Constant()), ShardService._check_place
    rounds = []
    all_called = threading.Barrier(3, lambda: rounds.append(True), timeout=30)

    def wait_for_the_others(service, context):
        all_called.wait()
        return check(service, context)

    with gpuemb.ps.attach(module, addresses(start_shards(3))):
        monkeypatch.setattr(ShardService, "_check_place", wait_for_the_others)
        train(module, gpuemb.optim.SGD(module, lr=1), IDS, -1)
        assert len(rounds) == 2
        assert module.table.read(IDS).eq(1).all()
