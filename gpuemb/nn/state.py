"""A group of tables as the flat tensors of a state_dict."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from gpuemb.table import changes
from gpuemb.table.changes import Rows, Waiting
from gpuemb.table.group import RULES, TableGroup
from gpuemb.table.table import Table

PROGRESS = "progress"
_WAITING = [f"waiting_{name}" for name in Waiting._fields]
OPTIONAL_PARTS = ("state", "touched", *_WAITING)
_is_left_out: ContextVar[bool] = ContextVar("is_left_out", default=False)


@contextmanager
def without_tables() -> Iterator[None]:
    """Within it, this thread's `state_dict()` calls give only the dense weights."""
    token = _is_left_out.set(True)
    try:
        yield
    finally:
        _is_left_out.reset(token)


class AnyPath:
    """Has every attribute. torch's `get_model_state_dict` follows each key as a path, and tables' keys are none."""

    def __getattr__(self, name: str) -> "AnyPath":
        if name == "_fqn_modifiers" or name.startswith("__"):
            raise AttributeError(name)
        return self


class ToAnyPath(dict[str, str]):
    def get(self, key: str, default: object = None) -> str:
        return "_any_path"


def table_prefixes(group: TableGroup, *, named: bool) -> list[tuple[str, Table]]:
    return [
        (
            (f"tables.{table.name}." if named else "") + ("shared_" if table.index >= len(group.configs) else ""),
            table,
        )
        for table in changes.all_tables(group)
    ]


def export_state(group: TableGroup, *, named: bool) -> dict[str, torch.Tensor]:
    """CPU tensors in order of id, so that equal tables give equal dicts."""
    if _is_left_out.get():
        return {}
    with group.session():
        tensors = {
            PROGRESS: torch.tensor(list(json.dumps(changes.progress(group)).encode()), dtype=torch.uint8, device="cpu")
        }
        for prefix, table in table_prefixes(group, named=named):
            tensors |= {prefix + name: part for name, part in _export_table(table).items()}
        return tensors


def _export_table(table: Table) -> dict[str, torch.Tensor]:
    most, filled = len(table), 0
    floats = table.storage.descriptor.state_floats
    with torch.device("cpu"):
        parts = {
            "ids": torch.empty(most, dtype=torch.int64),
            "weights": torch.empty(most, table.dim, dtype=table.config.float_dtype),
            "state": torch.empty(most, floats, dtype=torch.float32),
        }
        if table.config.keeps_times:
            parts["touched"] = torch.empty(most, dtype=torch.int64)
    for rows in changes.changed_rows(table, None, with_state=True, by_id=True):
        for name, part in rows._asdict().items():
            if part is not None:
                parts[name][filled : filled + len(part)] = part
        filled += len(rows.ids)
    parts = {name: part[:filled] for name, part in parts.items()}
    if table.config.admit_after > 1:
        waiting = changes.waiting_ids(table)
        order = waiting.ids.argsort()
        parts |= {name: part[order] for name, part in zip(_WAITING, waiting, strict=True)}
    return parts


def state_errors(group: TableGroup, tensors: Mapping[str, torch.Tensor], *, named: bool) -> list[str]:
    """Why `import_state` would fail, found before any row is dropped."""
    _, per_column, per_row = RULES[_progress(tensors)["rule"] or "sgd"]
    errors = []
    for prefix, table in table_prefixes(group, named=named):
        if prefix + "ids" not in tensors:
            continue
        count = len(tensors[prefix + "ids"])
        shapes = {
            "weights": (count, table.dim),
            "state": (count, per_column * table.dim + per_row),
            "touched": (count,),
        }
        for name, shape in shapes.items():
            part = tensors.get(prefix + name)
            if (part is None and name == "weights") or (part is not None and part.shape != shape):
                found = None if part is None else tuple(part.shape)
                errors.append(f"size mismatch for {prefix}{name}: expected {shape}, got {found}")
    return errors


def import_state(group: TableGroup, tensors: Mapping[str, torch.Tensor], *, named: bool) -> None:
    """Replaces all of the group's contents. A table that `tensors` lacks keeps only its rows."""
    with group.session():
        for prefix, table in table_prefixes(group, named=named):
            if prefix + "ids" not in tensors:
                kept = _export_table(table)
                tensors = {**tensors, **{prefix + name: kept[name] for name in ("ids", "weights")}}
        changes.restart(group, _progress(tensors))
        for prefix, table in table_prefixes(group, named=named):
            whole = [tensors.get(prefix + name) for name in Rows._fields]
            length = max(changes.CHUNK_BYTES // table.storage.slabs.row_bytes, 1)
            changes.expect_rows(table, count := len(tensors[prefix + "ids"]))
            for start in range(0, count, length):
                rows = Rows._make(None if part is None else part[start : start + length] for part in whole)
                changes.apply_rows(table, rows)
            if prefix + _WAITING[0] in tensors and table.config.admit_after > 1:
                changes.apply_waiting(table, Waiting._make(tensors[prefix + name] for name in _WAITING))


def _progress(tensors: Mapping[str, torch.Tensor]) -> dict:
    return dict(json.loads(bytes(tensors[PROGRESS].tolist())))
