"""What parameter servers and their clients agree on. For bodies, see distributed/messages.py and plain_rows.py."""

from typing import Any, NamedTuple

from gpuemb.distributed.messages import Message, in_bytes, pack
from gpuemb.store.codecs import WIRE_DTYPES
from gpuemb.store.manifest import Version

SERVICE = "gpuemb.ParameterServer"
# The header in which a client says which shard it takes the server for.
PLACE_HEADER = "gpuemb-shard"
# The header that numbers a change: "SENDER NUMBER".
CHANGE_HEADER = "gpuemb-change"
# The methods that fetch rows, which go over lines.
FREQUENT = frozenset({"Rows", "Read", "Pull"})
# The types in which a follower may ask for rows. "None" is the table's own.
WIRE_TYPES = {str(dtype): dtype for dtype in (None, *WIRE_DTYPES)}


class Place(NamedTuple):
    """Which shard a server is. `run` tells one set of shards from another."""

    run: str
    shard: int
    shards: int

    def __str__(self) -> str:
        return f"shard {self.shard} of {self.shards} of run {self.run}"


def held_version(request: Message) -> Version | None:
    match request.header.get("since"):
        case None:
            return None
        case [str(run), int(shard), int(epoch), int(sequence)]:
            return Version(run, shard, epoch, sequence)
        case other:
            raise ValueError(f"{other!r} is no version")


def plain(**header: Any) -> Message:
    return pack(in_bytes, header)
