"""The ways in which a layer joins attention and feed-forward to the residual stream.

The stream travels as a pair whose sum it is, `x` and `residual`, so that each addition happens
inside the norm that follows it. A layer may overwrite both.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.layers.attention import Attention
from rayllm.engine.ops.batch import Batch
from rayllm.engine.ops.norm import Norm, normalize

Stream = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class SequentialLayer:
    """s += attention(norm(s)), then s += mlp(norm(s))."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Callable[[Tensor], Tensor]
    attention_out_norm: Norm | None
    mlp_out_norm: Norm | None
    branch_scale: float

    def __call__(
        self, x: Tensor, residual: Tensor, batch: Batch, cache: Tensor, wanted: Tensor | None
    ) -> Stream:
        x = self.attention(normalize(x, self.attention_norm, residual), batch, cache)
        if wanted is not None:
            x, residual = x.index_select(0, wanted), residual.index_select(0, wanted)
        x = self.end_branch(self.attention.out(x), self.attention_out_norm)
        x = self.mlp(normalize(x, self.mlp_norm, residual))
        return self.end_branch(x, self.mlp_out_norm), residual

    def end_branch(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm:
            x = normalize(x, norm)
        return x if self.branch_scale == 1 else x.mul_(self.branch_scale)


@dataclass(frozen=True)
class ParallelLayer:
    """s += attention(norm(s)) + mlp(norm(s))."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm | None  # None where both branches share one norm
    mlp: Callable[[Tensor], Tensor]

    def __call__(
        self, x: Tensor, residual: Tensor, batch: Batch, cache: Tensor, wanted: Tensor | None
    ) -> Stream:
        normed = normalize(x, self.attention_norm, residual)
        x = self.attention(normed, batch, cache)
        if wanted is not None:
            x, normed, residual = (rows.index_select(0, wanted) for rows in (x, normed, residual))
        if self.mlp_norm:
            normed = normalize(residual, self.mlp_norm)
        return self.attention.out(x).add_(self.mlp(normed)), residual


@dataclass(frozen=True)
class PostNormLayer:
    """s = norm(s + attention(s)), then s = norm(s + mlp(s))."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Callable[[Tensor], Tensor]

    def __call__(
        self, x: Tensor, residual: Tensor, batch: Batch, cache: Tensor, wanted: Tensor | None
    ) -> Stream:
        x = self.attention(residual.add_(x), batch, cache)
        if wanted is not None:
            x, residual = x.index_select(0, wanted), residual.index_select(0, wanted)
        x = normalize(self.attention.out(x), self.attention_norm, residual)
        x = normalize(self.mlp(x), self.mlp_norm, x)
        return x, torch.zeros_like(x)


Layer = SequentialLayer | ParallelLayer | PostNormLayer
