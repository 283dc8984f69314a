"""Llama, and the families that differ from it in a few settings."""

from rayllm.engine.models.architecture import Architecture, NormStyle
from rayllm.engine.models.config import Config
from rayllm.engine.models.positions import read_rope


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
