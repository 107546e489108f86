"""What one shard holds, in the form in which the store saves and streams a model."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from gpuemb.distributed import agreement
from gpuemb.distributed.routing import share_of
from gpuemb.nn.collection import EmbeddingCollection
from gpuemb.ps.protocol import Place
from gpuemb.store.contents import Contents
from gpuemb.store.manifest import SnapshotError, Version, checked_extras
from gpuemb.table import changes
from gpuemb.table.group import TableGroup

EXTRAS_KEY = "parameter_server"


class ShardModel(torch.nn.Module):
    """Modules and dense weights have the names that they have in the workers' model, so snapshots load into that."""

    def __init__(self, place: Place | None = None) -> None:
        super().__init__()
        self.place = place
        self.is_published = False  # fed by a Publisher, and not trained here
        self.tables: dict[str, agreement.Tables] = {}  # of the whole model, by module
        self.parts: dict[str, EmbeddingCollection] = {}
        self.dense: dict[str, Any] = {}  # on shard 0
        self.user_extras: dict[str, Any] = {}

    @classmethod
    def from_extras(cls, extras: Mapping[str, Any], place: Place | None = None) -> Self:
        """Empty tables for the shard that wrote these extras, or for another `place`."""
        if EXTRAS_KEY not in extras:
            raise SnapshotError(
                "the snapshot was not written by a parameter server, so it does not describe its tables. "
                "Attach the model to new shards, and load the snapshot with gpuemb.load."
            )
        own = extras[EXTRAS_KEY]
        model = cls(place or Place(*own["place"]))
        model.is_published = own["is_published"]
        model.user_extras = _users_part(extras)
        model.add(model.build(own["tables"]), own["tables"])
        return model

    def begin_run(self, place: Place) -> None:
        """From here on, the shard's versions carry the run that all the shards share."""
        self.place = place
        Contents(self).continue_from(Version(place.run, place.shard, 0, 0))

    def extras(self) -> dict[str, Any]:
        return checked_extras({**self.user_extras, EXTRAS_KEY: self._description()})

    def fitting(self, extras: Mapping[str, Any], **changed: Any) -> dict[str, Any]:
        """The user's part of `extras`. Refuses more than a snapshot could hold beside the shard's own part."""
        checked_extras({**extras, EXTRAS_KEY: self._description() | changed})
        return _users_part(extras)

    def _description(self) -> dict[str, Any]:
        return {"place": self.place, "is_published": self.is_published, "tables": self.tables}

    def build(self, tables: Mapping[str, agreement.Tables], place: Place | None = None) -> dict[str, Any]:
        _, shard, shards = place or self.place or Place("", 0, 1)
        return {
            name: EmbeddingCollection(
                [share_of(one, shard, shards) for one in agreement.configs_of(each)], device="cpu"
            )
            for name, each in tables.items()
        }

    def add(self, parts: Mapping[str, EmbeddingCollection], tables: Mapping[str, agreement.Tables]) -> None:
        for part in parts.values():
            part.group.set_replica(self.is_published)
        # New dicts, because other threads may be walking the old ones.
        self.tables, self.parts = {**self.tables, **tables}, {**self.parts, **parts}

    def group(self, module: str) -> TableGroup:
        if module not in self.parts:
            raise ValueError(f"this shard has no module {module!r}; it has {list(self.parts)}")
        return self.parts[module].group

    def describe(self) -> dict[str, Any]:
        return {
            name: {"tables": self.tables[name], "progress": changes.progress(part.group)}
            for name, part in self.parts.items()
        }

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        return iter(self.parts.items())

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.dense

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.dense = dict(state_dict)


def _users_part(extras: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in extras.items() if key != EXTRAS_KEY}
