"""The ways in which a layer joins its mixer and its feed-forward to the residual stream.

The stream travels as a pair whose sum it is, `x` and `residual`, so that each addition happens
inside the norm that follows it. A layer may overwrite both.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayllm.engine.layers.attention import Attention
from rayllm.engine.layers.encoder_attention import EncoderAttention
from rayllm.engine.layers.feed_forward import FeedForward, MoE, SideMoE
from rayllm.engine.layers.latent_attention import LatentAttention
from rayllm.engine.layers.per_layer import PerLayerGate
from rayllm.engine.layers.recurrent import RecurrentMixer
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.elementwise.norm import Norm, normalize

Stream = tuple[Tensor, Tensor]
Mixer = Attention | EncoderAttention | LatentAttention | RecurrentMixer
Mlp = FeedForward | MoE


def narrow(wanted: Tensor | None, batch: Batch, *tensors: Tensor) -> tuple[Tensor | None, list[Tensor]]:
    """The adapters and the rows of the wanted tokens. Past its mixer, a last layer needs no others."""
    if wanted is None:
        return batch.adapters, list(tensors)
    adapters = None if batch.adapters is None else batch.adapters.index_select(0, wanted)
    return adapters, [rows.index_select(0, wanted) for rows in tensors]


@dataclass(frozen=True)
class SequentialLayer:
    """s += mixer(norm(s)), then s += mlp(norm(s)). Either half may be absent."""

    mixer_norm: Norm | None
    mixer: Mixer | None
    mlp_norm: Norm | None
    mlp: Mlp | None
    mixer_out_norm: Norm | None = None
    mlp_out_norm: Norm | None = None
    branch_scale: float = 1.0
    side_moe: SideMoE | None = None
    per_layer: PerLayerGate | None = None
    stream_scale: float = 1.0

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: Any, wanted: Tensor | None) -> Stream:
        if self.mixer:
            x = normalize(x, self.mixer_norm, residual) if self.mixer_norm else residual.add_(x)
            x = self.mixer(x, batch, cache)
        adapters, (x, residual) = narrow(wanted, batch, x, residual)
        if self.mixer:
            x = self.end_branch(self.mixer.out(x, adapters), self.mixer_out_norm)
        if self.mlp and self.mlp_norm:
            x = self.mlp(normalize(x, self.mlp_norm, residual), adapters)
            x, more = self.side_moe(x, residual, adapters) if self.side_moe else (x, None)
            x = self.end_branch(x, self.mlp_out_norm, more)
        if self.per_layer:
            x = self.per_layer(residual.add_(x), batch, wanted, adapters)
        if self.stream_scale != 1:
            torch._foreach_mul_([x, residual], self.stream_scale)
        return x, residual

    def end_branch(self, x: Tensor, norm: Norm | None, addend: Tensor | None = None) -> Tensor:
        if norm:
            x = normalize(x, norm, addend)
        return x if self.branch_scale == 1 else x.mul_(self.branch_scale)


@dataclass(frozen=True)
class ParallelLayer:
    """s += mixer(norm(s)) + mlp(norm(s))."""

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm | None  # None where both branches share one norm
    mlp: Mlp

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: Any, wanted: Tensor | None) -> Stream:
        normed = normalize(x, self.mixer_norm, residual)
        x = self.mixer(normed, batch, cache)
        adapters, (x, normed, residual) = narrow(wanted, batch, x, normed, residual)
        if self.mlp_norm:
            normed = normalize(residual, self.mlp_norm)
        return self.mixer.out(x, adapters).add_(self.mlp(normed, adapters)), residual


@dataclass(frozen=True)
class PostNormLayer:
    """s = norm(s + mixer(s)), then s = norm(s + mlp(s)). All of the stream is in `x`, and `residual` stays zero."""

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Mlp

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch, cache: Any, wanted: Tensor | None) -> Stream:
        adapters, (mixed, x, residual) = narrow(wanted, batch, self.mixer(x, batch, cache), x, residual)
        x = normalize(self.mixer.out(mixed, adapters), self.mixer_norm, x)
        return normalize(self.mlp(x, adapters), self.mlp_norm, x), residual


Layer = SequentialLayer | ParallelLayer | PostNormLayer
