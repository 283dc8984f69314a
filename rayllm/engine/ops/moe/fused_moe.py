"""A mixture of experts in four steps: route, dispatch, grouped GEMM, combine. No host waits for any."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels, uses_kernels
from rayllm.engine.ops.elementwise.activation import Activation, activate
from rayllm.engine.ops.elementwise.fp8 import DYNAMIC, quantize
from rayllm.engine.ops.gemm.fp8_linear import Fp8Matrix, fp8_linear
from rayllm.engine.ops.gemm.quantized import quantized_linear
from rayllm.engine.ops.moe.grouped_gemm import (
    PORTABLE_BLOCK_M,
    ExpertWeights,
    Tiles,
    grouped_fp8_linear,
    grouped_linear,
)
from rayllm.engine.ops.moe.route import Routing, route_reference
from rayllm.engine.rounding import ceil_div

IMBALANCE = 1.5  # a tile should hold the rows of an expert that gets this many times the mean


@dataclass(frozen=True)
class Experts:
    routing: Routing
    up: ExpertWeights  # each is [gate; up] if gated
    down: ExpertWeights
    activation: Activation
    gated: bool = True

    @property
    def gate(self) -> Activation | None:
        return self.activation if self.gated else None


def fused_moe(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    """logits is float32 [tokens, experts or more]. A token's results are summed in the order of its choices."""
    if not uses_kernels(x) or not len(x):
        return fused_moe_reference(x, logits, experts)
    routing, tiles = experts.routing, empty_tiles(x, experts)
    rows = x.new_empty(len(x), routing.top_k + routing.shared, dtype=torch.int32)
    weights = torch.empty_like(rows, dtype=torch.float32)

    def dispatch(x: Tensor) -> Tensor:
        inputs = x.new_empty(rows.numel(), x.shape[1])
        kernels().dispatch(inputs, rows, weights, tiles.entries, x, logits, tiles.block_m, *vars(routing).values())
        return inputs

    if isinstance(experts.up.matrix, Fp8Matrix):
        if routing.weighs_inputs:
            inputs = quantize(dispatch(x), DYNAMIC)
        else:  # dispatch only copies, so a token is quantized once
            inputs = dispatch(quantize(x, DYNAMIC).view(x.dtype)).view(torch.uint8)
        inner = grouped_fp8_linear(inputs, experts.up, tiles, True, x.dtype)
        inner = activate(inner, experts.activation, experts.gated, DYNAMIC)
        results = grouped_fp8_linear(inner, experts.down, tiles, False, x.dtype)
    else:
        inner = grouped_linear(dispatch(x), experts.up, experts.gate, tiles, first=True)
        if not experts.gated:
            inner = activate(inner, experts.activation, gated=False)
        results = grouped_linear(inner, experts.down, None, tiles, first=False)
    out = torch.empty_like(x)
    kernels().combine(out, results, rows, weights)
    return out


def empty_tiles(x: Tensor, experts: Experts) -> Tiles:
    routing, tokens = experts.routing, len(x)
    portable = PORTABLE_BLOCK_M in (experts.up.block_sizes, experts.down.block_sizes)
    portable |= experts.up.block_sizes != experts.down.block_sizes
    sizes = PORTABLE_BLOCK_M if portable else experts.up.block_sizes
    routed, mean = tokens * routing.top_k, tokens * routing.top_k / routing.experts
    block_m = next((size for size in sizes if size >= min(tokens, IMBALANCE * mean + 4)), sizes[-1])
    shared = routing.shared * ceil_div(tokens, block_m)
    active = routing.experts * (1 - (1 - routing.top_k / routing.experts) ** tokens)
    entries = x.new_empty(min(routed, routing.experts + routed // block_m) + shared, 4, dtype=torch.int32)
    return Tiles(entries, block_m, round(max(active, routed / block_m)) + shared, portable)


def fused_moe_reference(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    def project(x: Tensor, weights: ExpertWeights, expert: int, gate: Activation | None) -> Tensor:
        rows = slice(expert * weights.rows, (expert + 1) * weights.rows)
        matrix, bias = weights.matrix.select(rows), None if weights.bias is None else weights.bias[rows]
        if not isinstance(matrix, Fp8Matrix):
            return quantized_linear(x, matrix, bias, gate)
        out = fp8_linear(quantize(x, DYNAMIC), matrix, bias, x.dtype)
        return out if gate is None else activate(out, gate, gated=True)

    ids, weights = route_reference(logits, experts.routing)
    weighs_inputs = experts.routing.weighs_inputs
    results = x.new_empty(*ids.shape, x.shape[1])
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        inputs = (x[tokens] * weights[tokens, choices, None]).to(x.dtype) if weighs_inputs else x[tokens]
        inner = project(inputs, experts.up, expert, experts.gate)
        if not experts.gated:
            inner = activate(inner, experts.activation, gated=False)
        results[tokens, choices] = project(inner, experts.down, expert, None)
    return (results.float() if weighs_inputs else results * weights[:, :, None]).sum(1).to(x.dtype)
