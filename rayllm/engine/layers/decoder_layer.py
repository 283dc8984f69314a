"""The ways in which a layer joins attention and feed-forward to the residual stream.

The stream travels as a pair whose sum it is, `x` and `residual`, so that each addition happens
inside the norm that follows it. A layer may overwrite both.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.layers.attention import Attention
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.elementwise.norm import Norm, normalize

Stream = tuple[Tensor, Tensor]
Mlp = Callable[[Tensor, Tensor | None], Tensor]  # takes the tokens' adapters too


def narrow(wanted: Tensor | None, batch: Batch, *tensors: Tensor) -> tuple[Tensor | None, list[Tensor]]:
    """The adapters and the rows of the wanted tokens. Past its attention, a last layer needs no others."""
    if wanted is None:
        return batch.adapters, list(tensors)
    adapters = None if batch.adapters is None else batch.adapters.index_select(0, wanted)
    return adapters, [rows.index_select(0, wanted) for rows in tensors]


@dataclass(frozen=True)
class SequentialLayer:
    """s += attention(norm(s)), then s += mlp(norm(s))."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp
    attention_out_norm: Norm | None
    mlp_out_norm: Norm | None
    branch_scale: float

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: Tensor, wanted: Tensor | None) -> Stream:
        x = self.attention(normalize(x, self.attention_norm, residual), batch, cache)
        adapters, (x, residual) = narrow(wanted, batch, x, residual)
        x = self.end_branch(self.attention.out(x, adapters), self.attention_out_norm)
        x = self.mlp(normalize(x, self.mlp_norm, residual), adapters)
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
    mlp: Mlp

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: Tensor, wanted: Tensor | None) -> Stream:
        normed = normalize(x, self.attention_norm, residual)
        x = self.attention(normed, batch, cache)
        adapters, (x, normed, residual) = narrow(wanted, batch, x, normed, residual)
        if self.mlp_norm:
            normed = normalize(residual, self.mlp_norm)
        return self.attention.out(x, adapters).add_(self.mlp(normed, adapters)), residual


@dataclass(frozen=True)
class PostNormLayer:
    """s = norm(s + attention(s)), then s = norm(s + mlp(s))."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: Tensor, wanted: Tensor | None) -> Stream:
        x = self.attention(residual.add_(x), batch, cache)
        adapters, (x, residual) = narrow(wanted, batch, x, residual)
        x = normalize(self.attention.out(x, adapters), self.attention_norm, residual)
        x = normalize(self.mlp(x, adapters), self.mlp_norm, x)
        return x, torch.zeros_like(x)


Layer = SequentialLayer | ParallelLayer | PostNormLayer
