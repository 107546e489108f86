"""What the four embedding modules share."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch.nn.parallel import DistributedDataParallel

from gpuemb.kernels import abi
from gpuemb.nn import operators, state
from gpuemb.nn.dense_steps import watch_dense_optimizers
from gpuemb.nn.gradient import GradientQueue
from gpuemb.nn.remote import Remote
from gpuemb.table import changes
from gpuemb.table.config import MODES, TableConfig
from gpuemb.table.group import TableGroup
from gpuemb.table.plan import Layout
from gpuemb.table.table import Table
from gpuemb.table.units import format_size, parse_size

Device = torch.device | str | int | None
KEY_SEPARATOR = "\x1f"
_CACHED_LAYOUTS = 256


class TableModule(torch.nn.Module):
    """Owns a group of tables. Its only parameter, `proxy`, stands for their rows: see nn/gradient.py."""

    is_pooled: bool
    is_collection: bool
    # Set by gpuemb.distributed.shard and gpuemb.ps.attach. `group` then holds only the rows that this process owns.
    remote: Remote | None = None

    def __init__(self, configs: Sequence[TableConfig], device: Device, hbm_limit: float | str | None) -> None:
        super().__init__()
        limit = None if hbm_limit is None else parse_size("hbm_limit", hbm_limit)
        self.group = TableGroup(configs, torch.get_default_device() if device is None else torch.device(device), limit)
        self.proxy = torch.nn.Parameter(torch.zeros(1, device=self.group.device))
        self.tables = {config.name: Table(self.group, index) for index, config in enumerate(configs)}
        self._features = [(feature, index) for index, config in enumerate(configs) for feature in config.features]
        self._modes = [MODES[config.mode] if self.is_pooled else abi.kUnpooled for config in configs]
        own_keys = dict.fromkeys(feature for feature, _ in self._features)
        layout = self._new_layout(KEY_SEPARATOR.join(own_keys), self.group)
        self._layers, self._max_dim = layout.layers, layout.max_dim
        self._attach()

    def _attach(self) -> None:
        watch_dense_optimizers()
        self._handle = operators.register(self)
        self.queue = GradientQueue(self.group, self.proxy)
        self.queue.remote = self.remote
        self.proxy.gpuemb_queue = self.queue  # type: ignore[attr-defined]

    @property
    def device(self) -> torch.device:
        return self.group.device

    def layout_for(self, keys: str, group: TableGroup | None = None) -> Layout:
        """For the module's own group, or another with the same tables."""
        group = group or self.group
        layouts = group.layouts
        if keys not in layouts:
            if len(layouts) > _CACHED_LAYOUTS:
                layouts.clear()
            layouts[keys] = self._new_layout(keys, group)
        return layouts[keys]

    def _new_layout(self, keys: str, group: TableGroup) -> Layout:
        readings = zip(self._key_positions(keys.split(KEY_SEPARATOR)), self._features, strict=True)
        return group.layout([(position, table, self._modes[table]) for position, (_, table) in readings])

    def _key_positions(self, keys: list[str]) -> list[int]:
        """Where each feature is among a batch's keys."""
        positions = {key: position for position, key in enumerate(keys)}
        if len(positions) < len(keys):
            raise ValueError(f"the batch's keys repeat a name: {keys}")
        if missing := [feature for feature, _ in self._features if feature not in positions]:
            raise KeyError(f"the batch lacks the features {missing}; its keys are {keys}")
        return [positions[feature] for feature, _ in self._features]

    def _lookup(
        self,
        ids: torch.Tensor,
        cuts: torch.Tensor | None,
        weights: torch.Tensor | None,
        keys: str,
        cut: int,
        key_lengths: list[int] | None,
        rows: list[int],
        columns: list[int],
    ) -> Sequence[torch.Tensor]:
        proxy: Any = self._parameters["proxy"]  # Module.__getattr__ is slow
        self._refuse_silent_faults(proxy)
        purpose = abi.kTrain if self.training else abi.kInfer
        request = operators.Request(
            self._handle, keys, cut, purpose, key_lengths, rows, columns, self._layers, len(self._features)
        )
        if self.remote is None:
            outputs = operators.lookup(self, proxy, ids, cuts, weights, self._max_dim, request)
        else:
            outputs = self.remote.lookup(ids, cuts, weights, request)
        return outputs if proxy.dtype == torch.float32 else [output.to(proxy.dtype) for output in outputs]

    def _refuse_silent_faults(self, proxy: torch.Tensor) -> None:
        if torch.compiler._is_exporting_flag:  # torch 2.11 compiles is_exporting() as True
            raise RuntimeError(
                "torch.export cannot hold a gpuemb table, whose rows are not tensors. Export the dense part of "
                "the model, or copy table.read(table.ids()) into an nn.Embedding."
            )
        wrapper = DistributedDataParallel._active_ddp_module
        if wrapper is None or self.remote is not None:
            return
        if proxy.requires_grad and torch.is_grad_enabled() and wrapper.process_group.size() > 1:
            raise RuntimeError(
                "under DistributedDataParallel each rank would train its own copy of this gpuemb table, and "
                "the copies would drift apart. Call gpuemb.distributed.shard(model) or gpuemb.ps.attach(model, "
                "addresses) before wrapping the model, or freeze the table with requires_grad_(False)."
            )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        probe = fn(torch.zeros(1, device=self.group.device))
        device = probe.device
        if not probe.is_cuda and probe.is_shared():
            raise RuntimeError(
                "processes cannot share a gpuemb table's memory; use gpuemb.ps.attach or distributed.shard"
            )
        if device != self.group.device:
            self.queue.clear(self.proxy)
            moved = changes.copy_group(self.group, device)
            moved.generation = self.group.generation + 1
            # In place, because tables and optimizers hold on to the group.
            self.group.__dict__ = moved.__dict__
        gradient, self.proxy.grad = self.proxy.grad, None
        super()._apply(fn, recurse)
        if gradient is not None and gradient.dtype == self.proxy.dtype:
            self.proxy.grad = gradient
        if getattr(self.proxy, "gpuemb_queue", None) is None:
            self._attach()
        return self

    _any_path = state.AnyPath()

    def _fqn_modifiers(self) -> dict[str, str]:
        """torch.distributed.checkpoint's hook for keys that are not paths of attributes."""
        return state.ToAnyPath()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        own = self.remote.export_state() if self.remote else state.export_state(self.group, named=self.is_collection)
        for key, tensor in own.items():
            destination[prefix + key] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if self.remote is not None:
            if (share := self.remote.import_state(own)) is None:
                return
            own = share
        starts = [start for start, _ in state.table_prefixes(self.group, named=self.is_collection)]
        needed = [state.PROGRESS, *(start + part for start in starts for part in ("ids", "weights"))]
        known = {*needed, *(start + part for start in starts for part in state.OPTIONAL_PARTS)}
        missing_keys += [prefix + key for key in needed if key not in own]
        unexpected_keys += [prefix + key for key in own if key not in known]
        if state.PROGRESS not in own or not any(start + "ids" in own for start in starts):
            return
        errors = state.state_errors(self.group, own, named=self.is_collection)
        error_msgs += errors
        if not errors:
            self.queue.clear(self.proxy)
            state.import_state(self.group, own, named=self.is_collection)

    def __getstate__(self) -> dict[str, Any]:
        group = self.group
        contents = group.configs, group.hbm_limit, state.export_state(group, named=True)
        return self._copyable_attributes() | {"group": contents}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        group = attributes["group"]
        if not isinstance(group, TableGroup):
            configs, hbm_limit, tensors = group
            group = TableGroup(configs, attributes["_parameters"]["proxy"].device, hbm_limit)
            state.import_state(group, tensors, named=True)
        tables = {config.name: Table(group, index) for index, config in enumerate(group.configs)}
        super().__setstate__(attributes | {"group": group, "tables": tables})
        self._attach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        attributes = copy.deepcopy(self._copyable_attributes(), memo)
        twin.__setstate__(attributes | {"group": changes.copy_group(self.group, self.group.device)})
        return twin

    def _copyable_attributes(self) -> dict[str, Any]:
        if self.remote is not None:
            raise RuntimeError(
                "a sharded or attached module cannot be copied or pickled, because its rows are in other processes. "
                "Use gpuemb.save, and gpuemb.load into a new model."
            )
        return {
            name: value for name, value in super().__getstate__().items() if name not in ("group", "tables", "queue")
        }

    def _replicate_for_data_parallel(self) -> Self:
        raise RuntimeError("nn.DataParallel cannot copy a gpuemb table to each GPU for each batch")

    def _describe(self, table: Table, *options: str) -> str:
        changed = table.config.changed_options()
        parts = [
            f"rows={len(table):,}",
            *options,
            *(f"{name}={value!r}" for name, value in changed.items() if name != "seed"),
        ]
        return ", ".join([str(table.dim), *parts])

    def _describe_placement(self) -> str:
        limit = self.group.hbm_limit
        return f"device='{self.device}'" + (f", hbm_limit='{format_size(limit)}'" if limit else "")


def table_modules(model: torch.nn.Module) -> Iterator[tuple[str, TableModule]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, TableModule))


def set_time(model: torch.nn.Module, unix_seconds: float) -> None:
    """Sets the event time of every table in `model`. A time before the latest one changes nothing."""
    for _, module in table_modules(model):
        with module.group.session():
            module.group.clock.set_event_time(float(unix_seconds))
        if module.remote is not None:
            module.remote.set_time(float(unix_seconds))
