"""Joins the ranks' state_dicts: those that torch.distributed.checkpoint saved, or those of a running job."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, Metadata, ReadItem, TensorStorageMetadata
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan

from gpuemb.distributed.ranks import RankWorker
from gpuemb.distributed.routing import owner_of
from gpuemb.nn.module import TableModule
from gpuemb.nn.state import OPTIONAL_PARTS, PROGRESS
from gpuemb.store.loading import common_progress
from gpuemb.store.manifest import Manifest, Progress

_SHARE = r"(?:shard_(\d+)_of_(\d+)\.)?"
_PROGRESS_KEY = re.compile(rf"((?:.*?\.)??){_SHARE}{PROGRESS}", re.DOTALL)
_OWN_NAME = re.compile(
    rf"{PROGRESS}|(tables\..*\.)?(shared_)?(?P<part>ids|weights|{'|'.join(OPTIONAL_PARTS)})", re.DOTALL
)
_PROGRESS_START = b'{"seeds"'


def full_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """All ranks call it. Rank 0 gets the `state_dict()` that one process would have; the others get their own part."""
    tensors = model.state_dict()
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, TableModule) and isinstance(worker := module.remote, RankWorker):
            path = f"{name}." if name else ""
            prefix = f"{path}shard_{worker.rank}_of_{worker.owners}."
            own = {key.removeprefix(prefix): part for key, part in tensors.items() if key.startswith(prefix)}
            if PROGRESS not in own:
                raise ValueError(f"the model's state_dict() has no {prefix}{PROGRESS}: pass it without its wrappers")
            if shares := _gather(worker, own):
                for key, joined in _join(shares):
                    del tensors[prefix + key]
                    tensors[path + key] = joined
    return tensors


def _gather(worker: RankWorker, own: dict[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    """Every rank's tensors on rank 0, and nothing on the others."""
    group = worker.process_group
    wire = worker.module.device if "nccl" in dist.get_backend_config(group) else "cpu"
    own = {name: part.as_subclass(torch.Tensor) for name, part in own.items()}
    shapes = worker.everyone(lambda: {name: list(part.shape) for name, part in own.items()})
    if worker.rank:
        for part in filter(torch.numel, own.values()):
            dist.send(part.to(wire), group=group, group_dst=0)
        return []

    def receive(rank: int, name: str) -> torch.Tensor:
        part = torch.empty(shapes[rank][name], dtype=own[name].dtype, device=wire)
        if part.numel():
            dist.recv(part, group=group, group_src=rank)
        return part.cpu()

    return [own, *({name: receive(rank, name) for name in own} for rank in range(1, worker.owners))]


