"""The ways in which a layer joins its mixer and its feed-forward to the residual stream.

The stream travels as a pair whose sum it is, `x` and `residual`, so that each addition, and each sum of `x`
over the ranks, happens inside the norm that follows it. A layer may overwrite both.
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
from rayllm.engine.layers.ranks import Partial
from rayllm.engine.layers.recurrent import RecurrentMixer
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.elementwise.norm import Norm, normalize

Stream = tuple[Partial, Tensor]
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

    def __call__(self, x: Partial, residual: Tensor, batch: Batch, cache: Any, wanted: Tensor | None) -> Stream:
        if self.mixer:
            normed = x.normalize(self.mixer_norm, residual) if self.mixer_norm else residual.add_(x.sum())
            adapters, (mixed, residual) = narrow(wanted, batch, self.mixer(normed, batch, cache), residual)
            x = self.end_branch(self.mixer.out.partial(mixed, adapters), self.mixer_out_norm)
        else:
            adapters, (term, residual) = narrow(wanted, batch, x.term, residual)
            x = Partial(term, x.group)
        if self.mlp and self.mlp_norm:
            x = self.mlp(x.normalize(self.mlp_norm, residual), adapters)
            x, more = self.side_moe(x, residual, adapters) if self.side_moe else (x, None)
            x = self.end_branch(x, self.mlp_out_norm, more)
        if self.per_layer:
            x = Partial(self.per_layer(residual.add_(x.sum()), batch, wanted, adapters))
        if self.stream_scale != 1:
            torch._foreach_mul_([x.term, residual], self.stream_scale)
        return x, residual

    def end_branch(self, x: Partial, norm: Norm | None, addend: Tensor | None = None) -> Partial:
        if norm:
            x = Partial(x.normalize(norm, addend))
        if self.branch_scale != 1:
            x.term.mul_(self.branch_scale)
        return x


@dataclass(frozen=True)
class ParallelLayer:
    """s += mixer(norm(s)) + mlp(norm(s))."""

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm | None  # None where both branches share one norm
    mlp: Mlp

    def __call__(self, x: Partial, residual: Tensor, batch: Batch, cache: Any, wanted: Tensor | None) -> Stream:
        normed = x.normalize(self.mixer_norm, residual)
        adapters, (mixed, normed, residual) = narrow(wanted, batch, self.mixer(normed, batch, cache), normed, residual)
        if self.mlp_norm:
            normed = normalize(residual, self.mlp_norm)
        return Partial(self.mixer.out(mixed, adapters).add_(self.mlp(normed, adapters).sum())), residual


@dataclass(frozen=True)
class PostNormLayer:
    """s = norm(s + mixer(s)), then s = norm(s + mlp(s)). All of the stream is in `x`, and `residual` stays zero."""

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Mlp

    def __call__(self, x: Partial, residual: Tensor, batch: Batch, cache: Any, wanted: Tensor | None) -> Stream:
        stream = x.sum()
        adapters, (mixed, stream, residual) = narrow(wanted, batch, self.mixer(stream, batch, cache), stream, residual)
        stream = self.mixer.out.partial(mixed, adapters).normalize(self.mixer_norm, stream)
        return Partial(self.mlp(stream, adapters).normalize(self.mlp_norm, stream)), residual


Layer = SequentialLayer | ParallelLayer | PostNormLayer
