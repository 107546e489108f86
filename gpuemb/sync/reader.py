"""A server's client of the serving shards, which moves to another copy of a shard when one fails."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from grpc import StatusCode

from gpuemb.distributed.messages import Message, unpack
from gpuemb.ps.bodies import Spool
from gpuemb.ps.protocol import Place, plain
from gpuemb.ps.tier import Tier
from gpuemb.rpc.errors import RpcError
from gpuemb.rpc.security import Credentials
from gpuemb.store.chunks import Update
from gpuemb.store.manifest import Version
from gpuemb.sync.feeds import download_once
from gpuemb.sync.protocol import SERVING_RUN

T = TypeVar("T")
_NOT_SERVING = "{} is no serving shard; a server reads only from `gpuemb ps --replica`, never from training shards"
_CHANGES_SECONDS = 120.0


class ServingShards:
    """Each of `copies` lists a whole set of serving shards, in order. A read gets `timeout` seconds from each."""

    def __init__(self, copies: Sequence[str], credentials: Credentials | None = None, timeout: float = 1) -> None:
        self._copies = [Tier(addresses, credentials, timeout) for addresses in copies]
        if len(set(map(len, self._copies))) != 1:
            raise ValueError("each copy of the serving shards must have the same number of shards")
        for tier in self._copies:
            tier.run = SERVING_RUN  # every call then names its shard, and a training shard refuses it
        self.count = len(self._copies[0])
        # How often each shard has moved on. The remainder by the number of copies is the one in use.
        self.moves = [0] * self.count
        self._down: dict[int, str] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        for tier in self._copies:
            tier.close()

    def check(self) -> None:
        """Refuses a wrong list or token. Shards that are away are left for later."""
        request: Any = plain().body
        replies = [
            (client.address, Place(SERVING_RUN, shard, self.count), client.start("Describe", request, retry=False))
            for tier in self._copies
            for shard, client in enumerate(tier.clients)
        ]
        for address, expected, reply in replies:
            try:
                place = unpack(reply()).header["place"]
            except RpcError as error:
                if error.is_passing:
                    continue
                raise
            if not place or place[0] != SERVING_RUN:
                raise ValueError(_NOT_SERVING.format(address))
            if Place(*place) != expected:
                raise ValueError(f"wrong shard list: {address} is {Place(*place)}, but is listed as {expected}")

    def read(self, requests: Mapping[int, Message]) -> dict[int, Message | RpcError]:
        """Asks the shards in parallel. One that is known to be down is not asked, so that nobody waits for it."""

        def start(tier: Tier, shard: int) -> Callable[[], bytes]:
            body: Any = requests[shard].body
            return tier.clients[shard].start("Read", body, metadata=tier.metadata(shard), retry=False, on_line=True)

        def finish(shard: int, tier: Tier) -> Message:
            return unpack((started.pop((shard, tier), None) or start(tier, shard))())

        down = {shard: cause for shard, cause in dict(self._down).items() if shard in requests}
        tiers = {shard: self._copy(self.moves[shard]) for shard in requests.keys() - down.keys()}
        started = {(shard, tier): start(tier, shard) for shard, tier in tiers.items()}
        replies: dict[int, Message | RpcError] = {shard: _unavailable(cause) for shard, cause in down.items()}
        for shard in tiers:
            try:
                replies[shard] = self._from_any_copy(shard, partial(finish, shard))
            except RpcError as error:
                replies[shard] = error
        return replies

    def changes(self, shard: int, since: Version | None, dense: str, spool: Spool) -> Update:
        """See `ServingShardService._changes`. Polling this also finds a shard that is back."""
        request = plain(since=since, dense=dense)
        return self._from_any_copy(
            shard, lambda tier: spool.receive(download_once(tier, shard, "Changes", request, _CHANGES_SECONDS))
        )

    def _copy(self, moves: int) -> Tier:
        return self._copies[moves % len(self._copies)]

    def _from_any_copy(self, shard: int, call: Callable[[Tier], T]) -> T:
        causes, first = [], self.moves[shard]
        for moves in range(first, first + len(self._copies)):
            try:
                result = call(self._copy(moves))
            except RpcError as error:
                is_training = error.code == StatusCode.UNIMPLEMENTED
                causes.append(
                    _NOT_SERVING.format(self._copy(moves).clients[shard].address) if is_training else str(error)
                )
                continue
            with self._lock:
                # Even if another thread has moved on meanwhile: what counts is that the number changes.
                if self._copy(moves) is not self._copy(self.moves[shard]):
                    self.moves[shard] += (moves - self.moves[shard]) % len(self._copies)
            self._down.pop(shard, None)
            return result
        cause = self._down[shard] = f"serving shard {shard} cannot be read: {'; '.join(causes)}"
        raise _unavailable(cause)


def _unavailable(cause: str) -> RpcError:
    return RpcError(StatusCode.UNAVAILABLE, cause)
