import json
import ssl
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from grpc import StatusCode
from prometheus_client import Gauge

from gpuemb.rpc.client import Client
from gpuemb.rpc.errors import RpcError
from gpuemb.rpc.http import HttpServer, new_registry
from gpuemb.rpc.security import Credentials, Listener, Role, read_token
from gpuemb.rpc.server import GrpcServer, Method
from tests.rpc.support import make_certificate


def refuse(body, context):
    raise ValueError(body.decode())


def letters(body, context):
    yield from (bytes([letter]) for letter in body)


METHODS = {
    "Ping": Method(lambda body, context: b"pong", Role.ANYONE),
    "Echo": Method(lambda body, context: body, Role.READ),
    "Refuse": Method(refuse, Role.READ),
    "Letters": Method(letters, Role.READ),
    "Join": Method(lambda bodies, context: b"".join(bodies), Role.WRITE, upload=True),
}


def serve(listener=None, port=0, methods=METHODS, **options):
    return closing(GrpcServer(listener or Listener(), port, {"test.Service": methods}, **options))


def connect(server, credentials=None):
    return closing(Client(server.address, "test.Service", credentials or Credentials()))


def code_of(call, *arguments, **options):
    with pytest.raises(RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code


def test_each_kind_of_call():
    with serve() as server, connect(server) as client:
        assert client.call("Echo", b"x" * 5_000_000) == b"x" * 5_000_000
        assert [wait() for wait in [client.start("Echo", b"a"), client.start("Echo", b"")]] == [b"a", b""]
        assert client.upload("Join", lambda: [b"a", b"b"]) == b"ab"
        assert list(client.download("Letters", b"ab")) == [b"a", b"b"]
        assert list(client.download("Letters", b"")) == []


def test_errors_carry_their_cause_however_long():
    with serve(max_message_bytes=100_000) as server, connect(server) as client:
        with pytest.raises(RpcError, match=f"{server.address}: éé") as caught:
            client.call("Refuse", "é".encode() * 40_000)
        assert caught.value.code == StatusCode.INVALID_ARGUMENT
        assert code_of(client.call, "Echo", bytes(100_001)) == StatusCode.RESOURCE_EXHAUSTED
        with pytest.raises(RpcError, match=r"no test\.Service, or an older one"):
            client.call("Absent", b"")
        with pytest.raises(ZeroDivisionError):
            client.upload("Join", lambda: (bytes(1 // size) for size in (1, 0)))


def test_unavailable_is_retried_until_the_deadline(monkeypatch, caplog):
    monkeypatch.setattr("gpuemb.rpc.client._QUIET_SECONDS", 0)
    attempts = []

    def third_time(body, context):
        attempts.append(body)
        if body == b"never" or attempts.count(body) < 3:
            raise RpcError(StatusCode.UNAVAILABLE, "starting")
        return b"done"

    with serve(methods={"Try": Method(third_time, Role.READ)}) as server, connect(server) as client:
        assert client.call("Try", b"call") == client.start("Try", b"start")() == b"done"
        assert caplog.text.count("still trying") == caplog.text.count(f"{server.address}: starting") == 2
        assert code_of(client.call, "Try", b"once", retry=False) == StatusCode.UNAVAILABLE
        assert attempts.count(b"once") == 1
        assert code_of(client.call, "Try", b"never", timeout=0.1) in (
            StatusCode.UNAVAILABLE,
            StatusCode.DEADLINE_EXCEEDED,
        )


def test_a_client_outlives_a_restart_and_closing_finishes_running_calls():
    entered, release = threading.Event(), threading.Event()

    def slow(body, context):
        entered.set()
        release.wait()
        return body

    with serve(methods={"Echo": Method(slow, Role.READ)}) as server, connect(server) as client:
        wait = client.start("Echo", b"running", retry=False)
        entered.wait()
        assert code_of(client.call, "Echo", b"", timeout=0.05) == StatusCode.DEADLINE_EXCEEDED
        with ThreadPoolExecutor() as pool:
            pool.submit(server.close)
            release.set()
            assert wait() == b"running"
        wait = client.start("Echo", b"again")
        with serve(port=server.port):
            assert wait() == b"again"


def test_tokens_have_roles_over_tls(tmp_path):
    certificate, key = make_certificate(tmp_path)
    with serve(Listener("127.0.0.1", certificate, key, "reader", "writer")) as server:
        for token in (None, "wrong", "reader2"):
            with connect(server, Credentials(token, certificate)) as client:
                assert client.call("Ping", b"") == b"pong"
                assert code_of(client.call, "Echo", b"") == StatusCode.UNAUTHENTICATED
                assert code_of(list, client.download("Letters", b"a")) == StatusCode.UNAUTHENTICATED
        with connect(server, Credentials("reader", certificate)) as client:
            assert client.call("Echo", b"a") == b"a"
            assert code_of(client.upload, "Join", lambda: [b"a"]) == StatusCode.PERMISSION_DENIED
        with connect(server, Credentials("writer", certificate)) as client:
            assert client.call("Echo", b"a") == client.upload("Join", lambda: [b"a"]) == b"a"
        with connect(server, Credentials("writer")) as plain:
            assert code_of(plain.call, "Ping", b"", retry=False) == StatusCode.UNAVAILABLE


def test_metrics_need_the_token_and_health_does_not(tmp_path):
    certificate, key = make_certificate(tmp_path)
    registry = new_registry()
    Gauge("answer", "", registry=registry).set(42)
    context = ssl.create_default_context(cafile=certificate)
    with closing(HttpServer(Listener("127.0.0.1", certificate, key, "reader"), 0, registry)) as server:

        def get(path, **headers):
            request = urllib.request.Request(f"https://{server.address}{path}", headers=headers)
            with urllib.request.urlopen(request, context=context) as reply:
                return reply.read()

        assert get("/healthz") == b""
        assert b"\nanswer 42" in get("/metrics", authorization="Bearer reader")
        with pytest.raises(urllib.error.HTTPError, match="401") as caught:
            get("/metrics", authorization="Bearer \xe9")
        assert json.load(caught.value) == {"error": "the token is wrong"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_other_addresses_need_tls_and_a_token(host, tmp_path):
    certificate, key = make_certificate(tmp_path)
    for options in ({}, {"token": "a"}, {"certificate": certificate, "key": key}):
        with pytest.raises(ValueError, match="needs TLS"):
            Listener(host, **options)
    assert Listener(host, certificate, key, "a").ssl_context()
    assert Listener(host, insecure=True).ssl_context() is None
    assert Credentials("a").uses_tls(host)
    assert not Credentials("a", insecure=True).uses_tls(host)


def test_bad_settings_are_refused(tmp_path):
    (tmp_path / "empty").write_text("\n")
    with pytest.raises(ValueError, match="empty must hold"):
        read_token(None, tmp_path / "empty")
    with pytest.raises(ValueError, match="no PEM certificate"):
        Listener("127.0.0.1", tmp_path / "empty", tmp_path / "empty")
    with pytest.raises(ValueError, match="must differ"):
        Listener(token="same", write_token="same")
    with pytest.raises(ValueError, match="host:port"):
        Client("localhost", "test.Service")
    with serve() as server:
        with pytest.raises(OSError, match="cannot listen"):
            serve(port=server.port)
        with pytest.raises(OSError, match="cannot listen"):
            HttpServer(Listener(), server.port, new_registry())


def test_credentials_come_from_the_environment_and_stay_out_of_repr(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("secret\n")
    monkeypatch.setenv("GPUEMB_TOKEN", "reader")
    assert Credentials.from_environment() == Credentials("reader")
    monkeypatch.setenv("GPUEMB_WRITE_TOKEN_FILE", str(tmp_path / "token"))
    assert Credentials.from_environment() == Credentials("secret")
    assert "secret" not in repr(Credentials.from_environment()) + repr(Listener(token="secret"))


def test_stalled_streams_leave_threads_for_other_calls():
    go_on = threading.Event()

    def stalling(body, context):
        yield b"first"
        go_on.wait(30)

    with (
        serve(methods=METHODS | {"Stall": Method(stalling, Role.READ)}, threads=4) as server,
        connect(server) as client,
    ):
        streams = [client.download("Stall", b"") for _ in range(3)]
        assert [next(stream) for stream in streams] == [b"first"] * 3
        assert code_of(next, client.download("Stall", b"", retry=False)) == StatusCode.UNAVAILABLE
        assert code_of(client.upload, "Join", lambda: [b"a"], retry=False) == StatusCode.UNAVAILABLE
        assert client.call("Echo", b"a") == b"a"
        go_on.set()
        assert client.upload("Join", lambda: [b"a"]) == b"a"
