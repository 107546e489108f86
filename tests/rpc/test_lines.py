import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from grpc import StatusCode

from gpuemb.rpc import lines
from gpuemb.rpc.client import Client
from gpuemb.rpc.errors import RpcError
from gpuemb.rpc.security import Credentials, Listener, Role
from gpuemb.rpc.server import GrpcServer, Method
from tests.ps.support import Relay


class Echo:
    """Notes the gRPC call that each request came in."""

    def __init__(self):
        self.calls, self.release = [], threading.Event()

    def __call__(self, body, context):
        self.calls.append(context)
        if body == b"refuse":
            raise ValueError("the cause")
        if body == b"stall":
            self.release.wait(30)
        return body + dict(context.invocation_metadata()).get("suffix", "").encode()

    def distinct_calls(self):
        return len(set(map(id, self.calls)))


@contextmanager
def serving(listener=None, role=Role.READ, **options):
    echo = Echo()
    services = {"test.Service": {"Echo": Method(echo, role, frequent=True)}}
    server = GrpcServer(listener or Listener(), 0, services, **options)
    try:
        yield server, echo
    finally:
        echo.release.set()
        server.close(0)


def connect(address, timeout=600, token=None):
    return closing(Client(address, "test.Service", Credentials(token), timeout=timeout))


def start(client, body, **options):
    return client.start("Echo", body, on_line=True, **options)


def ask(client, *bodies, **options):
    return [start(client, body, **options)() for body in bodies]


@pytest.fixture
def long_lines(monkeypatch):
    """So that a slow machine does not change which requests share a line."""
    monkeypatch.setattr(lines, "LONGEST_LIFE", 60)
    monkeypatch.setattr(lines, "_PAUSE_AFTER_FAILURE", 60)


def test_requests_after_the_first_share_a_line_while_their_headers_are_equal(long_lines):
    with serving() as (server, echo), connect(server.address) as client:
        bodies = [b"a", b"", b"x" * 9_000_000, b"b"]
        assert ask(client, *bodies) == bodies
        assert echo.distinct_calls() == 2
        assert ask(client, b"a", b"b", metadata={"suffix": "!"}) == [b"a!", b"b!"]
        assert echo.distinct_calls() == 3


def test_a_reply_that_nobody_took_reaches_no_other_caller(long_lines):
    with serving() as (server, _), connect(server.address) as client:
        ask(client, b"first", b"opens")
        start(client, b"abandoned")
        waits = [start(client, b"a"), start(client, b"b")]
        assert [wait() for wait in reversed(waits)] == [b"b", b"a"]


def test_a_refusal_on_a_line_names_its_cause(long_lines):
    with serving() as (server, _), connect(server.address) as client:
        ask(client, b"first", b"opens")
        with pytest.raises(RpcError, match=f"{server.address}: the cause") as caught:
            ask(client, b"refuse")
        assert caught.value.code == StatusCode.INVALID_ARGUMENT
        assert ask(client, b"a") == [b"a"]


def test_a_line_needs_its_methods_role():
    listener = Listener(token="reader", write_token="writer")
    with serving(listener, Role.WRITE) as (server, echo):
        with connect(server.address, token="reader") as client, pytest.raises(RpcError, match="may only read"):
            client.call("EchoLine", b"a")
        assert not echo.calls
        with connect(server.address, token="writer") as client:
            assert client.call("EchoLine", b"a") == b"a"


def test_lines_beyond_the_quota_become_calls_and_take_no_thread_from_them(long_lines):
    with serving(threads=1, lines=1) as (server, echo), connect(server.address) as one, connect(server.address) as two:
        ask(one, b"first", b"opens")
        assert ask(two, b"a", b"b", b"c", retry=False) == [b"a", b"b", b"c"]
        assert echo.distinct_calls() == 5


def test_the_deadline_holds_for_a_stalled_request_but_not_for_a_reply_that_is_awaited_late():
    with serving() as (server, _), connect(server.address, timeout=2) as client:
        ask(client, b"first", b"opens")
        answered, stalled = start(client, b"answered"), start(client, b"stall")
        with pytest.raises(RpcError) as caught:
            stalled()
        assert caught.value.code == StatusCode.DEADLINE_EXCEEDED
        assert answered() == b"answered"


def test_a_failed_line_that_is_awaited_late_has_its_time_left():
    with serving(lines=0) as (server, _), connect(server.address, timeout=2) as client:
        ask(client, b"first")
        refused = start(client, b"a")
        time.sleep(2)  # as when another peer stalls
        assert refused() == b"a"


def test_an_idle_line_ends_so_that_the_server_can_close():
    with serving() as (server, echo), connect(server.address) as client:
        while echo.distinct_calls() == len(echo.calls):
            ask(client, b"a")
        ended = threading.Event()
        assert not echo.calls[-1].add_callback(ended.set) or ended.wait(30)


def test_each_thread_gets_its_own_replies_while_lines_end_and_are_cut(monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LIFE", 0.05)
    monkeypatch.setattr(lines, "_PAUSE_AFTER_FAILURE", 0)

    def work(seed):
        choices = random.Random(seed)
        for number in range(300):
            body = f"{seed} {number}".encode()
            wait = start(client, body)
            if choices.random() < 0.005:
                relay.cut()
            if choices.random() < 0.02:
                time.sleep(0.01)
            if choices.random() < 0.95:
                assert wait() == body

    with (
        serving() as (server, echo),
        closing(Relay(server.address)) as relay,
        connect(relay.address) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(work, range(4)))
        assert echo.distinct_calls() < len(echo.calls)