def _join(shares: list[dict[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """One module's tensors, with times on one clock. Empties `shares` as it goes, to save memory."""
    each = [Progress.model_validate_json(bytes(share.pop(PROGRESS).tolist())) for share in shares]
    progress, shifts = common_progress([Manifest.model_construct(progress={"": one}) for one in each], "")
    yield PROGRESS, torch.tensor(list(json.dumps(progress).encode()), dtype=torch.uint8, device="cpu")
    for name in list(shares[0]):
        parts = [share.pop(name) for share in shares]
        if name.endswith(("touched", "waiting_seen")):
            parts = [part + shift for part, shift in zip(parts, shifts, strict=True)]
        yield name, parts[0] if len(parts) == 1 else torch.cat(parts)


class LoadPlanner(DefaultLoadPlanner):
    """``dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=path, planner=LoadPlanner())``

    Loads tables of any size, saved by any number of ranks, and the state of optimizers that have not stepped yet.
    The stock planner needs every size and key known beforehand.
    """

    def set_up_planner(self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False) -> None:
        super().set_up_planner(state_dict, metadata, is_coordinator)
        if metadata is None or not self.flatten_state_dict:
            raise ValueError("gpuemb's LoadPlanner needs the checkpoint's metadata and flatten_state_dict=True")
        self._saved, self._saved_paths = metadata.state_dict_metadata, metadata.planner_data or {}
        self._modules = [
            _ModuleLoad(match, self.state_dict, self._saved)
            for key, value in list(self.state_dict.items())
            if (match := _PROGRESS_KEY.fullmatch(key)) and _is_progress(value)
        ]
        self._readers = {key: module for module in self._modules for key in module.sources}
        for path, optimizer in _optimizer_states(state_dict, ()):
            self._expect_state(path, optimizer)

    def _expect_state(self, path: tuple[Any, ...], optimizer: dict[str, Any]) -> None:
        """A new optimizer has no state, so the stock planner would load none, in silence."""
        for key, saved_path in self._saved_paths.items():
            if key in self.state_dict or tuple(saved_path[: len(path) + 1]) != (*path, "state"):
                continue
            # Flattening turned the parameters' numbers into text.
            parameter, *rest = saved_path[len(path) + 1 :]
            own = ("state", int(parameter) if parameter.isdigit() else parameter, *rest)
            self.state_dict[key], self.mappings[key] = _empty(self._saved[key]), (*path, *own)
            optimizer["state"].setdefault(own[1], {})
            set_element(optimizer, own, self.state_dict[key])

    def create_local_plan(self) -> LoadPlan:
        shapes = {key: _empty(self._saved[key], "meta") for key in self._readers}
        assert self.metadata is not None
        plan = create_default_local_load_plan(self.state_dict | shapes, self.metadata, not self.allow_partial_load)
        # An empty tensor needs no read. It is there from the start.
        items = [item for item in plan.items if item.dest_index.fqn not in shapes or item.lengths.numel()]
        return LoadPlan(items)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        key = read_item.dest_index.fqn
        return _empty(self._saved[key]) if key in self._readers else super().resolve_tensor(read_item)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        if (module := self._readers.get(read_item.dest_index.fqn)) and module.receive(read_item.dest_index.fqn, tensor):
            for key, merged in module.merged():
                set_element(self.original_state_dict, self.mappings[key], merged)


class _ModuleLoad:
    """One module's tensors. Each saved share is cut down to this rank's ids as it arrives."""

    def __init__(self, progress_key: re.Match[str], wanted: dict[str, Any], saved: Mapping[str, Any]) -> None:
        """Takes the module's keys out of `wanted`."""
        path, rank, ranks = progress_key.groups()
        self._rank, self._ranks = int(rank or 0), int(ranks or 1)
        self._prefix = progress_key[0].removesuffix(PROGRESS)
        names = [
            match
            for key in wanted
            if key.startswith(self._prefix) and (match := _OWN_NAME.fullmatch(key, len(self._prefix)))
        ]
        self._templates = {match[0]: wanted.pop(match.string) for match in names}
        self._shares = [self._prefix] if progress_key[0] in saved else _saved_shares(path, saved)
        for name in (match[0] for match in names if match["part"] == "ids"):
            if self._shares[0] + name not in saved:
                raise ValueError(f"the checkpoint lacks the table of {path + name}")
        self.sources = {
            share + name: (share, name) for share in self._shares for name in self._templates if share + name in saved
        }
        self._parts = {key: _empty(saved[key]) for key in self.sources if not saved[key].size.numel()}
        self._uncut = set(self._parts)
        self._owned: dict[str, torch.Tensor] = {}

    def receive(self, key: str, tensor: torch.Tensor) -> bool:
        """Whether that was the last one."""
        self._parts[key] = tensor
        self._uncut.add(key)
        for uncut in list(self._uncut):
            share, name = self.sources[uncut]
            ids = share + _ids_of(name)
            if name == PROGRESS or self._ranks == 1 or share == self._prefix:
                self._uncut.remove(uncut)
            elif ids in self._parts:
                if ids not in self._owned:
                    self._owned[ids] = owner_of(self._parts[ids], self._ranks) == self._rank
                self._parts[uncut] = self._parts[uncut][self._owned[ids]]
                self._uncut.remove(uncut)
        return len(self._parts) == len(self.sources)

    def merged(self) -> Iterator[tuple[str, torch.Tensor | None]]:
        names = [name for name in self._templates if self._shares[0] + name in self.sources]
        for name, joined in _join([{name: self._parts.pop(share + name) for name in names} for share in self._shares]):
            yield self._prefix + name, joined.as_subclass(type(self._templates[name]))
        for name in self._templates.keys() - names:  # saved with no ttl, or with no admission rule
            yield self._prefix + name, None if name.endswith("touched") else self._templates[name][:0]


def _is_progress(value: Any) -> bool:
    is_text = isinstance(value, torch.Tensor) and value.dtype == torch.uint8 and value.dim() == 1
    return is_text and bytes(value[: len(_PROGRESS_START)].tolist()) == _PROGRESS_START


def _ids_of(name: str) -> str:
    """The tensor that says which id each entry of this one belongs to."""
    return re.sub(r"(weights|state|touched|counts|seen)\Z", "ids", name) if name != PROGRESS else ""


def _saved_shares(path: str, saved: Mapping[str, Any]) -> list[str]:
    pattern = re.compile(re.escape(path) + _SHARE + PROGRESS)
    found = [match for key in saved if (match := pattern.fullmatch(key))]
    if not found:
        raise ValueError(f"the checkpoint has no gpuemb tables under {path.removesuffix('.')!r}")
    if {int(match[2] or 1) for match in found} != {len(found)}:
        raise ValueError(
            f"the checkpoint has only {[match[0] for match in found]}: every rank must take part in a save"
        )
    return [match[0].removesuffix(PROGRESS) for match in found]


def _empty(saved: Any, device: str = "cpu") -> Any:
    if not isinstance(saved, TensorStorageMetadata):
        return None
    return torch.empty(saved.size, dtype=saved.properties.dtype, device=device)


def _optimizer_states(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    if isinstance(value, dict) and {"state", "param_groups"} <= value.keys():
        yield path, value
    elif isinstance(value, dict):
        for key, child in value.items():
            yield from _optimizer_states(child, (*path, str(key)))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from _optimizer_states(child, (*path, index))
