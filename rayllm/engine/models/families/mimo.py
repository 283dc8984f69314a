"""MiMo-V2-Flash: short windows with sinks, and values that are narrower than keys."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Quirks
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama, read_windows
from rayllm.engine.models.families.sigmoid_moe import dense_layers, sigmoid_experts
from rayllm.engine.models.positions import read_rope
from rayllm.engine.models.specs import AttentionSpec, ExpertStyle, LayerSpec, MlpSpec


def mimo_v2_flash(config: Config) -> Architecture:
    config = config.with_defaults(
        head_dim=192, v_head_dim=128, partial_rotary_factor=0.334, attention_value_scale=0.707
    )
    config = config.with_defaults(rms_norm_eps=config.get("layernorm_epsilon", 1e-5), sliding_window=129)
    if config.get("sliding_window_size"):  # which leaves out the query's own position
        config = config.with_values(sliding_window=config["sliding_window_size"] + 1)
    model = llama(config.with_values(rope_parameters=None))
    config.require(swa_num_attention_heads=model.heads, swa_num_key_value_heads=2 * model.kv_heads, n_shared_experts=0)
    config.require(swa_head_dim=model.head_size, swa_v_head_dim=config["v_head_dim"])
    config.require(add_swa_attention_sink_bias=True, add_full_attention_sink_bias=False)
    pattern = config.get("hybrid_layer_pattern", [layer > 0 and (layer + 1) % 6 > 0 for layer in range(model.layers)])
    ropes = config.section("rope_parameters")
    full = config.with_defaults(rope_theta=5e6).with_values(rope_parameters=ropes.get("full_attention"))
    local = config.with_values(rope_theta=config.get("swa_rope_theta"), rope_parameters=ropes.get("sliding_attention"))

    def vary(index: int, attention: AttentionSpec, mlp: MlpSpec | ExpertStyle) -> LayerSpec:
        attention = replace(
            attention, value_size=config["v_head_dim"], value_scale=config.get("attention_value_scale", 1.0)
        )
        if attention.window:
            sinks = "self_attn.attention_sink_bias|self_attn.sinks"
            attention = replace(attention, kv_heads=2 * model.kv_heads, sinks=sinks)
        return LayerSpec(attention, mlp)

    return replace(
        model,
        attention_out_bias=False,
        windows=read_windows(config, lambda layer: bool(pattern[layer])),
        rope=read_rope(full, model.head_size),
        window_rope=read_rope(local, model.head_size),
        experts=sigmoid_experts(config, dense_layers(config, default=1)),
        quirks=Quirks(ignored=("mtp",)),
        vary=vary,
    )
