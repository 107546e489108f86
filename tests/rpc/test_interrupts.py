"""Ctrl-C can leave a lock of gRPC's held, so the main thread must not take any."""

import sys
from contextlib import contextmanager

from gpuemb.rpc import lines
from gpuemb.rpc.security import Role
from gpuemb.rpc.server import Method
from tests.rpc.test_rpc import METHODS, connect, serve


@contextmanager
def entries_into_grpc():
    """The names of the client functions of gRPC's that this thread runs."""
    names = []

    def note(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.endswith("grpc/_channel.py"):
            names.append(code.co_name)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


def test_no_kind_of_call_is_started_or_awaited_on_the_main_thread(monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LIFE", 60)
    methods = METHODS | {"Echo": Method(lambda body, context: body, Role.READ, frequent=True)}
    with serve(methods=methods) as server, connect(server) as client, entries_into_grpc() as names:
        assert client.call("Echo", b"a") == client.start("Echo", b"a")() == b"a"
        assert [client.start("Echo", b"a", on_line=True)() for _ in range(3)] == [b"a"] * 3
        assert client.upload("Join", lambda: [b"a", b"b"]) == b"".join(client.download("Letters", b"ab"))
    assert "unary_unary" in names  # which only makes a stub
    assert not {"__call__", "future", "result", "__next__", "is_active", "add_callback"} & set(names)
