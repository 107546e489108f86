"""Lets torch's training tools reach table rows, which are not parameters.

Each module has a one-element proxy parameter. After a backward pass its `.grad` is a `RowGradient`, which
holds the queued batches. So `zero_grad` drops them, and clipping and `GradScaler` read their norm and leave
a factor that the next step applies.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gpuemb.nn.remote import Remote
from gpuemb.table.group import TableGroup
from gpuemb.table.plan import QueuedBatch

aten = torch.ops.aten


@dataclass
class Pending:
    """The gradients since the last step."""

    group: TableGroup
    remote: Remote | None = None
    batches: list[QueuedBatch] = field(default_factory=list)
    multiplier: torch.Tensor | None = None
    # Kept apart, because every optimizer that holds the proxy unscales it, and only one may count.
    unscale: torch.Tensor | None = None
    norms: dict[float, torch.Tensor] = field(default_factory=dict)
    # All ranks' gradients for this rank's rows, once reading a norm has brought them here.
    delivered: list[QueuedBatch] | None = None

    def add(self, batches: Sequence[QueuedBatch]) -> None:
        if (factor := self.factor()) is not None:
            for batch in self.batches:
                batch.scale(factor)
        self.multiplier = self.unscale = self.delivered = None
        self.norms = {}
        self.batches += batches

    def multiply(self, value: torch.Tensor | float) -> None:
        factor = torch.as_tensor(value, dtype=torch.float32, device=self.group.device).reshape(())
        self.multiplier = factor.clone() if self.multiplier is None else self.multiplier * factor

    def factor(self) -> torch.Tensor | None:
        if self.multiplier is None or self.unscale is None:
            return self.unscale if self.multiplier is None else self.multiplier
        return self.multiplier * self.unscale

    def intact_batches(self) -> list[QueuedBatch]:
        for batch in self.batches:
            batch.check_gradients()
            if batch.is_captured and not self.group.backend.is_capturing():
                raise RuntimeError(_WHOLE_GRAPH)
        return self.batches

    def norm(self, order: float) -> torch.Tensor:
        if order not in self.norms and self.remote is not None:
            self.norms[order] = self.remote.gradient_norm(self, order)
        elif order not in self.norms:
            self.norms[order] = self.group.gradient_norm(self.intact_batches(), order)
        factor = self.factor()
        return self.norms[order] if factor is None else self.norms[order] * factor.abs()


class RowGradient(torch.Tensor):
    """Reads as the norm of the rows' gradient, which is only computed when it is read."""

    pending: Pending
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, pending: Pending, dtype: torch.dtype) -> "RowGradient":
        gradient = torch.Tensor._make_wrapper_subclass(cls, (1,), dtype=dtype, device=pending.group.device)
        gradient.pending = pending
        return gradient

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RowGradient(norm={float(self.pending.norm(2)):.4g})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._value(2).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._value(2)

    def _value(self, order: float) -> torch.Tensor:
        return self.pending.norm(order).to(self.dtype, copy=True).reshape(1)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        operation = func.overloadpacket
        if operation in (aten.detach, aten.alias):
            return RowGradient(args[0].pending, args[0].dtype)
        if operation is aten.add and torch._C._current_graph_task_id() >= 0 and isinstance(args[0], RowGradient):
            return RowGradient(args[0].pending, args[0].dtype)  # with create_graph, autograd adds out of place
        if operation in (aten.mul, aten.div) and isinstance(args[0], RowGradient) and isinstance(args[1], int | float):
            scaled = RowGradient(replace(args[0].pending, batches=[*args[0].pending.batches]), args[0].dtype)
            return _write(aten.mul_.Tensor if operation is aten.mul else aten.div_.Tensor, (scaled, args[1]), {})
        if operation is aten._amp_foreach_non_finite_check_and_unscale_:
            return _unscale(func, *args)
        if func._schema.is_mutable and any(isinstance(target, RowGradient) for target in tree_leaves(args[0])):
            return _write(func, args, kwargs)
        order = args[1] if operation in _NORMS and len(args) > 1 and args[1] is not None else kwargs.get("ord", 2)
        args, kwargs = tree_map_only(RowGradient, lambda gradient: gradient._value(order), (args, kwargs))
        return func(*args, **kwargs)


_NORMS = (aten.linalg_vector_norm, aten._foreach_norm, aten.norm)
_CLAMPS = ("clamp_", "clamp_min_", "clamp_max_", "clip_")


