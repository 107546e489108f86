"""The source of versions for a server that keeps only hot rows: it follows the serving shards that it reads."""

import logging
import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from gpuemb.ps.bodies import Spool
from gpuemb.serving.assembly import Assembly
from gpuemb.serving.building import Recipe
from gpuemb.serving.follower import Follower
from gpuemb.serving.hot_rows import HotRows
from gpuemb.serving.options import CacheOptions
from gpuemb.serving.replica import Replica
from gpuemb.store.applying import Keep
from gpuemb.store.chunks import Update
from gpuemb.store.manifest import Manifest, SnapshotError
from gpuemb.store.producing import Cursors
from gpuemb.store.replica import GapError
from gpuemb.store.tensors import Tensors
from gpuemb.sync.reader import ServingShards
from gpuemb.table.group import TableGroup
from gpuemb.table.table import Table

log = logging.getLogger(__name__)
_TIDY_SECONDS = 0.1


class CachedSource:
    def __init__(self, shards: ServingShards, recipe: Recipe, options: CacheOptions, *, poll: float = 0.05) -> None:
        self._shards, self._recipe, self._options, self._poll = shards, recipe, options, poll
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, replica: Replica) -> None:
        self._shards.check()
        follower_type = partial(_CacheFollower, shards=self._shards, cache=self._options)
        assembly = Assembly(self._recipe, replica, "the serving shards", follower_type)
        jobs = [partial(self._follow, assembly, shard) for shard in range(self._shards.count)]
        for job in [*jobs, partial(self._tidy, assembly)]:
            self._threads.append(threading.Thread(target=job, name="gpuemb-cache", daemon=True))
            self._threads[-1].start()

    def close(self) -> None:
        self._stop.set()
        self._shards.close()
        for thread in self._threads:
            thread.join()

    def _follow(self, assembly: Assembly, shard: int) -> None:
        followed = None
        while not self._stop.wait(self._poll):
            # Rows that were read from another copy meanwhile are in no delta of this one, so start afresh.
            moves = self._shards.moves[shard]
            since = assembly.versions().get(shard) if moves == followed else None
            try:
                with Spool() as spool:
                    assembly.apply(self._shards.changes(shard, since, assembly.dense, spool))
                followed = moves
            except GapError:
                continue
            except Exception as error:  # whatever it is, the rows that are here go on serving
                if not self._stop.is_set():
                    assembly.note(shard, str(error) or type(error).__name__)

    def _tidy(self, assembly: Assembly) -> None:
        while not self._stop.wait(_TIDY_SECONDS):
            if isinstance(follower := assembly.served, _CacheFollower):
                for cache in follower.caches.values():
                    try:
                        cache.tidy()
                    except Exception:  # without this thread the cache would only grow
                        log.exception("could not drop cold rows")


class _CacheFollower(Follower):
    """A delta lists the ids that changed, as deletions. A base has no rows, and empties a shard's share."""

    def __init__(
        self, recipe: Recipe, first: Manifest, replica: Replica, shards: ServingShards, cache: CacheOptions, **more: Any
    ) -> None:
        super().__init__(recipe, first, replica, **more)
        self._changed: defaultdict[TableGroup, list[tuple[int, torch.Tensor]]] = defaultdict(list)
        self.caches = {
            module.group: HotRows(module, name, shards, cache, replica.cache_counts)
            for name, module in self.contents.modules.items()
        }

    def _check(self, update: Update) -> tuple[list[Any], dict[str, Any]]:
        checked = super()._check(update)
        # Reads name a module's tables by their order.
        theirs, ours = [info.key for info in update.manifest.tables], list(self.contents.tables)
        if sorted(theirs, key=itemgetter(0)) != sorted(ours, key=itemgetter(0)):
            raise SnapshotError("the model must list its tables in the trainer's order, to read from serving shards")
        return checked

    def _apply_in_slices(self, table: Table, fields: Tensors, *, filtered: bool = True) -> None:
        self._changed[table.group].append((table.index, fields["deleted"]))

    def _record(self, manifests: Sequence[Manifest]) -> None:
        """One fetch for all of a module's tables. Should it fail, the delta is not recorded, and so comes again."""
        changed, self._changed = self._changed, defaultdict(list)
        for group, parts in changed.items():
            self.caches[group].refresh(parts)
        super()._record(manifests)

    def _erase_unwritten(self, cursors: Cursors, replaced: Keep | None) -> None:
        for cache in self.caches.values():
            cache.forget(replaced)
