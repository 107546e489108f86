"""DeepFM (Guo et al., 2017)."""

from collections.abc import Sequence

import torch
from torch import nn

from gpuemb.models.interactions import fm_interaction
from gpuemb.models.layers import Linear, mlp


class DeepFM(nn.Module):
    """Embeddings [batch, fields, dim] and dense inputs [batch, dense_width] -> logits [batch]."""

    def __init__(self, fields: int, dim: int, dense_width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        # Two first layers, added, because concatenating their inputs would copy the embeddings.
        self.from_embeddings = Linear(fields * dim, hidden[0])
        self.from_dense = Linear(dense_width, hidden[0], bias=False) if dense_width else None
        self.deep = mlp([*hidden, 1])

    def forward(self, embeddings: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        first = self.from_embeddings(embeddings.flatten(1))
        if self.from_dense is not None:
            first = first + self.from_dense(dense)
        return fm_interaction(embeddings) + self.deep(first.relu()).squeeze(1)
