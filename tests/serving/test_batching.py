import select
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import numpy as np
import pytest
import torch

import gpuemb
from gpuemb.serving import pacing
from gpuemb.serving.pacing import PacedUpdate, Pacer
from gpuemb.store.chunks import Bytes, Update
from gpuemb.store.producing import Producer
from tests.rpc.support import wait_until
from tests.serving.clients import FORMS, Refused, connect
from tests.serving.support import fetch, metric, post, serving

HOLD, POISON = 1000, 666


class Gated(torch.nn.Module):
    """Scores an id as itself. The id HOLD stops its batch until `release` is set, and POISON fails it."""

    def __init__(self):
        super().__init__()
        self.entered, self.release, self.batches = threading.Event(), threading.Event(), []

    def forward(self, id):
        self.batches.append(sorted(id.tolist()))
        if HOLD in id:
            self.entered.set()
            assert self.release.wait(30)
        if POISON in id:
            raise ArithmeticError("poisoned")
        return id.float()


class Held:
    """A server whose model is busy."""

    def __init__(self, server, model, pool):
        self.server, self.model, self.pool = server, model, pool
        self.first = pool.submit(self.ask, [HOLD])
        assert model.entered.wait(30)
        model.batches.clear()

    def ask(self, ids, form="grpc", **options):
        with connect(self.server, form) as triton:
            return triton.infer("default", {"id": ids}, **options).tolist()

    def queued(self):
        return metric(self.server.http_address, "gpuemb_queued_requests") - 1

    def enqueue(self, ids, form="grpc"):
        before = self.queued()
        future = self.pool.submit(self.ask, ids, form)
        wait_until(lambda: self.queued() > before)
        return future


@pytest.fixture
def held(request):
    model = Gated()
    with serving(model, **getattr(request, "param", {})) as server, ThreadPoolExecutor(8) as pool:
        try:
            yield Held(server, model, pool)
        finally:
            model.release.set()


@pytest.mark.parametrize("held", [{"max_batch": 4}], indirect=True)
def test_waiting_requests_share_batches_up_to_the_limit(held):
    requests = [[1], [2, 3], [4], [5, 6, 7, 8, 9], [10]]
    futures = [held.enqueue(ids, FORMS[index % 3]) for index, ids in enumerate(requests)]
    held.model.release.set()
    assert [future.result() for future in futures] == requests
    assert held.model.batches == [[1, 2, 3, 4], [5, 6, 7, 8, 9], [10]]


def test_a_bad_request_does_not_fail_its_batch(held):
    first, poisoned, last = (held.enqueue([id]) for id in (1, POISON, 2))
    with pytest.raises(Refused, match="must have an integer type"):
        held.ask([0.5])
    held.model.release.set()
    assert (first.result(), last.result()) == ([1], [2])
    with pytest.raises(Refused, match=r"INTERNAL.*poisoned"):
        poisoned.result()
    assert held.model.batches[0] == [1, 2, POISON]


@pytest.mark.parametrize("held", [{"max_queue": 3}], indirect=True)
def test_a_full_queue_sheds_load_and_recovers(held):
    futures = [held.enqueue([id]) for id in (1, 2)]
    for form, status in [("grpc", "UNAVAILABLE"), ("json", "503")]:
        with pytest.raises(Refused, match=f"{status}.*queue is full"):
            held.ask([3], form)
    assert fetch(held.server.http_address, "/v2/health/live")[0] == 200
    held.model.release.set()
    assert [future.result() for future in futures] == [[1], [2]]
    assert held.ask([3]) == [3]


def test_an_expired_request_is_answered_and_never_run(held):
    for form, option, status in [
        ("grpc", {"client_timeout": 0.05}, "DEADLINE_EXCEEDED"),
        ("grpc", {"timeout": 20_000}, "DEADLINE_EXCEEDED"),
        ("binary", {"timeout": 20_000}, "504"),
    ]:
        with pytest.raises(Refused, match=status):
            held.ask([1], form, **option)
    wait_until(lambda: held.queued() == 0)
    held.model.release.set()
    assert held.ask([2]) == [2]
    assert held.model.batches == [[2]]


def test_closing_answers_what_it_has_taken(held):
    futures = [held.first, held.enqueue([1]), held.enqueue([2], "json")]
    closed = held.pool.submit(held.server.close)
    wait_until(lambda: fetch(held.server.http_address, "/v2/health/ready")[0] == 400)
    with pytest.raises(Refused, match=r"503.*shutting down"):
        held.ask([3], "json")
    held.model.release.set()
    assert [future.result() for future in futures] == [[HOLD], [1], [2]]
    closed.result()


def test_scores_that_json_cannot_hold_are_null():
    class Inverse(torch.nn.Module):
        def forward(self, id):
            return 1 / id

    with serving(Inverse()) as server:
        np.testing.assert_array_equal(post(server.http_address, "default", id=[0, 2]), [np.nan, 0.5])


@pytest.mark.parametrize("busy", [False, True])
def test_updates_are_cut_into_turns_only_under_load(busy, monkeypatch):
    model, sink, pacer = gpuemb.Embedding(64), Bytes(), Pacer()
    model.table.write(torch.arange(2000), torch.randn(2000, 64))
    manifest, _ = Producer(model).produce(sink, None)
    monkeypatch.setattr(pacing.time, "perf_counter", lambda: 100.0)
    pacer.begin()
    pacer.last_request = 100.0 if busy else 90.0
    pieces = [fields for _, _, fields in PacedUpdate(Update.from_bodies(manifest, sink.bodies), pacer).pieces()]
    assert (len(pieces) > 1) == busy
    ids, weights = (torch.cat([fields[name] for fields in pieces]) for name in ("ids", "weights"))
    assert sorted(ids.tolist()) == list(range(2000))
    assert torch.equal(weights, model.table.read(ids))


def begin_upload(server, sent, length):
    connection = HTTPConnection(server.http_address, timeout=5)
    connection.request("POST", "/v2/models/default/infer", b" " * sent, {"Content-Length": str(length)})
    return closing(connection)


def test_a_body_that_never_ends_meets_the_deadline():
    with serving(Gated(), timeout=0.05, grace=0) as server, begin_upload(server, 10, 11) as connection:
        assert connection.getresponse().status == 504


def test_bodies_that_are_still_arriving_take_bounded_memory():
    size = 300_000
    with serving(Gated(), max_request_bytes=size, grace=0) as server:
        with ExitStack() as stack:
            stalled = [stack.enter_context(begin_upload(server, size - 1, size)) for _ in range(20)]
            ready, _, _ = select.select([one.sock for one in stalled], [], [], 5)
            assert {one.getresponse().status for one in stalled if one.sock in ready} == {503}
            assert fetch(server.http_address, "/v2/models/default/infer", b"{")[0] == 400  # small ones still get in
        wait_until(lambda: fetch(server.http_address, "/v2/models/default/infer", b" " * size)[0] == 400)
