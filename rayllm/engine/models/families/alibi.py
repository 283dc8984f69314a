"""BLOOM, Falcon and MPT, which can place their tokens by ALiBi."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names, Quirks, Wiring, layer_norm
from rayllm.engine.models.config import Config
from rayllm.engine.models.positions import alibi_slopes, read_rope
from rayllm.engine.ops.elementwise.activation import Activation

NAMES = Names(
    base="transformer.",
    embedding="word_embeddings",
    final_norm="ln_f",
    layers="h",
    qkv=("self_attention.query_key_value",),
    attention_out="self_attention.dense",
    up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
)


def bloom(config: Config) -> Architecture:
    config.require(apply_residual_connection_post_layernorm=False)
    hidden_size = config.first("hidden_size", "n_embed", "d_model")
    heads = config.first("n_head", "num_attention_heads", "n_heads")
    bias = config.get("bias", True)
    return Architecture(
        layers=config.first("n_layer", "num_hidden_layers", "n_layers"),
        hidden_size=hidden_size,
        vocab_size=config["vocab_size"],
        norm=layer_norm(config.get("layer_norm_epsilon", 1e-5)),
        heads=heads,
        kv_heads=heads,
        head_size=hidden_size // heads,
        qkv_bias=bias,
        attention_out_bias=bias,
        alibi_slopes=alibi_slopes(heads),
        mlp_size=config.get("ffn_hidden_size", 4 * hidden_size),
        activation=Activation.GELU_TANH,
        gated=False,
        mlp_bias=bias,
        tied_head=config.get("tie_word_embeddings", True),
        names=replace(NAMES, embedding_norm="word_embeddings_layernorm"),
        quirks=Quirks(qkv_by_group=True),
    )


def falcon(config: Config) -> Architecture:
    model = bloom(config.with_defaults(bias=False))
    alibi = config.get("alibi", False)
    is_new = config.get("new_decoder_architecture", bool(config.get("n_head_kv")))
    parallel = is_new or config.get("parallel_attn", True)
    names = replace(NAMES, mlp_norm=None) if parallel else NAMES
    if is_new:
        model = replace(model, kv_heads=config.get("num_kv_heads", config.get("n_head_kv", model.heads)))
    elif config.get("multi_query", True):
        model = replace(model, kv_heads=1)
    if parallel and config.get("num_ln_in_parallel_attn", 2 if is_new else 1) == 2:
        names = replace(NAMES, attention_norm="ln_attn", mlp_norm="ln_mlp")
    return replace(
        model,
        wiring=Wiring.PARALLEL if parallel else Wiring.SEQUENTIAL,
        rope=None if alibi else read_rope(config, model.head_size),
        # Falcon adds them before it scales the scores.
        alibi_slopes=tuple(slope * model.head_size**-0.5 for slope in model.alibi_slopes) if alibi else (),
        activation=config.activation("activation", "gelu"),
        names=names,
    )


def mpt(config: Config) -> Architecture:
    attention = config.section("attn_config")
    bias = not config.get("no_bias", True)
    attention.require(attn_type="multihead_attention", prefix_lm=False, qk_ln=False, qk_gn=False, rope=False)
    config.section("ffn_config").require(ffn_type="mptmlp", ffn_act_fn=None)
    config.choose("norm_type", dict.fromkeys(["layernorm", "low_precision_layernorm"]), "layernorm")
    model = bloom(config.with_values(bias=bias))
    alibi = attention.get("alibi", True)
    logit_scale = config.get("logit_scale", 1.0)
    return replace(
        model,
        norm=replace(model.norm, bias=bias),
        qkv_clip=attention.get("clip_qkv"),
        score_scale=attention.get("softmax_scale"),
        alibi_slopes=alibi_slopes(model.heads, attention.get("alibi_bias_max", 8)) if alibi else (),
        learned_positions=config["max_seq_len"],
        mlp_size=int(config.get("expansion_ratio", 4) * model.hidden_size),
        activation=Activation.GELU,
        logit_scale=model.hidden_size**-0.5 if logit_scale == "inv_sqrt_d_model" else logit_scale,
        names=Names(
            base="transformer.",
            embedding="wte",
            positions=None if alibi else "wpe",
            final_norm="norm_f",
            layers="blocks",
            attention_norm="norm_1",
            qkv=("attn.Wqkv",),
            attention_out="attn.out_proj",
            mlp_norm="norm_2",
            up=("ffn.up_proj",),
            down="ffn.down_proj",
        ),
        quirks=Quirks(),
    )
