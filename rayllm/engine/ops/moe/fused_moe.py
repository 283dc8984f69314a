"""A mixture of experts in four steps: route, dispatch, grouped GEMM, combine. No host waits for any."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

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

    def activate_ungated(self, x: Tensor) -> Tensor:
        """A gate is the GEMM's to apply."""
        return x if self.gated else activate(x, self.activation, gated=False)


class Dispatched(NamedTuple):
    inputs: Tensor  # a row for each of a token's choices, sorted by expert
    rows: Tensor  # int32 [tokens, choices], in `inputs`
    weights: Tensor  # float32 [tokens, choices]
    tiles: Tiles


def fused_moe(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    """logits is float32 [tokens, experts or more]. A token's results are summed in the order of its choices."""
    if not uses_kernels(x) or not len(x):
        return fused_moe_reference(x, logits, experts)
    if isinstance(experts.up.matrix, Fp8Matrix):
        # Where dispatch only copies, a token is quantized once.
        is_copied = not experts.routing.weighs_inputs
        routed = dispatch(quantize(x, DYNAMIC).view(x.dtype) if is_copied else x, logits, experts)
        inputs = routed.inputs.view(torch.uint8) if is_copied else quantize(routed.inputs, DYNAMIC)
        inner = grouped_fp8_linear(inputs, experts.up, routed.tiles, True, x.dtype)
        inner = activate(inner, experts.activation, experts.gated, DYNAMIC)
        return combine(grouped_fp8_linear(inner, experts.down, routed.tiles, False, x.dtype), routed)
    routed = dispatch(x, logits, experts)
    inner = experts.activate_ungated(grouped_linear(routed.inputs, experts.up, experts.gate, routed.tiles, first=True))
    return combine(grouped_linear(inner, experts.down, None, routed.tiles, first=False), routed)


def dispatch(x: Tensor, logits: Tensor, experts: Experts) -> Dispatched:
    routing, tiles = experts.routing, empty_tiles(x, experts)
    rows = x.new_empty(len(x), routing.top_k + routing.shared, dtype=torch.int32)
    inputs, weights = x.new_empty(rows.numel(), x.shape[1]), torch.empty_like(rows, dtype=torch.float32)
    kernels().dispatch(inputs, rows, weights, tiles.entries, x, logits, tiles.block_m, *vars(routing).values())
    return Dispatched(inputs, rows, weights, tiles)


def combine(results: Tensor, routed: Dispatched) -> Tensor:
    out = results.new_empty(len(routed.rows), results.shape[1])
    kernels().combine(out, results, routed.rows, routed.weights)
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
    return Tiles(entries, block_m, tokens, round(max(active, routed / block_m)) + shared, portable)


def expert_linear(weights: ExpertWeights, expert: int, x: Tensor, gate: Activation | None = None) -> Tensor:
    rows = slice(expert * weights.rows, (expert + 1) * weights.rows)
    matrix, bias = weights.matrix.select(rows), None if weights.bias is None else weights.bias[rows]
    if not isinstance(matrix, Fp8Matrix):
        return quantized_linear(x, matrix, bias, gate)
    out = fp8_linear(quantize(x, DYNAMIC), matrix, bias, x.dtype)
    return out if gate is None else activate(out, gate, gated=True)


def fused_moe_reference(x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
    def run(expert: int, tokens: Tensor, inputs: Tensor) -> Tensor:
        inner = experts.activate_ungated(expert_linear(experts.up, expert, inputs, experts.gate))
        return expert_linear(experts.down, expert, inner)

    return mix_reference(x, logits, experts.routing, run)


def mix_reference(x: Tensor, logits: Tensor, routing: Routing, run: Callable[[int, Tensor, Tensor], Tensor]) -> Tensor:
    """`run` takes an expert, the indices of its tokens, and their inputs."""
    ids, weights = route_reference(logits, routing)
    results = x.new_empty(*ids.shape, x.shape[1])
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        inputs = (x[tokens] * weights[tokens, choices, None]).to(x.dtype) if routing.weighs_inputs else x[tokens]
        results[tokens, choices] = run(expert, tokens, inputs)
    return (results.float() if routing.weighs_inputs else results * weights[:, :, None]).sum(1).to(x.dtype)