def _unscale(func: Any, gradients: list[torch.Tensor], found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    func(tree_map_only(RowGradient, lambda gradient: gradient._value(2), gradients), found_inf, inverse_scale)
    for gradient in gradients:
        if isinstance(gradient, RowGradient):
            # For fused optimizers, GradScaler looks for infinities by unscaling by 1.
            pending, scale = gradient.pending, inverse_scale.reshape(())
            pending.unscale = torch.where(scale == 1, 1.0 if pending.unscale is None else pending.unscale, scale)


def _write(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Scaling and zeroing reach the rows. Other writes are autograd's, DDP's or an optimizer's, for the proxy."""
    name = func.overloadpacket.__name__.removeprefix("_foreach_")
    is_list = isinstance(args[0], list)
    for position, target in enumerate(args[0] if is_list else [args[0]]):
        if not isinstance(target, RowGradient):
            continue
        if name in _CLAMPS:
            raise RuntimeError(
                "clip_grad_value_ cannot reach the rows of gpuemb tables. Use clip_grad_norm_, "
                "or pass it only the dense parameters."
            )
        if name == "zero_":
            target.pending.batches, target.pending.norms = [], {}
            target.pending.delivered = None
        elif name in ("mul_", "div_"):
            value = args[1][position] if isinstance(args[1], list) else args[1]
            target.pending.multiply(value if name == "mul_" else 1 / value)
    if not is_list:
        return args[0]
    return func(
        *tree_map_only(RowGradient, lambda one: torch.zeros(1, dtype=one.dtype, device=one.device), args),
        **kwargs,
    )


class GradientQueue:
    """Takes one module's gradients from the backward pass to its optimizer."""

    # The queues whose proxies may hold a RowGradient.
    waiting: ClassVar[weakref.WeakSet["GradientQueue"]] = weakref.WeakSet()

    def __init__(self, group: TableGroup, proxy: torch.Tensor) -> None:
        self.group = group
        self.proxy = weakref.ref(proxy)
        self.remote: Remote | None = None
        self.has_optimizer = False
        # What another optimizer's step saw, kept in case that optimizer's zero_grad comes before our step.
        self.passed_over: Pending | None = None
        self.times_passed_over = 0
        self._arrived: dict[int, list[QueuedBatch]] = {}
        self._was_captured = self._has_accepted = False
        is_trained = proxy.requires_grad  # a frozen tensor takes no hooks, but may thaw
        proxy.requires_grad_().register_post_accumulate_grad_hook(self._accept)
        proxy.requires_grad_(is_trained)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickling the proxy takes no tables along; its module attaches a new queue."""
        return type(None), ()

    def receive(self, batch: QueuedBatch) -> None:
        """The batch only counts if this backward pass reaches the proxy, as torch.autograd.grad does not."""
        self._arrived.setdefault(torch._C._current_graph_task_id(), []).append(batch)
        self._was_captured |= batch.is_captured

    def drop_unclaimed(self) -> None:
        self._arrived.pop(torch._C._current_graph_task_id(), None)

    def _accept(self, proxy: torch.Tensor) -> None:
        batches = self._arrived.pop(torch._C._current_graph_task_id(), [])
        if self.passed_over is not None and not self.has_optimizer:
            raise RuntimeError(NO_OPTIMIZER)
        if self._was_captured and not batches:
            raise RuntimeError(_WHOLE_GRAPH)
        self.passed_over, self._has_accepted = None, True
        gradient = proxy.grad
        if not isinstance(gradient, RowGradient):
            gradient = proxy.grad = RowGradient(Pending(self.group, self.remote), proxy.dtype)
        gradient.pending.add(batches)
        self.waiting.add(self)

    def pending(self, proxy: torch.Tensor) -> Pending | None:
        gradient = proxy.grad
        if isinstance(gradient, RowGradient) and gradient.pending.batches:
            return gradient.pending
        if self._has_accepted and gradient is not None and not isinstance(gradient, RowGradient):
            raise RuntimeError(
                "the .grad of a gpuemb module's proxy was replaced, which drops the rows' gradients. Change it in "
                "place; under DistributedDataParallel, call gpuemb.distributed.shard(model) first."
            )
        return self.passed_over

    def clear(self, proxy: torch.Tensor) -> None:
        if self._has_accepted:
            self.waiting.discard(self)
        proxy.grad = self.passed_over = None
        self._has_accepted = False
        self._arrived.clear()


_WHOLE_GRAPH = "a CUDA graph that holds a gpuemb module's backward pass must hold its optimizer's step too"
NO_OPTIMIZER = (
    "a gpuemb table gets gradients, but no optimizer updates its rows: torch's optimizers cannot. Add one, "
    "as in gpuemb.optim.Combined(gpuemb.optim.RowwiseAdagrad(model, lr=0.05), dense_optimizer), "
    "or freeze the table with requires_grad_(False)."
)
