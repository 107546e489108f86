"""Puts a model together from versions that arrive shard by shard, and serves it once it is whole."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpuemb.distributed.routing import owner_of
from gpuemb.serving.building import Recipe
from gpuemb.serving.follower import Follower
from gpuemb.serving.replica import Replica
from gpuemb.store.chunks import Update
from gpuemb.store.manifest import Manifest, Version
from gpuemb.store.replica import GapError
from gpuemb.sync.protocol import dense_digest, holding


class Assembly:
    """Takes versions from any number of threads. `waits_for` names their origin in messages."""

    def __init__(
        self, recipe: Recipe, replica: Replica, waits_for: str, follower_type: Callable[..., Follower] = Follower
    ) -> None:
        self._recipe, self._replica, self._follower_type = recipe, replica, follower_type
        self.follower: Follower | None = None
        self.served: Follower | None = None  # an earlier one, while `follower` is not whole yet
        self.dense = ""  # the digest of the weights
        self._problems: dict[object, str] = {}
        self._applying, self._reporting = threading.Lock(), threading.Lock()
        self._waits_for = waits_for
        self.note(None, "")

    @property
    def _is_served(self) -> bool:
        return self.served is self.follower

    def versions(self) -> dict[int, Version]:
        return {shard: one.version for shard, one in self.follower.manifests.items()} if self.follower else {}

    def apply(self, update: Update) -> None:
        with self._turn(update.manifest.version.shard):
            if self._follower_for(update.manifest).apply(holding(update, "tables", "dense")):
                self.dense = dense_digest(update.manifest) or self.dense

    def apply_dense(self, update: Update) -> None:
        with self._turn("dense"):
            if self.follower is None:
                raise GapError("dense weights came before any rows")
            self.follower.apply_dense(update)
            self.dense = dense_digest(update.manifest)

    def note(self, stream: object, problem: str) -> None:
        """Reports why one stream cannot move on, or with no `problem`, that it can again."""
        with self._reporting:
            self._problems[stream] = problem
            manifests = self.follower.manifests if self.follower and self._is_served else {}
            served = None
            if manifests:  # as stale as its oldest shard
                created = min(one.created for one in manifests.values())
                served = manifests[min(manifests)].model_copy(update={"created": created})
            self._replica.report(served, next(filter(None, self._problems.values()), self._lacking()))

    @contextmanager
    def _turn(self, stream: object) -> Iterator[None]:
        if not self._applying.locked():  # versions that queue up share one round, or their pauses would add up
            self._replica.pacer.begin()
        with self._applying:
            try:
                yield
                if self.follower and not self._is_served and not self._lacking():
                    self._replica.report(self.follower.manifests[0])
                    self.follower.serve()
                    self.served = self.follower
            except GapError:  # the sender mends it at once
                raise
            except Exception as error:
                self.note(stream, str(error) or type(error).__name__)
                raise
            self.note(stream, "")

    def _follower_for(self, manifest: Manifest) -> Follower:
        """Shards have tables before their trainer says what model they belong to. Then it all starts again."""
        follower = self.follower
        if follower is None or not follower.manifests or (self._recipe.scores(manifest) and not follower.scores):
            if follower and self._is_served and follower.scores:
                return follower
            follower = self._follower_type(self._recipe, manifest, self._replica, shard_of=owner_of)
            self.follower, self.dense = follower, ""
            self._replica.awaits_model |= follower.scores
        return follower

    def _lacking(self) -> str:
        manifests = self.follower.manifests if self.follower else {}
        if self.follower is None or not manifests:
            return f"waiting for a version from {self._waits_for}"
        shards = next(iter(manifests.values())).shards
        if missing := sorted(set(range(shards)) - manifests.keys()):
            return f"waiting for the rows of shards {missing[:10]} of {shards}"
        return "waiting for the dense weights" if self.follower.needs_dense and not self.dense else ""
