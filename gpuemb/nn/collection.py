"""Many tables behind one set of launches."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from gpuemb.nn.embedding import as_sample_weights
from gpuemb.nn.jagged import JaggedBatch, JaggedRows, PooledRows
from gpuemb.nn.module import KEY_SEPARATOR, Device, TableModule
from gpuemb.nn.operators import BY_KEYS, BY_LENGTHS
from gpuemb.table.config import TableConfig
from gpuemb.table.tensors import as_int64

_TABLES_SHOWN = 40


class _Collection(TableModule):
    is_collection = True

    def __init__(
        self, tables: Iterable[TableConfig], *, device: Device = None, hbm_limit: float | str | None = None
    ) -> None:
        configs = list(tables)
        if not all(isinstance(config, TableConfig) for config in configs):
            raise TypeError(f"tables must be gpuemb.TableConfig objects, got {configs!r}")
        readers = Counter(feature for config in configs for feature in config.features)
        outputs = [
            (f"{feature}@{config.name}" if readers[feature] > 1 else feature, config.dim)
            for config in configs
            for feature in config.features
        ]
        for kind, names in [
            ("table", [config.name for config in configs]),
            ("output", [name for name, _ in outputs]),
        ]:
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"each {kind} needs a name of its own, but {repeated} repeat")
        if any(KEY_SEPARATOR in feature for feature in readers):
            raise ValueError(f"feature names cannot contain {KEY_SEPARATOR!r}")
        super().__init__(configs, device, hbm_limit)
        self._positions = {name: position for position, (name, _) in enumerate(outputs)}
        self._dims = [dim for _, dim in outputs]
        self._columns = sum(self._dims)
        self._all_sum = all(config.mode == "sum" for config in configs)

    def _unpack(self, batch: Any) -> tuple[list[str], torch.Tensor, torch.Tensor, int]:
        """The keys, ids, lengths and bags for each key of a JaggedBatch or KeyedJaggedTensor."""
        if not hasattr(batch, "length_per_key_or_none"):
            raise TypeError(f"batch must be a JaggedBatch or KeyedJaggedTensor, got {type(batch).__name__}")
        if not isinstance(batch, JaggedBatch) and batch.variable_stride_per_key():
            raise ValueError("batch must have the same number of bags for every key")
        keys, device = batch.keys(), self.group.device
        ids, lengths = (
            as_int64("values", batch.values(), device),
            as_int64("lengths", batch.lengths(), device),
        )
        if ids.dim() != 1:
            raise ValueError(f"values must have one dimension, got shape {list(ids.shape)}")
        return keys, ids, lengths, lengths.numel() // max(len(keys), 1)

    def prefetch(self, batch: JaggedBatch) -> None:
        """Starts pulling the rows for a coming forward pass, if they are on parameter servers."""
        if self.remote is not None:
            keys, ids, _, _ = self._unpack(batch)
            self.remote.prefetch(ids, _joined(keys), _checked_key_lengths(batch.length_per_key(), keys, ids))

    def extra_repr(self) -> str:
        lines = [self._describe_placement()]
        for name, table in list(self.tables.items())[:_TABLES_SHOWN]:
            config = table.config
            options = [f"mode={config.mode!r}"] * self.is_pooled
            options += [f"features={list(config.features)}"] * (config.features != (name,))
            lines.append(f"{name}: {self._describe(table, *options)}")
        if len(self.tables) > _TABLES_SHOWN:
            lines.append(f"and {len(self.tables) - _TABLES_SHOWN:,} more tables")
        return "\n".join(lines)


def _joined(keys: list[str]) -> str:
    joined = KEY_SEPARATOR.join(keys)
    if joined.count(KEY_SEPARATOR) != len(keys) - 1:
        raise ValueError(f"keys must be one or more names without {KEY_SEPARATOR!r}, got {keys}")
    return joined


def _checked_key_lengths(key_lengths: list[int], keys: list[str], ids: torch.Tensor) -> list[int]:
    if torch.compiler.is_compiling() and len(key_lengths) == len(keys):
        # The counts may be known only when the graph runs, so the graph checks them.
        for length in key_lengths:
            torch._check(length >= 0)
        torch._check(sum(key_lengths) == ids.numel())
    elif len(key_lengths) != len(keys) or min(key_lengths) < 0 or sum(key_lengths) != ids.numel():
        raise ValueError(f"lengths must add up to the {ids.numel()} values, but by key they add up to {key_lengths}")
    return key_lengths


class EmbeddingBagCollection(_Collection):
    """Pools every feature of a batch. Output columns follow the order of the configs and their features.

    A feature that several tables read is returned once for each, as "feature@table".
    """

    is_pooled = True

    def embedding_bag_configs(self) -> list[TableConfig]:
        """TorchRec's models size their layers from these."""
        return list(self.group.configs)

    def forward(self, batch: JaggedBatch) -> PooledRows:
        keys, ids, lengths, bags = self._unpack(batch)
        weights = as_sample_weights("weights", batch.weights_or_none(), ids, self._all_sum)
        # The CPU counts for itself. Compiled code would be specialised to the counts.
        key_lengths = None
        if self.group.backend.is_asynchronous and not torch.compiler.is_compiling():
            key_lengths = _checked_key_lengths(batch.length_per_key(), keys, ids)
        (pooled,) = self._lookup(ids, lengths, weights, _joined(keys), BY_LENGTHS, key_lengths, [bags], [self._columns])
        return PooledRows(self._positions, self._dims, pooled)


class EmbeddingCollection(_Collection):
    """Looks up every id of a batch without pooling, and returns a `JaggedRows` for each feature."""

    is_pooled = False

    def embedding_configs(self) -> list[TableConfig]:
        return list(self.group.configs)

    def forward(self, batch: JaggedBatch) -> dict[str, JaggedRows]:
        keys, ids, lengths, bags = self._unpack(batch)
        key_lengths = _checked_key_lengths(batch.length_per_key(), keys, ids)
        if not lengths.is_cuda and not torch.compiler.is_compiling() and bags and lengths.min().item() < 0:
            raise ValueError("lengths must not be negative")
        read = self._key_positions(keys)
        rows = [key_lengths[position] for position in read]
        outputs = self._lookup(ids, None, None, _joined(keys), BY_KEYS, key_lengths, rows, self._dims)
        key_bags, weights = lengths.view(-1).split_with_sizes([bags] * len(keys)), batch.weights_or_none()
        key_weights = [None] * len(keys) if weights is None else weights.split(key_lengths)
        return {
            name: JaggedRows(output, key_bags[position], key_weights[position])
            for name, output, position in zip(self._positions, outputs, read, strict=True)
        }
