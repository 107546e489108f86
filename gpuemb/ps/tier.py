"""A client of all the shards at once."""

import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from grpc import StatusCode

from gpuemb.distributed.agreement import difference
from gpuemb.distributed.messages import Message, unpack
from gpuemb.distributed.routing import MAX_OWNERS
from gpuemb.distributed.worker import tables_of
from gpuemb.nn.module import TableModule
from gpuemb.ps.bodies import as_bodies
from gpuemb.ps.protocol import CHANGE_HEADER, FREQUENT, PLACE_HEADER, SERVICE, Place, plain
from gpuemb.rpc.client import Client
from gpuemb.rpc.errors import RpcError
from gpuemb.rpc.security import Credentials
from gpuemb.store.chunks import Update
from gpuemb.store.manifest import Version
from gpuemb.table import changes

TIMEOUT = 120.0
_LOOKS = 3
# After these, nobody knows whether the shard acted.
_UNANSWERED = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED)


class Tier:
    """`addresses` are in shard order, as a list or joined by commas. Each call is retried for `timeout` seconds."""

    def __init__(
        self, addresses: str | Sequence[str], credentials: Credentials | None = None, timeout: float = TIMEOUT
    ) -> None:
        addresses = [one.strip() for one in addresses.split(",")] if isinstance(addresses, str) else list(addresses)
        if not 1 <= len(addresses) <= MAX_OWNERS:
            raise ValueError(f"give from 1 to {MAX_OWNERS:,} shard addresses, got {len(addresses):,}")
        self.clients = [Client(address, SERVICE, credentials, timeout=timeout) for address in addresses]
        self.run: str | None = None  # until the shards hold a model
        self.is_published = False
        # Shards remember each sender's latest number, and so apply a repeated change only once.
        self._sender, self._number = secrets.token_hex(12), 0
        self._unanswered: dict[int, tuple[str, Message, int]] = {}
        self._changing = threading.RLock()

    def __len__(self) -> int:
        return len(self.clients)

    def close(self) -> None:
        for client in self.clients:
            client.close()

    def describe(self) -> list[dict[str, Any]]:
        """What each shard holds. Refuses a list that is not all the shards of one run, in order, or all new ones."""
        for _ in range(_LOOKS):  # another worker may be setting the shards up between two replies
            described = [reply.header for reply in self.ask("Describe")]
            if len({one["place"] is None for one in described}) == 1:
                break
        places = [one["place"] and Place(*one["place"]) for one in described]
        known = next((place for place in places if place), None)
        seen: dict[str, str] = {}
        for index, (client, one, place) in enumerate(zip(self.clients, described, places, strict=True)):
            if one["instance"] in seen:
                raise ValueError(f"wrong shard list: {seen[one['instance']]} and {client.address} are the same server")
            seen[one["instance"]] = client.address
            if known is None:
                continue
            expected = Place(known.run, index, len(self))
            if place and place != expected:
                raise ValueError(f"wrong shard list: {client.address} is {place}, but is listed as {expected}")
            if not place and (not places[0] or any(other["has_rows"] for other in described)):
                raise ValueError(
                    f"wrong shard list: {client.address} is empty, but is listed as {expected}, which has rows. "
                    "Was it started with another --dir?"
                )
        self.run = known and known.run
        return described

    def join(self, modules: Mapping[str, TableModule], *, is_published: bool, extras: dict[str, Any]) -> dict[str, Any]:
        """Checks modules against the shards', makes those that they lack, and returns each one's progress there.

        Shards with no extras take these along with the modules, so that no server sees the tables without them.
        """
        ours: dict[str, Any] = {
            name: {"tables": tables_of(module), "progress": changes.progress(module.group)}
            for name, module in modules.items()
        }
        described = self.describe()
        for client, shard in zip(self.clients, described, strict=True):
            for name in ours.keys() & shard["modules"].keys():
                if problem := difference(ours[name]["tables"], shard["modules"][name]["tables"]):
                    raise ValueError(f"the module {name!r} differs from the one on {client.address}: {problem}")
        known, self.is_published = described[0]["modules"], described[0]["is_published"]
        if known and not ours.keys() & known.keys():
            raise ValueError(f"these shards hold another model, with the modules {list(known)}, not {list(ours)}")
        if is_published or extras or any(ours.keys() - shard["modules"].keys() for shard in described):
            known = self._register(ours, is_published=is_published, extras=extras)
        return {name: known[name]["progress"] for name in ours}

    def _register(self, modules: dict[str, Any], **fields: Any) -> dict[str, Any]:
        """Shard 0 goes first, and so decides between the runs and seeds of workers that start together."""

        def request(run: str, shard: int) -> Message:
            return plain(place=Place(run, shard, len(self)), modules=modules, **fields)

        first = self._start(0, "Register", request(self.run or secrets.token_hex(8), 0))().header
        run = self.run = first["place"][0]
        modules = {name: first["modules"][name] for name in modules}
        self.start("Register", (request(run, shard) for shard in range(len(self))))()
        return modules

    def versions(
        self,
        shard: int,
        since: Version | None,
        *,
        dense: bool = True,
        dtype: torch.dtype | None = None,
        timeout: float | None = None,
    ) -> Iterator[bytes]:
        """A shard's delta since a version, or else its base, for `Spool.receive`. It takes only the right to read."""
        if self.run is None:
            self.describe()
        return self.download(shard, "Versions", plain(since=since, dense=dense, dtype=str(dtype)), timeout)

    def ask(self, method: str, timeout: float | None = None, **header: Any) -> list[Message]:
        """The same request to every shard."""
        return self.start(method, [plain(**header)] * len(self), timeout)()

    def upload(self, shard: int, method: str, update: Update, timeout: float | None = None) -> Message:
        bodies, metadata = partial(as_bodies, update), self.metadata(shard)
        return unpack(self.clients[shard].upload(method, bodies, metadata=metadata, timeout=timeout))

    def start(
        self, method: str, requests: Iterable[Message], timeout: float | None = None, *, ahead: bool = False
    ) -> Callable[[], list[Message]]:
        """Returns a function that gives all the replies. Requests go out at once if they are wanted `ahead`, or else
        when it is called. They must be safe to repeat."""

        @cache
        def send() -> list[Callable[[], Message]]:
            self.finish_changes()
            return [self._start(index, method, one, timeout=timeout, ahead=ahead) for index, one in enumerate(requests)]

        if ahead:
            send()
        return cache(lambda: [reply() for reply in reversed(send())][::-1])

    def call(self, method: str, bodies: Iterable[bytes]) -> list[bytes]:
        """`start` and its wait, for bodies that are not messages."""
        self.finish_changes()
        waits = [self._send(index, method, body) for index, body in enumerate(bodies)]
        return [reply() for reply in reversed(waits)][::-1]

    def download(self, shard: int, method: str, request: Message, timeout: float | None = None) -> Iterator[Any]:
        """The bodies of a streamed reply."""
        self.finish_changes()
        body: Any = request.body
        return self.clients[shard].download(method, body, metadata=self.metadata(shard), timeout=timeout)

    def change(self, method: str, requests: Iterable[Message]) -> None:
        """Has each shard apply its request once. One that stays unanswered is sent again before any later call."""
        with self._changing:
            self.finish_changes()
            self._number += 1
            replies = {}
            for index, request in enumerate(requests):
                self._unanswered[index] = method, request, self._number
                replies[index] = self._start(index, *self._unanswered[index])
            self._await_changes(replies)

    def finish_changes(self) -> None:
        if self._unanswered:
            with self._changing:
                self._await_changes({index: self._start(index, *call) for index, call in self._unanswered.items()})

    def _await_changes(self, replies: dict[int, Callable[[], Message]]) -> None:
        errors = []
        for index, reply in reversed(replies.items()):
            try:
                reply()
            except RpcError as error:
                errors.append(error)
                if error.code in _UNANSWERED:
                    continue
            del self._unanswered[index]
        if errors:
            raise errors[0]

    def metadata(self, shard: int) -> dict[str, str]:
        return {PLACE_HEADER: str(Place(self.run, shard, len(self)))} if self.run else {}

    def _start(self, shard: int, method: str, request: Message, *more: Any, **options: Any) -> Callable[[], Message]:
        reply = self._send(shard, method, request.body, *more, **options)
        return lambda: unpack(reply())

    def _send(
        self,
        shard: int,
        method: str,
        body: Any,
        number: int | None = None,
        timeout: float | None = None,
        *,
        ahead: bool = False,
    ) -> Callable[[], bytes]:
        """Unless it is wanted `ahead`, a pull may go on a line, and the last shard's call may wait to be awaited."""
        client, metadata = self.clients[shard], self.metadata(shard)
        if number is not None:
            metadata[CHANGE_HEADER] = f"{self._sender} {number}"
        at_once, on_line = ahead or shard < len(self) - 1, method in FREQUENT and not ahead
        return client.start(method, body, metadata=metadata, timeout=timeout, at_once=at_once, on_line=on_line)
