"""Where the daemon gets versions. Followers that ask in the same round share what one of them fetched."""

import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Protocol

import torch
from grpc import StatusCode

from gpuemb.distributed.messages import Message
from gpuemb.ps.bodies import Spool
from gpuemb.ps.protocol import plain
from gpuemb.ps.tier import Tier
from gpuemb.ps.transfer import TIMEOUT as BASE_TIMEOUT
from gpuemb.rpc.errors import RpcError
from gpuemb.rpc.security import Credentials
from gpuemb.store.chunks import Update
from gpuemb.store.directory import Directory, Entry, route
from gpuemb.store.files import Location
from gpuemb.store.manifest import SnapshotError, Version
from gpuemb.sync.protocol import SERVING_RUN, Held, dense_digest, holding, shards_for
from gpuemb.sync.rounds import Shared, SharedWhileUsed

_DESCRIBE_SECONDS = 2.0


class NothingYet(Exception):
    """The source has no model so far."""


class Feed(Protocol):
    """`due` is when the caller's round began, by time.monotonic. What it gets is at least that new."""

    streams: int  # that move independently

    def check(self) -> None:
        """Raises if the source is there, and refuses."""

    def rows(self, stream: int, held: Held, due: float) -> Iterator[Update]:
        """What brings a target up to date, in order."""

    def dense(self, due: float) -> Update | None: ...

    def report_damage(self, update: Update) -> None: ...

    def close(self) -> None: ...


def download_once(
    tier: Tier, shard: int, method: str, request: Message, timeout: float = BASE_TIMEOUT
) -> Iterator[bytes]:
    """With no retries, so that the caller sees at once that a shard is away."""
    body: Any = request.body
    return tier.clients[shard].download(method, body, metadata=tier.metadata(shard), timeout=timeout, retry=False)


class TierFeed:
    """The training shards. Each makes one delta a round for all the targets that keep up."""

    def __init__(
        self, addresses: str | Sequence[str], credentials: Credentials | None = None, dtype: torch.dtype | None = None
    ) -> None:
        self._tier, self._dtype = Tier(addresses, credentials, _DESCRIBE_SECONDS), dtype
        self.streams = len(self._tier)
        self._latest: dict[int, Shared[Update]] = {}
        # A base each for many new targets would take all of a shard's threads, and stall training.
        self._bases = [SharedWhileUsed(partial(self._since, None, shard)) for shard in range(self.streams)]
        self._dense = Shared[Update | None](None, lambda _: self._download(0, "GetDense", plain()))
        self._described = Shared[object](None, lambda _: self._tier.describe())

    def check(self) -> None:
        self._described.as_of(time.monotonic())
        if self._tier.run == SERVING_RUN:
            raise ValueError("these are serving shards, which only take versions; --from needs the training shards")

    def rows(self, stream: int, held: Held, due: float) -> Iterator[Update]:
        if stream not in shards_for(held.part, self.streams):
            return
        version = held.versions.get(stream)
        if shared := self._latest.get(stream):
            latest = shared.as_of(due)
            is_same_history = latest.manifest.version.shares_history(version)
            if version and is_same_history and version.sequence >= latest.manifest.version.sequence:
                return
            if latest.manifest.continues(version) or (latest.manifest.since is None and not is_same_history):
                yield latest
                return
            version = version if is_same_history else None
        # It is new or has fallen behind. One version catches it up, and no target that keeps up waits for that.
        own = self._since(version, stream) if version else self._bases[stream].as_of(due)
        self._latest.setdefault(stream, Shared(own, lambda last: self._since(last.manifest.version, stream)))
        yield own

    def dense(self, due: float) -> Update | None:
        return self._dense.as_of(due)

    def report_damage(self, update: Update) -> None:
        self._latest.pop(update.manifest.version.shard, None)
        self._bases[update.manifest.version.shard].forget()

    def close(self) -> None:
        self._tier.close()

    def _since(self, version: Version | None, shard: int) -> Update:
        return self._download(shard, "Versions", plain(since=version, dense=False, dtype=str(self._dtype)))

    def _download(self, shard: int, method: str, request: Message) -> Update:
        tier, began = self._tier, time.monotonic()
        if tier.run is None:
            self._described.as_of(began)
        if tier.run is None:
            raise NothingYet("the shards hold no model yet")
        with ExitStack() as stack:
            spool = stack.enter_context(Spool())
            try:
                update = spool.receive(download_once(tier, shard, method, request))
            except RpcError as error:
                if error.code == StatusCode.FAILED_PRECONDITION:
                    with suppress(RpcError):  # a shard that is gone for good must not hide this one's refusal
                        self._described.as_of(began)  # takes on a whole new tier, or says what is wrong with the list
                raise
            weakref.finalize(update, stack.pop_all().close)  # any number of targets may be sent it
        return update


class DirectoryFeed:
    """What a `Publisher` or `save` writes."""

    streams = 1

    def __init__(self, path: Location) -> None:
        self._directory = Directory(path)
        self._entries = Shared[tuple[list[Entry], SnapshotError | None]](([], None), lambda _: self._list())

    def check(self) -> None:
        self._directory.names()

    def rows(self, stream: int, held: Held, due: float) -> Iterator[Update]:
        entries, fault = self._entries.as_of(due)
        for place, head in enumerate(entries[-1].parts):
            parts = [one._replace(parts=one.parts[place : place + 1]) for one in entries if len(one.parts) > place]
            version = held.versions.get(head.version.shard)
            for step in route(parts, version):
                yield step.updates()[0]
                version = step.manifest.version
            if not (version and version.shares_history(head.version) and version.sequence >= head.version.sequence):
                missing = f"{self._directory.location} lacks a version between {version} and {head.version}"
                fault = fault or SnapshotError(f"{missing}; waiting for it or for a new base")
        if fault:
            raise SnapshotError(str(fault))

    def dense(self, due: float) -> Update | None:
        steps = route(self._entries.as_of(due)[0], None)
        newest = next((step for step in reversed(steps) if dense_digest(step.manifest)), None)
        return holding(newest.updates()[0], "dense") if newest else None

    def report_damage(self, update: Update) -> None:
        """Asks the publisher for a base, unless it was only that compaction took the version away."""
        name, stream = update.name.rpartition("/")[2], self._directory.stream
        with suppress(OSError):
            if name in stream.listing().names:
                stream.report_damage(name)

    def close(self) -> None:
        """It holds nothing open."""

    def _list(self) -> tuple[list[Entry], SnapshotError | None]:
        """The versions to choose from, and what is wrong with a newer one."""
        stream = self._directory.stream
        listing = stream.listing()
        entries, faults = stream.readable(listing.names)
        if (entries or not faults) and (snapshot := self._directory.newer_snapshot(entries)):
            return [snapshot], None
        pressing = [name for name in faults if not entries or name[:10] > entries[-1].name[:10]]
        for name in set(pressing) - listing.reported:
            stream.report_damage(name)
        if not entries:
            raise faults[pressing[0]] if pressing else NothingYet(f"{self._directory.location} has no version yet")
        return entries, faults[pressing[0]] if pressing else None
