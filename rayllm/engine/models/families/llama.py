"""Llama, and the families that differ from it in a few settings."""

from collections.abc import Callable
from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names, NormStyle, layer_norm
from rayllm.engine.models.config import Config
from rayllm.engine.models.positions import QueryScaling, read_rope, rope_settings
from rayllm.engine.models.specs import LayerSpec


def llama(config: Config) -> Architecture:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim", config["hidden_size"] // heads)
    return Architecture(
        layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        vocab_size=config["vocab_size"],
        norm=NormStyle(config.get("rms_norm_eps", 1e-6)),
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_size=head_size,
        qkv_bias=config.get("attention_bias", False),
        attention_out_bias=config.get("attention_bias", False),
        rope=read_rope(config, head_size),
        mlp_size=config["intermediate_size"],
        activation=config.activation("hidden_act", "silu"),
        mlp_bias=config.get("mlp_bias", False),
        tied_head=config.get("tie_word_embeddings", False),
    )


def mistral(config: Config) -> Architecture:
    return replace(llama(config), windows=read_windows(config.with_defaults(sliding_window=4096)))


def ministral3(config: Config) -> Architecture:
    rope = rope_settings(config)
    scaling = QueryScaling(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    model = mistral(config.with_defaults(head_dim=128, rms_norm_eps=1e-5, sliding_window=None))
    return replace(model, vary=lambda _, attention, mlp: LayerSpec(replace(attention, query_scaling=scaling), mlp))


def read_windows(config: Config, slides: Callable[[int], bool] = lambda layer: True) -> tuple[int, ...]:
    """`slides` tells which layers have the window, for a config without `layer_types`."""
    layers = range(config["num_hidden_layers"])
    kinds = config.get("layer_types")
    if kinds and not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise config.refusal("layer_types")
    sliding = [kind == "sliding_attention" for kind in kinds] if kinds else map(slides, layers)
    return tuple(config.get("sliding_window", 0) * has_window for has_window in sliding)


def granite(config: Config) -> Architecture:
    return replace(
        llama(config),
        embedding_scale=config.get("embedding_multiplier", 1.0),
        branch_scale=config.get("residual_multiplier", 1.0),
        score_scale=config.get("attention_multiplier", 1.0),
        logit_scale=1 / config.get("logits_scaling", 1.0),
    )


def olmo(config: Config) -> Architecture:
    return replace(llama(config), norm=NormStyle(1e-5, centered=True, weight=False), qkv_clip=config.get("clip_qkv"))


def phi3(config: Config) -> Architecture:
    names = Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))
    return replace(llama(config.with_defaults(rms_norm_eps=1e-5)), windows=read_windows(config), names=names)


def starcoder2(config: Config) -> Architecture:
    bias = config.get("use_bias", True)
    config = config.with_defaults(hidden_act="gelu_pytorch_tanh", tie_word_embeddings=True)
    return replace(
        llama(config.with_defaults(attention_bias=bias, mlp_bias=bias)),
        norm=layer_norm(config.get("norm_epsilon", 1e-5)),
        windows=read_windows(config),
        gated=False,
        names=Names(up=("mlp.c_fc",), down="mlp.c_proj"),
    )
