"""Builds one rank's share of a mixture of experts, however the checkpoint keeps them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rayllm.engine.layers.feed_forward import MoE, Router, SideMoE
from rayllm.engine.models.builders.feed_forward import feed_forward, select_neurons, stored_mlp
from rayllm.engine.models.builders.weight_loader import StoredLinear, WeightLoader, whole
from rayllm.engine.models.lora.experts import expert_module, router_module
from rayllm.engine.models.lora.targets import ModuleSlice
from rayllm.engine.models.specs import ExpertStyle
from rayllm.engine.ops.gemm.dequantize import QuantizedMatrix
from rayllm.engine.ops.gemm.fp8_linear import Fp8Matrix
from rayllm.engine.ops.moe.adapted_moe import ExpertLoRA
from rayllm.engine.ops.moe.fused_moe import Experts
from rayllm.engine.ops.moe.grouped_gemm import ExpertWeights
from rayllm.engine.ops.moe.route import Routing
from rayllm.engine.weights.quantized import fp8
from rayllm.engine.weights.weight import pack_chunk_major, suits_chunk_major
from rayllm.errors import SetupError

StoredExpert = tuple[list[StoredLinear], StoredLinear]  # as `stored_mlp` gives it


def build_moe(loader: WeightLoader, prefix: str, style: ExpertStyle) -> MoE:
    model, share = loader.shard.model, loader.shard.share(style.size)
    # transformers 5 can save any family's experts stacked, and then calls the block `mlp`.
    block = prefix + (
        "mlp." if f"{prefix}mlp.experts.gate_up_proj" in loader.inventory else style.block and f"{style.block}."
    )
    experts = [(expert, share) for expert in stored_experts(loader, f"{block}experts", style)]
    shared = None
    if style.shared_size:
        spellings = style.shared.split("|")
        module = next((name for name in spellings if loader.inventory.has_module(block + name)), spellings[0])
        names = [f"{block}{module}.{name}" for name in style.shared_matrices or style.matrices]
        stored = stored_mlp(loader, names, style.shared_size)
        if joins_experts(loader, style, stored, experts[0][0]):
            starts = range(0, style.shared_size, style.size)
            experts += [(stored, range(start + share.start, start + share.stop)) for start in starts]
        else:
            shared = feed_forward(loader, *stored)
    gated_shared = bool(style.shared_size and style.shared_gate)

    def vector(spellings: str | None) -> Tensor | None:
        name = spellings and loader.spelling(block, spellings)
        return loader.copier.place([loader.inventory.take(name, style.count)], torch.float32) if name else None

    routing = Routing(
        *(
            style.count,
            style.top_k,
            style.sigmoid,
            style.renormalized,
            float(style.scale),
            style.groups,
            style.top_groups,
        ),
        correction_bias=vector(style.correction_bias),
        expert_scales=vector(style.expert_scales),
        shared=len(experts) - style.count,
        gated_shared=gated_shared and not shared,
        weighs_inputs=style.weighs_inputs,
    )
    ups = [
        piece
        for (firsts, second), neurons in experts
        for piece in select_neurons(firsts, second.share.shape[1], neurons, style.interleaved)
    ]
    downs = [second.select_inputs(neurons, keeps_bias=share.start == 0) for (_, second), neurons in experts]
    up, down = stack_experts(loader, [ups, downs], len(experts))
    latent = None
    if style.latent_size:
        sizes = style.latent_size, model.hidden_size
        inward = loader.replicated(f"{block}fc1_latent_proj", sizes[0], sizes[1], model.mlp_bias)
        latent = inward, loader.replicated(f"{block}fc2_latent_proj", sizes[1], sizes[0], model.mlp_bias)
    routed = Experts(routing, up, down, model.activation, model.gated)
    moe = MoE(build_router(loader, block, style), routed, loader.shard.ranks.tensor, shared, gated_shared, latent)
    if gated_shared:  # LoRA's kernels write eight outputs at a time
        gate = ModuleSlice(f"{block}{style.shared_gate}", (1, model.hidden_size), range(8), range(model.hidden_size))
        moe = replace(moe, gate_lora=loader.lora_targets.add([gate]))
    settings = loader.lora_targets.settings
    return with_lora(moe, loader, prefix, style) if settings.enable_lora and settings.enable_expert_lora else moe


def with_lora(moe: MoE, loader: WeightLoader, prefix: str, style: ExpertStyle) -> MoE:
    model, neurons, targets = loader.shard.model, loader.shard.share(style.size), loader.lora_targets
    size, inputs = style.size, style.latent_size or model.hidden_size
    ups = [
        [
            ModuleSlice(expert_module(prefix, expert, role), (size, inputs), neurons, range(inputs))
            for role in (("gate", "up") if model.gated else ("up",))
        ]
        for expert in range(style.count)
    ]
    downs = [
        [ModuleSlice(expert_module(prefix, expert, "down"), (inputs, size), range(inputs), neurons)]
        for expert in range(style.count)
    ]
    outputs, hidden = moe.router.weight.shape
    router = ModuleSlice(router_module(prefix), (style.count, hidden), range(outputs), range(hidden))
    lora = ExpertLoRA(targets.add_group(ups), targets.add_group(downs))
    return replace(moe, router=replace(moe.router, lora=targets.add([router])), lora=lora)


def stack_experts(loader: WeightLoader, projections: list[list[StoredLinear]], count: int) -> list[ExpertWeights]:
    """The projections share one list of tiles, so both take the same family of kernels."""
    lazy: list[list[Any]] = [[piece.weight for piece in pieces] for pieces in projections]
    matrices: list[Fp8Matrix | QuantizedMatrix]
    if all(fp8.stays_in_fp8(weights, loader.copier, count) for weights in lazy):
        matrices = [Fp8Matrix.of(*fp8.read(weights, loader.copier)) for weights in lazy]
    elif all(suits_chunk_major(weights, loader.copier, count) for weights in lazy):
        matrices = [pack_chunk_major(weights, loader.copier) for weights in lazy]
    else:
        return [ExpertWeights(*loader.pack(pieces), count) for pieces in projections]
    return [ExpertWeights(one, loader.bias(pieces), count) for one, pieces in zip(matrices, projections, strict=True)]


def joins_experts(loader: WeightLoader, style: ExpertStyle, shared: StoredExpert, routed: StoredExpert) -> bool:
    """As a few more experts, a shared one costs no launch of its own. Adapters need it as a projection."""
    formats = {piece.weight.kind for firsts, second in (shared, routed) for piece in (*firsts, second)}
    is_alike = len(formats) == 1 and style.shared_size % style.size == 0 and not style.latent_size
    return (
        is_alike
        and keeps_groups_whole(shared[1], style.size)
        and not loader.lora_targets.settings.enable_lora
        and style.top_k + style.shared_size // style.size <= 32
    )


def keeps_groups_whole(stored: StoredLinear, inputs: int) -> bool:
    """Whether it can be cut after every so many inputs."""
    try:
        stored.weight.select_inputs(range(inputs))
    except SetupError:
        return False
    return True


def build_router(loader: WeightLoader, block: str, style: ExpertStyle) -> Router:
    hidden, take = loader.shard.model.hidden_size, loader.inventory.take
    name = loader.spelling(block, style.router)
    rows = [take(f"{name}.weight", style.count, hidden)]
    if style.shared_size and style.shared_gate:
        rows.append(take(f"{block}{style.shared_gate}.weight", 1, hidden))
    padding = -sum(map(len, rows)) % 8
    bias = loader.copier.place([take(f"{name}.bias", style.count), torch.zeros(padding)]) if style.bias else None
    return Router(loader.copier.place([*rows, torch.zeros(padding, hidden)]), bias)


def stored_experts(loader: WeightLoader, module: str, style: ExpertStyle) -> list[StoredExpert]:
    """A checkpoint keeps its experts apart, or stacked in one of two ways."""
    model, inventory, count, size = loader.shard.model, loader.inventory, style.count, style.size
    inputs = style.latent_size or model.hidden_size
    if style.stacked and f"{module}.gate_up_proj" not in inventory:
        stacks = [inventory.take(f"{module}.{name}", count * size, inputs).chunk(count) for name in style.matrices]
        matrices = [[gate, up, down.T] for gate, up, down in zip(*stacks, strict=True)]
        pieces = [[whole(module, loader.ordinary(module, m), (len(m), m.shape[1])) for m in own] for own in matrices]
        return [(own[:2], own[2]) for own in pieces]
    names = f"{module}.{'gate_up_proj' if model.gated else 'up_proj'}", f"{module}.down_proj"
    if names[0] not in inventory and not style.interleaved:
        apart = ([f"{module}.{index}.{name}" for name in style.matrices] for index in range(count))
        return [stored_mlp(loader, own, size, inputs) for own in apart]
    shapes = ((1 + model.gated) * size, inputs), (inputs, size)
    # Some families store them transposed. At most one of the two is square.
    transposed = any(inventory.stored_shape(n) not in (None, (count, *s)) for n, s in zip(names, shapes, strict=True))

    def unstack(name: str, shape: tuple[int, int]) -> list[StoredLinear]:
        weights = loader.quantization.read_stack(inventory, name, count, shape, transposed)
        if weights is None:
            stack = inventory.take(name, count, *shape[::-1]).mT if transposed else inventory.take(name, count, *shape)
            weights = [loader.ordinary(name, matrix) for matrix in stack]
        biases = inventory.take(f"{name}_bias", count, shape[0]) if style.bias else [None] * count
        return [whole(name, weight, shape, bias) for weight, bias in zip(weights, biases, strict=True)]

    return [([first], second) for first, second in zip(*map(unstack, names, shapes), strict=True)]


def build_side_moe(loader: WeightLoader, prefix: str, style: ExpertStyle) -> SideMoE:
    hidden = loader.shard.model.hidden_size
    input_norm = loader.norm(f"{prefix}pre_feedforward_layernorm_2")
    scale = loader.inventory.take(f"{prefix}router.scale", hidden).float() * hidden**-0.5
    out_norms = (
        loader.norm(f"{prefix}post_feedforward_layernorm_1"),
        loader.norm(f"{prefix}post_feedforward_layernorm_2"),
    )
    router_norm = replace(input_norm, weight=loader.copier.place([scale]))
    return SideMoE(router_norm, input_norm, build_moe(loader, prefix, style), out_norms)
