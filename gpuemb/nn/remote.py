"""What a module asks of rows that live elsewhere. gpuemb.distributed implements it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch

if TYPE_CHECKING:
    from gpuemb.nn.gradient import Pending
    from gpuemb.nn.operators import Request
    from gpuemb.table.table import Table


class Remote(Protocol):
    def lookup(
        self, ids: torch.Tensor, cuts: torch.Tensor | None, weights: torch.Tensor | None, request: Request
    ) -> Sequence[torch.Tensor]: ...

    def prefetch(self, ids: torch.Tensor, keys: str, key_lengths: list[int]) -> None: ...

    def gradient_norm(self, pending: Pending, order: float) -> torch.Tensor: ...

    def step(self, pending: Pending | None, rule: str, options: Mapping[str, Any]) -> None:
        """`pending` is None if this process has no gradients; others may."""

    def set_time(self, unix_seconds: float) -> None: ...

    def export_state(self) -> dict[str, torch.Tensor]:
        """This process's part of `state_dict()`. If rows are missing, it must raise, now or when it is saved."""

    def import_state(self, tensors: dict[str, Any]) -> dict[str, Any] | None:
        """The part of a state_dict for the module's own group, or None if there is nothing to load."""

    # For gpuemb.store, which does no more than call these.

    def restart(self, progress: dict[str, Any], *, is_whole: bool) -> None:
        """Empties the tables for a load. Unless it `is_whole`, the caller puts back the rows of some."""

    def restore(self, table: Table, fields: dict[str, torch.Tensor]) -> None:
        """Takes a piece of a snapshot."""

    def save(self, path: Any, model: torch.nn.Module, optimizers: Any, extras: Any, keep: int | None) -> Any:
        """`gpuemb.save`, for the whole model."""

    def publisher_type(self) -> type:
        """What `gpuemb.Publisher` makes for the model."""
