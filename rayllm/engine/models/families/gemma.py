"""The generations of Gemma."""

import math
from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama, read_windows
from rayllm.engine.models.positions import read_rope
from rayllm.engine.models.specs import AttentionSpec, ExpertStyle, LayerSpec, MlpSpec

NAMES = Names(
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)
NORMED_HEADS = replace(NAMES, head_norms=("self_attn.q_norm", "self_attn.k_norm"))
GEMMA4_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def gemma(config: Config) -> Architecture:
    config.require(use_bidirectional_attention=False)
    # The first configs say "gelu", but those models were trained with its tanh form.
    activation = config.get("hidden_activation", config.get("hidden_act", "gelu"))
    config = config.with_values(hidden_act="gelu_pytorch_tanh" if activation == "gelu" else activation)
    model = llama(config.with_defaults(head_dim=256, tie_word_embeddings=True))
    return replace(model, norm=replace(model.norm, weight_offset=1.0), embedding_scale=math.sqrt(model.hidden_size))


def gemma2(config: Config) -> Architecture:
    config = config.with_defaults(sliding_window=4096, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    period = config.get("sliding_window_pattern", 2)
    return replace(
        gemma(config),
        windows=read_windows(config, lambda layer: (layer + 1) % period > 0),
        score_scale=config.get("query_pre_attn_scalar", 256) ** -0.5,
        score_cap=config.get("attn_logit_softcapping", 0.0),
        logit_cap=config.get("final_logit_softcapping", 0.0),
        names=NAMES,
    )


def gemma3(config: Config) -> Architecture:
    config = config.with_defaults(num_attention_heads=8, num_key_value_heads=4, sliding_window_pattern=6)
    config = config.with_defaults(attn_logit_softcapping=None, final_logit_softcapping=None)
    config.require(attn_logit_softcapping=None)
    ropes = config.section("rope_parameters")
    whole = config.with_values(rope_parameters=ropes.get("full_attention")).with_defaults(rope_theta=1e6)
    local = {"rope_parameters": ropes.get("sliding_attention"), "rope_theta": config.get("rope_local_base_freq")}
    model = gemma2(whole)
    return replace(
        model,
        window_rope=read_rope(config.with_values(rope_scaling=None, **local), model.head_size),
        names=NORMED_HEADS,
    )


def gemma4(config: Config) -> Architecture:
    config = config.with_defaults(
        head_dim=256, sliding_window=512, tie_word_embeddings=True, hidden_size_per_layer_input=256
    )
    config.choose("use_bidirectional_attention", dict.fromkeys([None, "vision"]), None)
    activation = config.get("hidden_activation", "gelu_pytorch_tanh")
    model = llama(config.with_values(hidden_act=activation, rope_parameters=None, mlp_bias=False))
    if config["hidden_size_per_layer_input"]:
        config.require(vocab_size_per_layer_input=model.vocab_size)
    windows = (*read_windows(config, lambda layer: (layer + 1) % 6 > 0)[:-1], 0)
    wide = full_attention_sizes(config, windows)
    ropes = config.with_defaults(rope_parameters=GEMMA4_ROPES).section("rope_parameters")
    first_shared = model.layers - config.get("num_kv_shared_layers", 0)
    experts = None
    if config.get("enable_moe_block"):
        sizes = config["num_experts"], config["top_k_experts"], config["moe_intermediate_size"]
        experts = ExpertStyle(
            *sizes, renormalized=True, block="", router="router.proj", expert_scales="router.per_expert_scale"
        )

    def vary(index: int, attention: AttentionSpec, mlp: MlpSpec | ExpertStyle) -> LayerSpec:
        attention = replace(attention, value_norm=True)
        if not attention.window:
            size, shares_projection = wide["head_dim"], config.get("attention_k_eq_v", False)
            attention = replace(attention, head_size=size, value_size=size, keys_are_values=shares_projection)
            attention = replace(attention, kv_heads=wide.get("num_key_value_heads", model.kv_heads))
        if index >= first_shared:
            source = max(layer for layer in range(first_shared) if windows[layer] == attention.window)
            attention = replace(attention, kv_source=source)
            mlp = MlpSpec(mlp.size * (2 if config.get("use_double_wide_mlp") else 1))
        return LayerSpec(attention, mlp, experts)

    return replace(
        model,
        windows=windows,
        rope=read_rope(config.with_values(rope_parameters=ropes["full_attention"]), wide["head_dim"]),
        window_rope=read_rope(config.with_values(rope_parameters=ropes.get("sliding_attention")), model.head_size),
        score_scale=1.0,
        embedding_scale=math.sqrt(model.hidden_size),
        per_layer_size=config["hidden_size_per_layer_input"],
        logit_cap=config.get("final_logit_softcapping", 0.0),
        names=replace(NORMED_HEADS, stream_scale="layer_scalar"),
        vary=vary,
    )


def full_attention_sizes(config: Config, windows: tuple[int, ...]) -> Config:
    """Published configs have two keys for these, and transformers saves them for each layer."""
    if config.get("per_layer_config") is None:
        kv_heads = config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
        return Config({"head_dim": config.get("global_head_dim", 512), "num_key_value_heads": kv_heads}, 0)
    by_layer = {int(layer): own for layer, own in config["per_layer_config"].items() if own}
    sizes = by_layer.get(len(windows) - 1, {})
    expected = {layer: sizes for layer, window in enumerate(windows) if sizes and not window}
    if by_layer != expected or sizes.keys() - {"head_dim", "num_key_value_heads"}:
        raise config.refusal(
            "per_layer_config", "It implements one head_dim and num_key_value_heads for all full layers."
        )
    return Config({"head_dim": config["head_dim"], **sizes}, 0)
