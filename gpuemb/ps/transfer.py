"""Dense weights and whole snapshots, between a worker and the shards."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from gpuemb.ps.bodies import Spool, with_chunks
from gpuemb.ps.model import EXTRAS_KEY
from gpuemb.ps.protocol import plain
from gpuemb.ps.tier import Tier
from gpuemb.store.chunks import ChunkWriter, Sink
from gpuemb.store.contents import Contents, refuse_differences
from gpuemb.store.files import Location
from gpuemb.store.manifest import Manifest, Version, decode_manifests
from gpuemb.store.producing import close_snapshot
from gpuemb.store.snapshots import SnapshotWriter

# For calls whose length follows the size of a shard. Keepalives notice a dead peer long before.
TIMEOUT = 6 * 3600.0
_MOST_DOWNLOADS = 8
NOTHING_TO_PUBLISH = (
    "an attached model's rows are on its shards, so follow those. Attachment.publish_dense() adds the dense weights."
)


def send_dense(tier: Tier, model: torch.nn.Module, extras: dict[str, Any] | None) -> None:
    """Shard 0 keeps the weights. All keep the extras, so that any one's versions can say how to build the model."""
    for shard in range(len(tier)):
        send_extras(tier, shard, extras, None if shard else Contents(model).dense_state())


def send_extras(tier: Tier, shard: int, extras: dict[str, Any] | None, dense: dict[str, Any] | None = None) -> None:
    """Without `dense`, the weights stay as they are."""
    with Spool() as spool:
        tier.upload(shard, "SetDense", spool.dense_update(dense, extras))


def fetch_dense(tier: Tier, model: torch.nn.Module) -> dict[str, Any] | None:
    with Spool() as spool:
        update, contents = spool.receive(tier.download(0, "GetDense", plain())), Contents(model)
        if not (saved := update.tree("dense")):
            return None
        dense, differences = contents.match_dense(saved)
        refuse_differences(f"what {tier.clients[0].address} holds", differences)
        contents.load_dense(dense)
        return update.manifest.extras


def save(tier: Tier, path: Location, model: torch.nn.Module, optimizers: Any, extras: Any, keep: int | None) -> Version:
    """A snapshot of each shard, copied through this worker, with the worker's dense weights and optimizers."""
    contents = Contents(model)
    if local := [name for name, module in contents.modules.items() if getattr(module.remote, "tier", None) is not tier]:
        raise ValueError(f"the modules {local} are not on the same shards as the rest, so save them on their own")
    with SnapshotWriter(path, keep=keep) as store, store.folder.drafting(name := store.begin()) as sink:
        with ChunkWriter(sink, len(tier)) as writer:  # under a number that no shard's files have
            own = close_snapshot(writer, contents, optimizers, extras, 0, 1)
            own_chunks = [chunk for chunk in writer.finish() if chunk.holds != "tables"]
        with ThreadPoolExecutor(_MOST_DOWNLOADS, "gpuemb-save") as pool:
            parts = list(pool.map(lambda shard: _copy_rows(tier, shard, sink, own.extras), range(len(tier))))
        update = {"chunks": parts[0].chunks + own_chunks, "dense": own.dense, "optimizers": own.optimizers}
        store.commit(name, [parts[0].model_copy(update=update), *parts[1:]])
    return parts[0].version


def _copy_rows(tier: Tier, shard: int, sink: Sink, extras: dict[str, Any]) -> Manifest:
    bodies, chunks = tier.download(shard, "Export", plain(), TIMEOUT), []
    (manifest,) = decode_manifests(next(bodies, b""))
    for chunk, body in with_chunks(manifest, bodies):
        if chunk.holds == "tables":
            sink(chunk.file, [memoryview(body)])
            chunks.append(chunk)
    extras = extras | {EXTRAS_KEY: manifest.extras[EXTRAS_KEY]}
    return manifest.model_copy(update={"chunks": chunks, "dense": None, "optimizers": None, "extras": extras})
