"""Shards in this process, and a connection that can be cut."""

import socket
import threading
from contextlib import suppress

from gpuemb.ps.service import ShardService
from gpuemb.ps.shard import Shard
from gpuemb.rpc.security import Listener
from gpuemb.rpc.server import GrpcServer


class LocalShard:
    def __init__(self, directory, listener=None, **options):
        self.directory, self._listener, self._options, self.port = directory, listener or Listener(), options, 0
        self.start()

    def start(self):
        self.shard = Shard(self.directory, **self._options)
        self.server = GrpcServer(self._listener, self.port, ShardService(self.shard).services())
        self.port, self.address = self.server.port, self.server.address

    def stop(self, *, saving=True):
        """Without `saving`, it leaves the directory as a crash would."""
        if self.server is not None:
            self.server.close(0)
            if not saving:
                self.shard._changes_saved = self.shard._changes
            self.shard.close()
            self.server = None


def addresses(shards):
    return [shard.address for shard in shards]


class Relay:
    """Passes connections on to a loopback port. `on_reply` is called before each reply is passed back."""

    def __init__(self, address):
        self._port = int(address.rpartition(":")[2])
        self._listening = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listening.getsockname()[1]}"
        self.on_reply, self._sockets = lambda: None, []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        while self._sockets:
            with suppress(OSError, IndexError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listening.shutdown(socket.SHUT_RDWR)
        self._listening.close()
        self.cut()

    def _accept(self):
        while True:
            try:
                near, _ = self._listening.accept()
            except OSError:
                return
            try:
                far = socket.create_connection(("127.0.0.1", self._port))
            except OSError:
                near.close()
                continue
            # Before either is shared: from then on, a cut or a peer that leaves may close them at any moment.
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets += [near, far]
            for source, target in [(near, far), (far, near)]:
                threading.Thread(target=self._pass_on, args=(source, target, source is far), daemon=True).start()

    def _pass_on(self, source, target, is_reply):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                if is_reply:
                    self.on_reply()
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
