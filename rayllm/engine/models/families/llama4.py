"""Llama 4: chunked attention with rope, between full layers that have no positions."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama
from rayllm.engine.models.positions import QueryScaling, read_rope
from rayllm.engine.models.specs import AttentionSpec, ExpertStyle, HeadNorm, LayerSpec, MlpSpec

NAMES = Names(up=("feed_forward.gate_proj", "feed_forward.up_proj"), down="feed_forward.down_proj")


def llama4(config: Config) -> Architecture:
    config = config.with_defaults(rope_theta=5e5, rms_norm_eps=1e-5, head_dim=128, attention_chunk_size=8192)
    model = llama(config.with_values(intermediate_size=config["intermediate_size_mlp"]))
    layers, chunk = range(model.layers), config.get("attention_chunk_size", 0)
    period, step = config.get("no_rope_layer_interval", 4), config.get("interleave_moe_layer_step", 1)
    has_rope = config.get("no_rope_layers") or [(layer + 1) % period > 0 for layer in layers]  # so it is named
    is_chunked = [kind == "chunked_attention" for kind in config.get("layer_types", ())] or has_rope
    sparse = config.get("moe_layers", layers[step - 1 :: step])
    experts = ExpertStyle(
        *(config["num_local_experts"], config["num_experts_per_tok"], config["intermediate_size"]),
        renormalized=False,
        shared_size=config["intermediate_size"],
        shared_gate=None,
        plain_layers=tuple(layer for layer in layers if layer not in sparse),
        block="feed_forward",
        router="router",
        sigmoid=True,
        weighs_inputs=True,
    )
    head_norm = HeadNorm.WEIGHTLESS if config.get("use_qk_norm", True) else HeadNorm.NAMED
    scaling = QueryScaling(config.get("attn_scale", 0.1), config.get("floor_scale", 8192), shift=1)

    def vary(index: int, attention: AttentionSpec, mlp: MlpSpec | ExpertStyle) -> LayerSpec:
        if chunk and is_chunked[index]:
            attention = replace(attention, window=chunk, chunked=True)
        if has_rope[index]:
            return LayerSpec(replace(attention, head_norm=head_norm), mlp)
        is_tuned = config.get("attn_temperature_tuning", True)
        return LayerSpec(replace(attention, rope=None, query_scaling=scaling if is_tuned else None), mlp)

    rope = read_rope(config, model.head_size, interleaved=True)
    return replace(model, rope=rope, experts=experts, names=NAMES, vary=vary)
