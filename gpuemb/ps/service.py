"""A shard's gRPC methods."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from grpc import StatusCode
from prometheus_client import CollectorRegistry, Counter, Histogram

from gpuemb.distributed import owner
from gpuemb.distributed.messages import Message, in_bytes, pack, unpack
from gpuemb.distributed.routing import MAX_OWNERS
from gpuemb.ps import plain_rows
from gpuemb.ps.bodies import Spool, as_bodies
from gpuemb.ps.metrics import ShardCollector
from gpuemb.ps.protocol import CHANGE_HEADER, FREQUENT, PLACE_HEADER, SERVICE, WIRE_TYPES, Place, held_version, plain
from gpuemb.ps.shard import FED_BY, Shard
from gpuemb.rpc.errors import RpcError
from gpuemb.rpc.security import Role
from gpuemb.rpc.server import Method, Services
from gpuemb.store.chunks import Update
from gpuemb.store.manifest import Progress
from gpuemb.store.replica import GapError
from gpuemb.table import changes
from gpuemb.table.group import TableGroup
from gpuemb.table.table import Table

_IDS_IN_A_BODY = 1 << 21


class ShardService:
    def __init__(self, shard: Shard, registry: CollectorRegistry | None = None) -> None:
        self._shard, self._model = shard, shard.model
        self._seconds = Histogram("gpuemb_ps_request_seconds", "Time in a request", ["method"], registry=registry)
        self._rows_seconds = self._seconds.labels("Rows")
        self._repeats = Counter("gpuemb_ps_repeats", "Changes that came again, and were ignored", registry=registry)
        if registry is not None:
            registry.register(ShardCollector(shard))

    def services(self) -> Services:
        changes_by_name = {**owner.CHANGES, "Push": _push, "Restart": _restart}
        unary: dict[str, tuple[Callable[[Message, Any], Message], Role]] = {
            "Describe": (self._describe, Role.READ),
            "Register": (self._register, Role.WRITE),
            "Read": (self._read, Role.READ),
            "Pull": (self._pull, Role.WRITE),
            "Stats": (self._stats, Role.READ),
            "Expire": (self._expire, Role.WRITE),
            "Save": (self._save, Role.WRITE),
            **{name: (partial(self._change, apply), Role.WRITE) for name, apply in changes_by_name.items()},
        }
        methods = {name: Method(self._unary(name, handle), role) for name, (handle, role) in unary.items()}
        methods |= {
            "Rows": Method(self._rows, Role.READ),
            "Ids": Method(self._ids, Role.READ),
            "Versions": Method(self._versions, Role.READ),
            "GetDense": Method(self._get_dense, Role.READ),
            "Export": Method(self._export, Role.WRITE),
            "SetDense": Method(self._set_dense, Role.WRITE, upload=True),
            "Apply": Method(self._apply, Role.WRITE, upload=True),
        }
        return {SERVICE: {name: replace(one, frequent=name in FREQUENT) for name, one in methods.items()}}

    def _unary(self, name: str, handle: Callable[[Message, Any], Message]) -> Callable[[bytes, Any], Any]:
        seconds = self._seconds.labels(name)

        def run(body: bytes, context: Any) -> Any:
            with seconds.time():
                if name not in ("Describe", "Register"):
                    self._check_place(context)
                return handle(unpack(body), context).body

        return run

    def _check_place(self, context: Any) -> Place:
        """On every call, because another server may have taken over the address."""
        place, claimed = self._model.place, dict(context.invocation_metadata()).get(PLACE_HEADER)
        if place is None:
            raise RpcError(StatusCode.FAILED_PRECONDITION, "this shard is empty: was it started with another --dir?")
        if claimed != str(place):
            raise RpcError(StatusCode.FAILED_PRECONDITION, f"wrong shard list: this is {place}, not {claimed}")
        return place

    def _group(self, request: Message) -> TableGroup:
        return self._model.group(request.field("module", str))

    def _table(self, request: Message) -> Table:
        return self._numbered_table(request.field("module", str), request.field("table", int))

    def _numbered_table(self, module: str, index: int) -> Table:
        group = self._model.group(module)
        if not 0 <= index < len(group.configs):
            raise ValueError(f"the module has no table number {index}")
        return Table(group, index)

    def _describe(self, request: Message, context: Any) -> Message:
        place, modules = self._model.place, self._model.describe()
        has_rows = any(part.group.context.read_counters()["used_rows"].any() for part in self._model.parts.values())
        return plain(
            instance=self._shard.instance,
            place=place,
            modules=modules,
            is_published=self._model.is_published,
            has_rows=has_rows,
        )

    def _register(self, request: Message, context: Any) -> Message:
        match request.field("place", list):
            case [str(run), int(shard), int(shards)] if (
                run.isalnum() and run.isascii() and 0 <= shard < shards <= MAX_OWNERS
            ):
                place = Place(run, shard, shards)
            case other:
                raise ValueError(f"{other!r} is no run, shard and number of shards")
        modules = request.field("modules", dict)
        if not all(isinstance(one, dict) and one.keys() == {"tables", "progress"} for one in modules.values()):
            raise ValueError("each module must have its tables and its progress")
        extras = request.field("extras", dict | None) or {}
        self._shard.register(place, modules, request.field("is_published", bool), extras)
        return self._describe(request, context)

    def _read(self, request: Message, context: Any) -> Message:
        return owner.pull(self._group(request), request, in_bytes)

    def _rows(self, body: bytes, context: Any) -> bytes:
        with self._rows_seconds.time():
            self._check_place(context)
            module, index, ids = plain_rows.parse_request(body)
            return plain_rows.reply(self._numbered_table(module, index), ids)

    def _pull(self, request: Message, context: Any) -> Message:
        """A read that moves event time on. That can expire rows, so it takes the right to write."""
        owner.follow_time(self._group(request), [request])
        return self._read(request, context)

    def _change(self, apply: Callable[[TableGroup, Message], None], request: Message, context: Any) -> Message:
        ledger, group = self._shard.ledger, self._group(request)
        change = ledger.parse(dict(context.invocation_metadata()).get(CHANGE_HEADER, ""))
        if self._model.is_published:
            raise RpcError(StatusCode.FAILED_PRECONDITION, FED_BY[True])
        # A snapshot closes under this lock too, so it has a change and its entry, or neither.
        with group.session():
            if ledger.has(*change):
                self._repeats.inc()
            else:
                owner.follow_time(group, [request])
                apply(group, request)
                ledger.note(*change)
                self._shard.note_change()
        return _DONE

    def _stats(self, request: Message, context: Any) -> Message:
        return plain(**self._table(request).stats())

    def _expire(self, request: Message, context: Any) -> Message:
        table = self._table(request)
        owner.follow_time(table.group, [request])
        freed = table.expire()
        self._shard.note_change()
        return plain(freed=freed)

    def _save(self, request: Message, context: Any) -> Message:
        return plain(version=self._shard.save())

    def _ids(self, body: bytes, context: Any) -> Iterator[Any]:
        self._check_place(context)
        for ids in self._table(unpack(body)).ids().split(_IDS_IN_A_BODY):
            yield pack(in_bytes, {}, ids=ids).body

    def _versions(self, body: bytes, context: Any) -> Iterator[bytes]:
        self._check_place(context)
        request = unpack(body)
        held = held_version(request)
        if (dtype := request.field("dtype", str)) not in WIRE_TYPES:
            raise ValueError(f"dtype must be one of {list(WIRE_TYPES)}, got {dtype!r}")
        with Spool() as spool:
            dense = request.field("dense", bool)
            manifest = self._shard.versions.produce(spool, held, dense=dense, dtype=WIRE_TYPES[dtype])
            yield from as_bodies(spool.update(manifest))

    def _export(self, body: bytes, context: Any) -> Iterator[bytes]:
        self._check_place(context)
        with self._shard.exporting() as snapshot:
            yield from as_bodies(snapshot)

    def _get_dense(self, body: bytes, context: Any) -> Iterator[bytes]:
        self._check_place(context)
        with Spool() as spool:
            yield from as_bodies(spool.dense_update(self._model.dense, self._model.user_extras))

    def _set_dense(self, bodies: Iterator[bytes], context: Any) -> Any:
        self._check_place(context)
        with Spool() as spool:
            self._take_dense(spool.receive(bodies))
        return _DONE.body

    def _take_dense(self, update: Update) -> None:
        model, dense = self._model, None if update.manifest.dense is None else update.tree("dense")
        if not isinstance(dense, dict | None):
            raise ValueError("dense weights must be a state_dict")
        model.user_extras = model.fitting(update.manifest.extras)
        if dense is not None:
            model.dense = dense
        self._shard.note_change()

    def _apply(self, bodies: Iterator[bytes], context: Any) -> Any:
        """A Publisher's version. The reply says if it left a gap, so that a base is needed."""
        self._check_place(context)
        if not self._model.is_published:
            raise RpcError(StatusCode.FAILED_PRECONDITION, FED_BY[False])
        with Spool() as spool:
            update = spool.receive(bodies)
            rows = spool.update(update.manifest.model_copy(update={"dense": None}))
            try:
                if self._shard.versions.replica.apply(rows):
                    self._take_dense(update)
            except GapError:
                return plain(needs_base=True).body
        return plain(needs_base=False).body


_DONE = plain()


def _push(group: TableGroup, request: Message) -> None:
    rule = request.field("rule", str)
    if group.rule_steps and rule != group.rule:
        message = f"wrong optimizer: these rows are trained with {group.rule}, and {rule} would drop its state"
        raise RpcError(StatusCode.FAILED_PRECONDITION, message)
    owner.step(group, owner.queue(group, [request]), rule, request.field("options", dict))


def _restart(group: TableGroup, request: Message) -> None:
    changes.restart(group, Progress.model_validate(request.field("progress", dict)).model_dump())
