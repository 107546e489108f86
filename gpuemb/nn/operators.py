"""Lookup and its backward pass as torch.library operators. Neither changes a row.

An operator names its module by a handle, and the batch's keys by one string, so that both are constants to
torch.compile. `rows` and `columns` give each output's shape.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from gpuemb.nn.gradient import GradientQueue
from gpuemb.table.group import Bags, TableGroup
from gpuemb.table.plan import Layout, Plan, QueuedBatch
from gpuemb.table.tensors import as_aligned_float32, is_plain


class Owner(Protocol):
    group: TableGroup
    queue: GradientQueue

    def layout_for(self, keys: str) -> Layout: ...


owners: "weakref.WeakValueDictionary[int, Owner]" = weakref.WeakValueDictionary()
_handles = itertools.count()


def register(owner: Owner) -> int:
    handle = next(_handles)
    owners[handle] = owner
    return handle


# How ids are cut into bags, when not by a fixed width, which is 0 or more.
BY_OFFSETS, BY_LENGTHS, BY_KEYS = -1, -2, -3


class Request(NamedTuple):
    """The arguments of a lookup that are not tensors."""

    handle: int
    keys: str
    cut: int
    purpose: int
    key_lengths: list[int] | None
    rows: list[int]
    columns: list[int]
    layers: int
    features: int


_REQUEST = (
    "int handle, str keys, SymInt cut, int purpose, SymInt[]? key_lengths, SymInt[] rows, int[] columns, "
    "int layers, int features"
)
_BAGS = "Tensor ids, Tensor? cuts, Tensor? weights"
_library = torch.library.Library("gpuemb", "DEF")
for _schema in (
    f"lookup({_BAGS}, bool traced, {_REQUEST}) -> Tensor[]",
    f"bag_gradients({_BAGS}, Tensor gradient, Tensor bounds, int width, {_REQUEST}) -> Tensor",
    "queue_gradients(Tensor proxy, Tensor[] gradients, Tensor trace, Tensor bounds, Tensor? routed, "
    f"bool is_borrowed, {_REQUEST}) -> Tensor",
):
    # They do part of their work on the host, which a CUDA graph made by torch.compile would skip.
    _library.define(_schema, tags=[torch.Tag.cudagraph_unsafe])


def _plan(owner: Owner, request: Request, matrices: Sequence[torch.Tensor]) -> tuple[Plan, int]:
    """The plan for these outputs or gradients, and the address that its offsets count from."""
    layout = owner.layout_for(request.keys)
    if request.cut == BY_KEYS:
        return layout.apart(request.key_lengths or [], [matrix.data_ptr() for matrix in matrices]), 0
    return layout.side_by_side(request.rows[0]), matrices[0].data_ptr()


def _bags(request: Request, ids: torch.Tensor, cuts: torch.Tensor | None, weights: torch.Tensor | None) -> Bags:
    if request.cut == BY_LENGTHS:
        return Bags(ids, None, weights, 0, cuts)
    return Bags(ids, cuts, weights, request.cut if request.cut >= 0 else 1)


def _lookup(ids: torch.Tensor, cuts: Any, weights: Any, traced: bool, request: Request) -> list[torch.Tensor]:
    owner = owners[request.handle]
    group = owner.group
    with group.session():
        outputs = [
            group.backend.empty(shape, torch.float32) for shape in zip(request.rows, request.columns, strict=True)
        ]
        plan, base = _plan(owner, request, outputs)
        trace, bounds = group.lookup(plan, _bags(request, ids, cuts, weights), base, request.purpose, traced=traced)
    return outputs if trace is None else [*outputs, trace, bounds]


def _fake_lookup(ids: torch.Tensor, cuts: Any, weights: Any, traced: bool, request: Request) -> list[torch.Tensor]:
    outputs = [ids.new_empty(shape, dtype=torch.float32) for shape in zip(request.rows, request.columns, strict=True)]
    if traced:
        outputs += [ids.new_empty(request.layers * ids.numel(), 2), ids.new_empty(1 + 2 * request.features)]
    return outputs


def _bag_gradients(
    ids: torch.Tensor,
    cuts: Any,
    weights: Any,
    gradient: torch.Tensor,
    bounds: torch.Tensor,
    width: int,
    request: Request,
) -> torch.Tensor:
    """With a `width` of 0, the gradient of per-sample weights; else that of each id under max pooling."""
    owner = owners[request.handle]
    group, gradient = owner.group, as_aligned_float32(gradient)
    with group.session():
        plan, _ = _plan(owner, request, [gradient])
        bags = _bags(request, ids, cuts, weights)
        return group.bag_gradients(plan, bags, gradient, request.purpose, bounds, of_weights=not width)


def _fake_bag_gradients(
    ids: torch.Tensor,
    cuts: Any,
    weights: Any,
    gradient: torch.Tensor,
    bounds: torch.Tensor,
    width: int,
    request: Request,
) -> torch.Tensor:
    return gradient.new_empty(request.layers * ids.numel() * max(width, 1), dtype=torch.float32)


def _is_shared(gradient: torch.Tensor) -> bool:
    """Whether another tensor views this memory. It may be a dense parameter's .grad, which unscaling changes."""
    own_references = 2 + (gradient._base is not None)  # the tensor, its storage object here, and its base
    return bool(torch._C._storage_Use_Count(gradient.untyped_storage()._cdata) > own_references)


