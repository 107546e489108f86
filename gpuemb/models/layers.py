"""Layers that the models share."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

_MANY_PRODUCTS = 1 << 25


class Linear(nn.Linear):
    """Large products on a CPU run as convolutions, and so in oneDNN: on AMD processors, MKL takes twice as long."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.is_cuda or torch.compiler.is_compiling() or input.numel() * self.out_features < _MANY_PRODUCTS:
            return super().forward(input)
        image = input.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        output = nn.functional.conv2d(image, self.weight[:, :, None, None], self.bias)
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], self.out_features)


def mlp(widths: Sequence[int]) -> nn.Sequential:
    """Linear layers from `widths[0]` inputs to `widths[-1]` outputs, with a ReLU between each two."""
    layers = [layer for sizes in pairwise(widths) for layer in (nn.ReLU(), Linear(*sizes))]
    return nn.Sequential(*layers[1:])


class DenseInputs(nn.Module):
    """Raw numbers [batch, n], NaN where missing -> [batch, 2n]: standardised logs, then missing flags.

    The scaling is in buffers, so it is saved and served with the model and callers pass raw values.
    """

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.width = 2 * columns
        self.register_buffer("mean", torch.zeros(columns))
        self.register_buffer("scale", torch.ones(columns))

    def fit(self, sample: torch.Tensor) -> None:
        logs = _signed_log(sample.to(self.mean))
        self.mean.copy_(logs.nanmean(0).nan_to_num())
        deviation = (logs - self.mean).square().nanmean(0).sqrt()
        # A constant column has only rounding error for a deviation, and an empty one has NaN.
        self.scale.copy_(torch.where(deviation > 1e-5 * self.mean.abs(), 1 / deviation, 1))

    def forward(self, raw: torch.Tensor) -> torch.Tensor:
        scaled = (_signed_log(raw) - self.mean) * self.scale
        # The clamp keeps one wild value from swamping a score or a gradient.
        return torch.cat([scaled.nan_to_num().clamp(-10, 10), raw.isnan().to(scaled.dtype)], 1)


def _signed_log(x: torch.Tensor) -> torch.Tensor:
    return x.abs().log1p().copysign(x)
