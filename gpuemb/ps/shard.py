"""One shard's life: recovery, new modules and snapshots."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from gpuemb.distributed import agreement
from gpuemb.ps import recovery
from gpuemb.ps.ledger import Ledger
from gpuemb.ps.model import ShardModel
from gpuemb.ps.protocol import Place
from gpuemb.ps.versions import Versions
from gpuemb.store.chunks import Update
from gpuemb.store.files import Location
from gpuemb.store.manifest import Progress, Version
from gpuemb.store.periodic import Saved, Snapshotter
from gpuemb.store.snapshots import SnapshotWriter
from gpuemb.table import changes

_TICK_SECONDS = 0.05
_log = logging.getLogger("gpuemb")


class Shard:
    """Holds `directory` against other writers. `position` is (shard, shards); by default the first worker says."""

    def __init__(
        self,
        directory: Location,
        *,
        every: float = 600,
        keep: int = 2,
        position: tuple[int, int] | None = None,
        restore: Sequence[Location] = (),
    ) -> None:
        self._directory, self._every, self._keep, self._position = directory, every, keep, position
        self.instance, self.ledger = secrets.token_hex(8), Ledger()
        self.last_saved: Saved | None = None
        self.saved_at, self.failed_snapshots = time.time(), 0
        self._saving, self._counting = threading.RLock(), threading.Lock()
        self._changes = self._changes_in_draft = self._changes_saved = 0
        self._must_save = False
        self._exported: list[str] = []
        with SnapshotWriter(directory):  # a second server on the directory stops here, before a long load
            model = recovery.recover(directory, self.ledger)
            if model is None and restore:
                if position is None:
                    raise ValueError("--restore needs --shard, such as --shard 0/4")
                model, self._must_save = recovery.reshard(restore, *position), True
        self.model = model or ShardModel()
        if self.model.place is not None:
            self._check_position(self.model.place)
        self._open()
        if self._must_save:
            self.save()
        self._closed = threading.Event()
        self._ticker = threading.Thread(target=self._save_on_schedule, name="gpuemb-schedule", daemon=True)
        self._ticker.start()

    def close(self) -> None:
        """Saves what is unsaved. Call it once no request runs."""
        self._closed.set()
        self._ticker.join()
        try:
            if self._changes != self._changes_saved:
                self._note(self._snapshotter.save(self._extras))
        finally:
            self._snapshotter.close()

    def note_change(self) -> None:
        """Call once a change is complete."""
        with self._counting:
            self._changes += 1

    def register(self, place: Place, modules: Mapping[str, Any], is_published: bool, extras: dict[str, Any]) -> None:
        """Makes the modules that are new here, takes `extras` if it has none, and returns when all is saved."""
        with self._saving:
            model, own = self.model, self.model.place or place
            self._check_position(place)
            # Workers that start together each propose a run. Shard 0 keeps the first, and tells the others.
            if own[1:] != place[1:] or (place.shard and own.run != place.run):
                raise ValueError(f"wrong shard list: this is {own}, not {place}")
            if model.place and is_published != model.is_published:
                raise ValueError(FED_BY[model.is_published])
            for name in modules.keys() & model.tables.keys():
                if problem := agreement.difference(modules[name]["tables"], model.tables[name]):
                    raise ValueError(f"the module {name!r} differs from the shard's: {problem}")
            if new := {name: module for name, module in modules.items() if name not in model.tables}:
                self._add(own, new, is_published, extras)
            elif extras and not model.user_extras:
                model.user_extras, self._must_save = model.fitting(extras), True
            if self._must_save:
                self.save()

    def _add(self, place: Place, modules: Mapping[str, Any], is_published: bool, extras: dict[str, Any]) -> None:
        model, tables = self.model, {name: module["tables"] for name, module in modules.items()}
        extras = model.fitting(model.user_extras or extras, tables=model.tables | tables, place=place)
        parts = model.build(tables, place)
        for name, part in parts.items():
            changes.restart(part.group, Progress.model_validate(modules[name]["progress"]).model_dump())
        self._snapshotter.close()
        model.is_published, model.user_extras = is_published, model.user_extras or extras
        model.add(parts, tables)
        if model.place is None:
            model.begin_run(place)
        self._must_save = True
        self._open()

    def _check_position(self, place: Place) -> None:
        if self._position not in (None, place[1:]):
            raise ValueError(
                "this server was started as shard {} of {}, not as {}".format(*self._position or (), place)
            )

    def _open(self) -> None:
        """The store's writers know a fixed set of modules, so they are made anew when that grows."""
        _, shard, shards = self.model.place or Place("", 0, 1)
        self._snapshotter = Snapshotter(
            self._directory, self.model, [self.ledger], every=self._every, keep=self._keep, shard=shard, shards=shards
        )
        self._snapshotter.store.in_use = self._exported
        self.versions = Versions(self.model, shard, shards)

    def save(self) -> Version:
        """Takes a snapshot now, while requests go on."""
        with self._saving:
            self._snapshotter.start()
            self._note(saved := self._snapshotter.save(self._extras))
            self._must_save = False
            return saved.version

    @contextmanager
    def exporting(self) -> Iterator[Update]:
        """A new snapshot, which later ones do not replace while it is being read."""
        with self._saving:
            self.save()
            folder = self._snapshotter.store.folder
            self._exported.append(name := folder.listing().names[-1])
        try:
            yield folder.entry(name).updates()[0]
        finally:
            self._exported.remove(name)

    def _save_on_schedule(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            with self._saving:
                try:
                    if self._changes != self._changes_saved:
                        self._note(self._snapshotter.after_step(self._extras))
                except Exception:  # a full disk must not stop the training, nor the next attempt
                    self.failed_snapshots += 1
                    _log.exception("could not save a snapshot")

    def _extras(self) -> dict[str, Any]:
        self._changes_in_draft = self._changes
        return self.model.extras()

    def _note(self, saved: Saved | None) -> None:
        if saved is not None:
            self.last_saved, self.saved_at, self._changes_saved = saved, time.time(), self._changes_in_draft


FED_BY = {
    True: "these shards are fed by a Publisher, so workers may only read them",
    False: "these shards are trained by attached workers, so a Publisher would overwrite their rows",
}