def _kept(group: TableGroup, gradient: torch.Tensor, is_borrowed: bool) -> torch.Tensor:
    """The gradient itself if it can wait for the step, or else a copy."""
    is_readable = gradient.is_contiguous() and gradient.dtype == torch.float32 and not gradient.data_ptr() % 16
    if is_readable and not is_borrowed and is_plain(gradient) and not _is_shared(gradient):
        return gradient
    return group.backend.empty(gradient.shape, torch.float32).copy_(gradient)


def _keep_gradients(
    owner: Owner, request: Request, gradients: Sequence[torch.Tensor], is_borrowed: bool
) -> tuple[Plan, list[torch.Tensor], int]:
    kept = [_kept(owner.group, gradient, is_borrowed) for gradient in gradients]
    with owner.group.session():
        plan, base = _plan(owner, request, kept)
    return plan, kept, base


def _end_backward(owner: Owner, request: Request, batch: QueuedBatch) -> None:
    """The rest of the backward pass may have made views of a gradient."""
    owner.queue.drop_unclaimed()
    if any(map(_is_shared, batch.gradients)):
        batch.check_gradients()
        batch.plan, batch.gradients, batch.base = _keep_gradients(owner, request, batch.gradients, False)
        batch.watch_gradients()


def _queue_gradients(
    proxy: torch.Tensor,
    gradients: list[torch.Tensor],
    trace: torch.Tensor,
    bounds: torch.Tensor,
    routed: torch.Tensor | None,
    is_borrowed: bool,
    request: Request,
) -> torch.Tensor:
    """Compiled code reuses the memory of what it passes: `is_borrowed`."""
    owner = owners[request.handle]
    if is_borrowed:
        trace, bounds, routed = trace.clone(), bounds.clone(), None if routed is None else routed.clone()
    plan, gradients, base = _keep_gradients(owner, request, gradients, is_borrowed)
    batch = QueuedBatch(plan, trace, bounds, gradients, base, routed, request.key_lengths)
    batch.is_captured = owner.group.backend.is_capturing()
    batch.watch_gradients()
    owner.queue.receive(batch)
    torch.autograd.Variable._execution_engine.queue_callback(partial(_end_backward, owner, request, batch))
    if not is_borrowed and proxy.dtype == torch.float32:
        return owner.group.context.zero.detach()  # which costs no launch
    return torch.zeros_like(proxy)


