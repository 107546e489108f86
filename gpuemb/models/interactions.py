"""Feature interactions: a fused Triton kernel on the GPU, the same math in torch on the CPU."""

from typing import Any

import torch


def fm_interaction(x: torch.Tensor) -> torch.Tensor:
    """A factorization machine: [batch, fields, dim] -> [batch].

    Column 0 of a vector is its first-order weight and the others are its factors, so that one lookup serves
    both terms: the result is the sum of the weights plus the dot products of all pairs of factors.
    """
    if x.is_cuda:
        from gpuemb.triton_kernels import fm

        return fm.fm_interaction(x)
    if x.requires_grad and not torch._C._are_functorch_transforms_active():
        return _FactorizationMachine.apply(x)
    return _fm_expression(x)


def _fm_expression(x: torch.Tensor) -> torch.Tensor:
    total = x.sum(1)
    return total[:, 0] + 0.5 * (total * total - (x * x).sum(1))[:, 1:].sum(1)


class _FactorizationMachine(torch.autograd.Function):
    """Left to autograd, the backward pass would write four tensors as large as `x`. This one writes one."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return _fm_expression(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        (x,) = ctx.saved_tensors
        gradient, is_factor = gradient[:, None, None], torch.arange(x.shape[2], device=x.device) > 0
        return torch.addcmul(gradient * x.sum(1, keepdim=True).where(is_factor, 1), x, -gradient * is_factor)


def dot_interaction(x: torch.Tensor) -> torch.Tensor:
    """[batch, fields, dim] -> [batch, pairs]: dots of fields (1, 0), (2, 0), (2, 1), (3, 0), ..."""
    if x.is_cuda:
        from gpuemb.triton_kernels import dot

        return dot.dot_interaction(x)
    fields = x.shape[1]
    i, j = torch.tril_indices(fields, fields, -1)
    return (x @ x.mT).flatten(1).index_select(1, i * fields + j)
