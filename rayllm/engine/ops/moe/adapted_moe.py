"""A mixture of experts with LoRA on each. To LoRA's kernels, every pair of an adapter and an expert is a slot."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import uses_kernels
from rayllm.engine.ops.elementwise.activation import Activation
from rayllm.engine.ops.elementwise.fp8 import DYNAMIC, quantize
from rayllm.engine.ops.gemm.fp8_linear import Fp8Matrix
from rayllm.engine.ops.gemm.lora import LoRAWeights, lora_linear
from rayllm.engine.ops.moe.fused_moe import Experts, combine, dispatch, expert_linear, mix_reference
from rayllm.engine.ops.moe.grouped_gemm import ExpertWeights, Tiles, grouped_fp8_linear, grouped_linear


@dataclass(frozen=True)
class ExpertLoRA:
    """Slot `adapter * experts + expert` of each."""

    up: LoRAWeights
    down: LoRAWeights


def adapted_moe(x: Tensor, logits: Tensor, experts: Experts, lora: ExpertLoRA, adapters: Tensor) -> Tensor:
    """As `fused_moe`, whose bits a token without an adapter gets."""
    if not uses_kernels(x) or not len(x):
        return adapted_moe_reference(x, logits, experts, lora, adapters)
    routed = dispatch(x, logits, experts)
    row_adapters, row_experts = describe_rows(routed.rows, routed.tiles, adapters)

    def project(x: Tensor, matrices: ExpertWeights, lora: LoRAWeights, gate: Activation | None) -> Tensor:
        # Shrink reads x without waiting. These kernels have no PDL, so that they begin only once x is whole.
        slots = slots_of(row_adapters, row_experts, matrices.count)
        return lora_linear(x, partial(multiply_sorted, matrices, routed.tiles), lora, slots, gate)

    inner = experts.activate_ungated(project(routed.inputs, experts.up, lora.up, experts.gate))
    return combine(project(inner, experts.down, lora.down, None), routed)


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


def adapted_moe_reference(x: Tensor, logits: Tensor, experts: Experts, lora: ExpertLoRA, adapters: Tensor) -> Tensor:
    def run(expert: int, tokens: Tensor, inputs: Tensor) -> Tensor:
        slots = slots_of(adapters[tokens], expert, experts.up.count)
        inner = lora_linear(inputs, partial(expert_linear, experts.up, expert), lora.up, slots, experts.gate)
        return lora_linear(
            experts.activate_ungated(inner), partial(expert_linear, experts.down, expert), lora.down, slots
        )

    return mix_reference(x, logits, experts.routing, run)