def _is_watched(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether a compiler, tracer, transform, profiler or one of the tensors has to see the operators."""
    if torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if tensor is not None and not is_plain(tensor):
            return True
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def _operator(name: str, real: Callable[..., Any], fake: Callable[..., Any], inputs: int) -> Callable[..., Any]:
    """Returns the way to call it, which skips the dispatcher, a fifth of a small step, while nobody watches.

    Its first `inputs` arguments are tensors that come from the user.
    """
    fields = len(Request._fields)

    def from_fields(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: function(*arguments[:-fields], Request._make(arguments[-fields:]))

    _library.impl(name, from_fields(real), "CompositeExplicitAutograd")
    # _Lookup below is the derivative, so autograd has nothing to record here.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"gpuemb::{name}", from_fields(fake), lib=_library)
    operator = getattr(torch.ops.gpuemb, name).default

    def run(*arguments: Any) -> Any:
        return operator(*arguments[:-1], *arguments[-1]) if _is_watched(arguments[:inputs]) else real(*arguments)

    return run


_run_lookup = _operator("lookup", _lookup, _fake_lookup, 3)
_run_bag_gradients = _operator("bag_gradients", _bag_gradients, _fake_bag_gradients, 4)
_run_queue_gradients = _operator("queue_gradients", _queue_gradients, lambda proxy, *_: torch.empty_like(proxy), 1)


def _reread(owner: Any, *arguments: Any) -> torch.Tensor:
    """Rows that were pulled from elsewhere belong to their batch."""
    with getattr(owner, "in_place", nullcontext)():
        return _run_bag_gradients(*arguments)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        proxy: torch.Tensor,
        weights: Any,
        ids: torch.Tensor,
        cuts: Any,
        max_dim: int,
        request: Request,
        owner: Any,
    ) -> tuple[torch.Tensor, ...]:
        *outputs, trace, bounds = _run_lookup(ids, cuts, weights, True, request)
        # The graph may outlive every other reference to the module.
        ctx.request, ctx.max_dim, ctx.owner = request, max_dim, owner
        ctx.is_compiled = torch.compiler.is_compiling()
        rereads_rows = max_dim or ctx.needs_input_grad[1]
        ctx.save_for_backward(proxy, trace, bounds, *((ids, cuts, weights) if rereads_rows else ()))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        proxy, trace, bounds, *bags = ctx.saved_tensors
        request = ctx.request
        proxy_gradient = weight_gradient = routed = None
        reread = _run_bag_gradients if ctx.is_compiled else partial(_reread, ctx.owner)
        if ctx.needs_input_grad[1]:
            if torch.is_grad_enabled() and not ctx.is_compiled:
                raise NotImplementedError("the gradient of per-sample weights has no gradient of its own")
            by_layer = reread(*bags, gradients[0], bounds, 0, request)
            weight_gradient = by_layer.view(request.layers, -1).sum(0).view_as(bags[2])
        if ctx.needs_input_grad[0]:
            if ctx.max_dim:
                routed = reread(*bags, gradients[0], bounds, ctx.max_dim, request)
            proxy_gradient = _run_queue_gradients(proxy, gradients, trace, bounds, routed, ctx.is_compiled, request)
        return proxy_gradient, weight_gradient, None, None, None, None, None


# Function.apply without its work for torch.func, which takes 4 microseconds.
_apply_plainly = super(torch.autograd.Function, _Lookup).apply


def lookup(
    owner: object,
    proxy: torch.Tensor,
    ids: torch.Tensor,
    cuts: Any,
    weights: Any,
    max_dim: int,
    request: Request,
) -> Sequence[torch.Tensor]:
    """The graph keeps `owner` alive. `max_dim` is the widest table that pools by max, or 0."""
    if torch.is_grad_enabled() and (proxy.requires_grad or (weights is not None and weights.requires_grad)):
        if torch.compiler.is_compiling():
            return _Lookup.apply(proxy, weights, ids, cuts, max_dim, request, None)
        apply = _Lookup.apply if torch._C._are_functorch_transforms_active() else _apply_plainly
        return apply(proxy, weights, ids, cuts, max_dim, request, owner)
    return _run_lookup(ids, cuts, weights, False, request)
