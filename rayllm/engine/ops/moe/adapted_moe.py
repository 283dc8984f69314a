"""A mixture of experts with LoRA on each. To LoRA's kernels, every pair of an adapter and an expert is a slot."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels, uses_kernels
from rayllm.engine.ops.elementwise.activation import Activation, activate
from rayllm.engine.ops.elementwise.fp8 import DYNAMIC, quantize
from rayllm.engine.ops.gemm.fp8_linear import Fp8Matrix, fp8_linear
from rayllm.engine.ops.gemm.lora import LoRAWeights, lora_linear
from rayllm.engine.ops.gemm.quantized import quantized_linear
from rayllm.engine.ops.moe.fused_moe import Experts, empty_tiles
from rayllm.engine.ops.moe.grouped_gemm import ExpertWeights, Tiles, grouped_fp8_linear, grouped_linear
from rayllm.engine.ops.moe.route import route_reference


@dataclass(frozen=True)
class ExpertLoRA:
    """Slot `adapter * experts + expert` of each."""

    up: LoRAWeights
    down: LoRAWeights


def adapted_moe(x: Tensor, logits: Tensor, experts: Experts, lora: ExpertLoRA, adapters: Tensor) -> Tensor:
    """As `fused_moe`, whose bits a token without an adapter gets."""
    if not uses_kernels(x) or not len(x):
        return adapted_moe_reference(x, logits, experts, lora, adapters)
    routing, tiles = experts.routing, empty_tiles(x, experts)
    rows = x.new_empty(len(x), routing.top_k + routing.shared, dtype=torch.int32)
    weights = torch.empty_like(rows, dtype=torch.float32)
    inputs = x.new_empty(rows.numel(), x.shape[1])
    kernels().dispatch(inputs, rows, weights, tiles.entries, x, logits, tiles.block_m, *vars(routing).values())
    row_adapters, row_experts = describe_rows(rows, tiles, adapters)

    def project(x: Tensor, matrices: ExpertWeights, lora: LoRAWeights, gate: Activation | None) -> Tensor:
        # Shrink reads x without waiting. These kernels have no PDL, so that they begin only once x is whole.
        slots = slots_of(row_adapters, row_experts, matrices.count)
        return lora_linear(x, partial(multiply_sorted, matrices, tiles), lora, slots, gate)

    inner = project(inputs, experts.up, lora.up, experts.gate)
    if not experts.gated:
        inner = activate(inner, experts.activation, gated=False)
    out = torch.empty_like(x)
    kernels().combine(out, project(inner, experts.down, lora.down, None), rows, weights)
    return out


def describe_rows(rows: Tensor, tiles: Tiles, adapters: Tensor) -> tuple[Tensor, Tensor]:
    """The adapter and the expert of each sorted row. The tiles are in the order of their rows."""
    row_adapters = adapters.new_empty(rows.numel())
    row_adapters.scatter_(0, rows.flatten().long(), adapters[:, None].expand(rows.shape).flatten())
    tile_experts, _, counts, _ = tiles.entries.T
    tile = torch.searchsorted(counts.cumsum(0), torch.arange(rows.numel(), device=rows.device), right=True)
    return row_adapters, tile_experts[tile]


def slots_of(adapters: Tensor, experts: Tensor | int, count: int) -> Tensor:
    """A negative adapter gives -1."""
    return (adapters * count + experts).clamp_(min=-1)


def multiply_sorted(matrices: ExpertWeights, tiles: Tiles, x: Tensor) -> Tensor:
    if isinstance(matrices.matrix, Fp8Matrix):
        return grouped_fp8_linear(quantize(x, DYNAMIC), matrices, tiles, True, x.dtype)
    return grouped_linear(x, matrices, None, tiles, first=True)


def multiply_by_one(matrices: ExpertWeights, expert: int, x: Tensor) -> Tensor:
    rows = slice(expert * matrices.rows, (expert + 1) * matrices.rows)
    matrix, bias = matrices.matrix.select(rows), None if matrices.bias is None else matrices.bias[rows]
    if isinstance(matrix, Fp8Matrix):
        return fp8_linear(quantize(x, DYNAMIC), matrix, bias, x.dtype)
    return quantized_linear(x, matrix, bias, None)


def adapted_moe_reference(x: Tensor, logits: Tensor, experts: Experts, lora: ExpertLoRA, adapters: Tensor) -> Tensor:
    ids, weights = route_reference(logits, experts.routing)
    weighs_inputs = experts.routing.weighs_inputs
    results = x.new_empty(*ids.shape, x.shape[1])
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        slots = slots_of(adapters[tokens], expert, experts.up.count)
        inputs = (x[tokens] * weights[tokens, choices, None]).to(x.dtype) if weighs_inputs else x[tokens]
        inner = lora_linear(inputs, partial(multiply_by_one, experts.up, expert), lora.up, slots, experts.gate)
        if not experts.gated:
            inner = activate(inner, experts.activation, gated=False)
        results[tokens, choices] = lora_linear(inner, partial(multiply_by_one, experts.down, expert), lora.down, slots)
    return (results.float() if weighs_inputs else results * weights[:, :, None]).sum(1).to(x.dtype)
