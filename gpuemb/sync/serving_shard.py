"""`gpuemb ps --replica`: one read-only share of the rows, which the daemon feeds and servers read."""

import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

from grpc import StatusCode
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpuemb.distributed.agreement import Tables
from gpuemb.distributed.messages import unpack
from gpuemb.distributed.routing import owner_of
from gpuemb.ps.bodies import Spool, as_bodies
from gpuemb.ps.metrics import row_counts
from gpuemb.ps.model import EXTRAS_KEY, ShardModel
from gpuemb.ps.protocol import SERVICE, Place, held_version
from gpuemb.ps.service import ShardService
from gpuemb.ps.versions import Versions
from gpuemb.rpc.errors import RpcError
from gpuemb.rpc.security import Role
from gpuemb.rpc.server import Method, Services
from gpuemb.store.chunks import Update
from gpuemb.store.manifest import Manifest
from gpuemb.store.replica import Replica
from gpuemb.sync.protocol import SERVING_RUN, Held, dense_digest, holding, refusing, shards_for, target_services

_READS = ("Describe", "Read", "Rows", "Stats", "Ids", "GetDense")
_READ_ONLY = "this is a read-only serving shard, which only `gpuemb sync` feeds; give the training shards"


class ServingShard:
    """A `sync.protocol.Target`. It starts empty, keeps nothing on disk, and holds no optimizer state."""

    def __init__(self, shard: int = 0, shards: int = 1) -> None:
        self.instance, self._part = secrets.token_hex(8), (shard, shards)
        self.model = ShardModel(Place(SERVING_RUN, shard, shards))
        self.model.is_published = True
        self.versions = Versions(self.model, shard, shards, ids_only=True)
        self.dense = ""  # the digest of the weights
        self.published: float | None = None  # the time of its oldest rows, once it has them all
        self._replica: Replica | None = None
        self._applying = threading.Lock()

    def held(self) -> Held:
        manifests = self._replica.manifests if self._replica else {}
        return Held(
            versions={shard: one.version for shard, one in manifests.items()}, dense=self.dense, part=self._part
        )

    def apply(self, update: Update) -> None:
        with self._applying:
            replica = self._replica = self._replica or self._build(update.manifest)
            if not replica.apply(holding(update, "tables")):
                return
            manifests = replica.manifests
            if update.manifest.version.shard == min(manifests):
                self._take_description(update)
            if manifests.keys() >= set(shards_for(self._part, update.manifest.shards)):
                self.published = min(one.created for one in manifests.values())

    def apply_dense(self, update: Update) -> None:
        with self._applying:
            self._take_description(update)

    def _take_description(self, update: Update) -> None:
        """The extras, and on the first shard any weights."""
        if (digest := dense_digest(update.manifest)) and not self._part[0]:
            self.model.dense, self.dense = update.tree("dense"), digest
        self.model.user_extras = {key: value for key, value in update.manifest.extras.items() if key != EXTRAS_KEY}

    def _build(self, manifest: Manifest) -> Replica:
        (shard, shards), tables = self._part, _tables_of(manifest)
        self.model.add(self.model.build(tables), tables)
        return Replica(self.model, keep=lambda ids: owner_of(ids, shards) == shard, shard_of=owner_of)


def _tables_of(manifest: Manifest) -> dict[str, Tables]:
    """As training shards describe them, or else with the options that reading depends on."""
    if EXTRAS_KEY in manifest.extras:
        return dict(manifest.extras[EXTRAS_KEY]["tables"])
    shared = {(info.module, info.name) for info in manifest.tables if info.shared}
    modules: dict[str, Tables] = {}
    for info in manifest.tables:
        if not info.shared:
            options = {"unknown": "shared"} if (info.module, info.name) in shared else {}
            options |= {} if info.dtype == "float32" else {"dtype": f"torch.{info.dtype}"}
            modules.setdefault(info.module, []).append({"name": info.name, "dim": info.dim, **options})
    return modules


class ServingShardService(ShardService):
    """A training shard's methods for reading, with the daemon's in place of those for writing."""

    def __init__(self, shard: ServingShard, registry: CollectorRegistry | None = None) -> None:
        reading: Any = shard  # it has all that the methods in _READS use
        super().__init__(reading)
        self._serving = shard
        if registry is not None:
            registry.register(self._seconds)
            registry.register(_Readings(shard))

    def services(self) -> Services:
        inherited = super().services()[SERVICE]
        methods = refusing(_READ_ONLY, inherited) | {name: inherited[name] for name in _READS}
        return {SERVICE: methods | {"Changes": Method(self._changes, Role.READ)}, **target_services(self._serving)}

    def _check_place(self, context: Any) -> Place:
        place = super()._check_place(context)
        if self._serving.published is None:  # or it would answer that ids have no rows
            raise RpcError(StatusCode.UNAVAILABLE, "this serving shard is waiting for its rows from `gpuemb sync`")
        return place

    def _changes(self, body: bytes, context: Any) -> Iterator[bytes]:
        """For a cache of rows: the ids that changed, or else an empty base, which tells it to drop them all."""
        self._check_place(context)
        shard, request = self._serving, unpack(body)
        wants_dense, published = shard.dense not in ("", request.field("dense", str)), shard.published
        with Spool() as spool:
            manifest = shard.versions.produce(spool, held_version(request), dense=wants_dense, dtype=None)
            yield from as_bodies(spool.update(manifest.model_copy(update={"created": published})))


class _Readings(Collector):
    def __init__(self, shard: ServingShard) -> None:
        self._shard = shard

    def collect(self) -> Iterator[Metric]:
        yield row_counts(self._shard.model)
        published = self._shard.published
        yield GaugeMetricFamily("gpuemb_ps_ready", "1 once it has all its rows", published is not None)
        if published is not None:
            yield GaugeMetricFamily("gpuemb_staleness_seconds", "Age of its rows", max(time.time() - published, 0))
