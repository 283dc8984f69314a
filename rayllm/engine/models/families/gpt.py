"""The families with GPT-2's config keys and tensor names."""

from rayllm.engine.models.architecture import Architecture, Names, Quirks, layer_norm
from rayllm.engine.models.config import Config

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
