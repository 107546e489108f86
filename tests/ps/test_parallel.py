import threading

import torch

import gpuemb
from gpuemb.ps.service import ShardService
from gpuemb.rpc import lines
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


def test_lookups_and_reads_go_over_lines(start_shards, monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LIFE", 60)
    module, check, calls = gpuemb.Embedding(3), ShardService._check_place, []
    with gpuemb.ps.attach(module, addresses(start_shards(2)), timeout=600):
        rows = torch.randn(len(IDS), 3)
        module.table.write(IDS, rows)
        monkeypatch.setattr(ShardService, "_check_place", lambda *both: (calls.append(both[1]), check(*both))[1])
        for count in (len(IDS), 0, 1, 2, len(IDS)):
            assert module(IDS[:count]).equal(rows[:count])
            assert module.table.read(IDS[:count]).equal(rows[:count])
        # On each of two shards, two methods have a first call and a line.
        assert len(set(map(id, calls))) == 8 < len(calls)
