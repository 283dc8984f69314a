"""GPT-NeoX, and the families that likewise turn part of each head and run both branches side by side."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names, Quirks, Wiring, layer_norm
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama, read_windows
from rayllm.engine.models.positions import read_rope


def gpt_neox(config: Config) -> Architecture:
    config = config.with_defaults(
        rope_theta=config.get("rotary_emb_base"),
        partial_rotary_factor=config.get("rotary_pct", 0.25),
        attention_bias=True,
        hidden_act="gelu",
    )
    return replace(
        llama(config),
        norm=layer_norm(config.get("layer_norm_eps", 1e-5)),
        wiring=Wiring.PARALLEL if config.get("use_parallel_residual", True) else Wiring.SEQUENTIAL,
        gated=False,
        mlp_bias=True,
        names=Names(
            base="gpt_neox.",
            embedding="embed_in",
            final_norm="final_layer_norm",
            head="embed_out",
            qkv=("attention.query_key_value",),
            attention_out="attention.dense",
            up=("mlp.dense_h_to_4h",),
            down="mlp.dense_4h_to_h",
        ),
        quirks=Quirks(qkv_by_group=True),
    )


def phi(config: Config) -> Architecture:
    config.require(qk_layernorm=False)
    config = config.with_defaults(partial_rotary_factor=0.5, attention_bias=True, mlp_bias=True, hidden_act="gelu_new")
    names = Names(
        final_norm="final_layernorm",
        attention_out="self_attn.dense",
        mlp_norm=None,
        up=("mlp.fc1",),
        down="mlp.fc2",
    )
    norm = layer_norm(config.get("layer_norm_eps", 1e-5))
    return replace(llama(config), norm=norm, wiring=Wiring.PARALLEL, gated=False, head_bias=True, names=names)


def stablelm(config: Config) -> Architecture:
    parallel = config.get("use_parallel_residual", False)
    head_norms = "self_attn.q_layernorm.norms.{}", "self_attn.k_layernorm.norms.{}"
    return replace(
        llama(config.with_defaults(partial_rotary_factor=0.25)),
        norm=layer_norm(config.get("layer_norm_eps", 1e-5)),
        wiring=Wiring.PARALLEL if parallel else Wiring.SEQUENTIAL,
        qkv_bias=config.get("use_qkv_bias", False),
        names=Names(
            head_norms=head_norms if config.get("qk_layernorm") else None,
            mlp_norm=None if parallel else Names.mlp_norm,
        ),
    )


def cohere(config: Config) -> Architecture:
    config = config.with_defaults(rope_theta=5e5, tie_word_embeddings=True)
    model = llama(config)
    head_norms = ("self_attn.q_norm", "self_attn.k_norm")
    return replace(
        model,
        norm=layer_norm(config.get("layer_norm_eps", 1e-5), bias=False),
        wiring=Wiring.PARALLEL,
        rope=read_rope(config, model.head_size, interleaved=True),
        logit_scale=config.get("logit_scale", 0.0625),
        names=Names(mlp_norm=None, head_norms=head_norms if config.get("use_qk_norm") else None),
        quirks=Quirks(head_norm_per_head=True),
    )


def cohere2(config: Config) -> Architecture:
    """Only the layers with a window have positions."""
    model = cohere(config.with_defaults(rope_theta=1e4))
    period = config.get("sliding_window_pattern", 4)
    windows = read_windows(config.with_defaults(sliding_window=4096), lambda layer: (layer + 1) % period > 0)
    return replace(model, rope=None, window_rope=model.rope, windows=windows)
