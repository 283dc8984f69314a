"""A mixture of experts: each token goes through its best few, and their results are weighed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels, uses_kernels
from rayllm.engine.ops.elementwise.activation import Activation
from rayllm.engine.ops.gemm.quantized import QuantizedMatrix, portable_quantized_linear, quantized_linear, tile_tokens


@dataclass(frozen=True)
class Experts:
    up: QuantizedMatrix  # each expert's [gate; up], one after another
    down: QuantizedMatrix
    activation: Activation
    top_k: int
    renormalized: bool  # whether the weights are a softmax over the chosen alone


def mix_experts(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    """logits is [tokens, experts]. Among equals, the lower number is chosen."""
    if not uses_kernels(x) or not len(x):
        return mix_experts_reference(x, logits, experts)
    tokens, count = logits.shape
    choices = tokens * experts.top_k
    tile = tile_tokens(min(tokens, 2 * choices // count))
    ids, order = x.new_empty(2, tokens, experts.top_k, dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.float32)
    tiles = ids.new_empty(min(choices, count + choices // tile), 4)
    kernels().route(ids, weights, tiles, order, logits, experts.renormalized, tile)
    up, down = experts.up, experts.down
    inner = portable_quantized_linear(
        x, up, None, experts.activation, choices, len(up.qweight) // count, tile, (tiles, order)
    )
    results = portable_quantized_linear(
        inner, down, None, None, choices, len(down.qweight) // count, tile, (tiles, order)
    )
    out = torch.empty_like(x)
    kernels().mix(out, results, weights)
    return out


def mix_experts_reference(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    count = logits.shape[1]
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, : experts.top_k]
    weights = logits.float().softmax(1).gather(1, ids)
    if experts.renormalized:
        weights /= weights.sum(1, keepdim=True)

    def of_expert(packed: QuantizedMatrix, expert: int) -> QuantizedMatrix:
        rows = len(packed.qweight) // count
        return packed.select(slice(expert * rows, (expert + 1) * rows))

    results = x.new_empty(*ids.shape, x.shape[1])
    for expert in ids.unique().tolist():
        tokens, places = (ids == expert).nonzero(as_tuple=True)
        inner = quantized_linear(x[tokens], of_expert(experts.up, expert), None, experts.activation)
        results[tokens, places] = quantized_linear(inner, of_expert(experts.down, expert), None, None)
    return (results * weights[:, :, None]).sum(1).to(x.dtype)
