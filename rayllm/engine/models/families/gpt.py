"""GPT-2, the families with its config keys, and OPT."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names, NormStyle, Quirks, Wiring, layer_norm
from rayllm.engine.models.config import Config
from rayllm.engine.models.positions import Rope, alibi_slopes, frequencies

GPT2_NAMES = Names(
    base="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
)


def gpt2(config: Config) -> Architecture:
    config.require(add_cross_attention=False, scale_attn_by_inverse_layer_idx=False)
    hidden_size, heads = config["n_embd"], config["n_head"]
    return Architecture(
        layers=config["n_layer"],
        hidden_size=hidden_size,
        vocab_size=config["vocab_size"],
        norm=layer_norm(config.get("layer_norm_epsilon", 1e-5)),
        heads=heads,
        kv_heads=heads,
        head_size=hidden_size // heads,
        qkv_bias=True,
        attention_out_bias=True,
        score_scale=None if config.get("scale_attn_weights", True) else 1.0,
        learned_positions=config["n_positions"],
        mlp_size=config.get("n_inner", 4 * hidden_size),
        activation=config.activation("activation_function", "gelu_new"),
        gated=False,
        mlp_bias=True,
        tied_head=config.get("tie_word_embeddings", True),
        names=GPT2_NAMES,
        quirks=Quirks(transposed=True),
    )


def gpt_bigcode(config: Config) -> Architecture:
    model = gpt2(config.with_defaults(activation_function="gelu_pytorch_tanh"))
    kv_heads = 1 if config.get("multi_query", True) else model.heads
    return replace(model, kv_heads=kv_heads, quirks=Quirks(qkv_by_group=True))


def gptj(config: Config) -> Architecture:
    config = config.with_defaults(tie_word_embeddings=False, rotary_dim=64)
    model = gpt2(config)
    return replace(
        model,
        wiring=Wiring.PARALLEL,
        qkv_bias=False,
        attention_out_bias=False,
        rope=Rope(frequencies(10000, config.get("rotary_dim", model.head_size)), interleaved=True),
        head_bias=True,
        names=replace(
            GPT2_NAMES,
            positions=None,
            qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
            attention_out="attn.out_proj",
            mlp_norm=None,
            up=("mlp.fc_in",),
            down="mlp.fc_out",
        ),
        quirks=Quirks(),
    )


def jais(config: Config) -> Architecture:
    config.require(alibi_scaling=None)
    gated = config.get("activation_function") == "swiglu"
    alibi = config.choose("position_embedding_type", {"learned": False, "alibi": True}, "learned")
    model = gpt2(config.with_values(activation_function="silu") if gated else config)
    by_size = config.get("scale_qk_dot_by_d") or config.get("mup_scale_qk_dot_by_d")
    mup_logit_scale = config.get("mup_output_alpha", 1.0) * config.get("mup_width_scale", 1.0)
    return replace(
        model,
        gated=gated,
        score_scale=model.score_scale or (1 / model.head_size if by_size else None),
        alibi_slopes=alibi_slopes(model.heads) if alibi else (),
        embedding_scale=config.get("embeddings_scale", config.get("mup_embeddings_scale", 1.0)),
        logit_scale=config.get("width_scale", mup_logit_scale),
        names=replace(
            GPT2_NAMES,
            positions=None if alibi else "wpe",
            up=("mlp.c_fc2", "mlp.c_fc") if gated else ("mlp.c_fc",),
        ),
    )


def opt(config: Config) -> Architecture:
    hidden_size = config["hidden_size"]
    heads = config["num_attention_heads"]
    bias = config.get("enable_bias", True)
    embedding_size = config.get("word_embed_proj_dim", hidden_size)
    norms_first = config.get("do_layer_norm_before", True)
    affine = config.get("layer_norm_elementwise_affine", True)
    return Architecture(
        layers=config["num_hidden_layers"],
        hidden_size=hidden_size,
        vocab_size=config["vocab_size"],
        norm=NormStyle(1e-5, centered=True, weight=affine, bias=affine),
        wiring=Wiring.SEQUENTIAL if norms_first else Wiring.POST_NORM,
        heads=heads,
        kv_heads=heads,
        head_size=hidden_size // heads,
        qkv_bias=bias,
        attention_out_bias=bias,
        learned_positions=config["max_position_embeddings"],
        mlp_size=config["ffn_dim"],
        activation=config.activation("activation_function", "relu"),
        gated=False,
        mlp_bias=bias,
        embedding_size=embedding_size,
        tied_head=config.get("tie_word_embeddings", True),
        names=Names(
            base="model.decoder.|decoder.",
            positions="embed_positions",
            projections=None if embedding_size == hidden_size else ("project_in", "project_out"),
            final_norm="final_layer_norm" if norms_first and not config.get("_remove_final_layer_norm") else None,
            attention_norm="self_attn_layer_norm",
            attention_out="self_attn.out_proj",
            mlp_norm="final_layer_norm",
            up=("fc1",),
            down="fc2",
        ),
        quirks=Quirks(skipped_positions=2),
    )
