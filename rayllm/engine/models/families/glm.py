"""GLM, as transformers has it and as the remote code of ChatGLM 2 and 3 does."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama
from rayllm.engine.models.positions import read_rope


def glm(config: Config) -> Architecture:
    config = config.with_defaults(partial_rotary_factor=0.5, attention_bias=True, rms_norm_eps=1.5625e-07)
    model = llama(config.with_defaults(head_dim=128))
    rope = read_rope(config, model.head_size, interleaved=True)
    return replace(model, attention_out_bias=False, rope=rope, names=Names(up=("mlp.gate_up_proj",)))


def glm4(config: Config) -> Architecture:
    model = glm(config)
    names = replace(model.names, attention_out_norm="post_self_attn_layernorm", mlp_out_norm="post_mlp_layernorm")
    return replace(model, names=names)


def chatglm(config: Config) -> Architecture:
    config.require(rmsnorm=True, post_layer_norm=True, apply_residual_connection_post_layernorm=False)
    config.require(pre_seq_len=None, quantization_bit=0, position_encoding_2d=False)
    ratio = config.get("rope_ratio", 1)
    bias = config.get("add_bias_linear", False)
    # The ratio multiplies the base, except in ChatGLM2-32K, where it is 16 and divides the positions.
    rope = {"rope_type": "linear", "factor": ratio} if ratio == 16 else {"rope_theta": 10000 * ratio}
    grouped = config.get("multi_query_attention", False)
    renamed = config.with_values(
        num_hidden_layers=config["num_layers"],
        vocab_size=config["padded_vocab_size"],
        intermediate_size=config["ffn_hidden_size"],
        head_dim=config["kv_channels"],
        num_key_value_heads=config["multi_query_group_num"] if grouped else None,
        rms_norm_eps=config.get("layernorm_epsilon", 1e-5),
        attention_bias=bias or config.get("add_qkv_bias", False),
        mlp_bias=bias,
        rope_parameters=rope,
    )
    model = glm(renamed)
    names = Names(
        base="transformer.",
        embedding="embedding.word_embeddings",
        final_norm="encoder.final_layernorm",
        head="output_layer",
        layers="encoder.layers",
        qkv=("self_attention.query_key_value",),
        attention_out="self_attention.dense",
        up=("mlp.dense_h_to_4h",),
        down="mlp.dense_4h_to_h",
    )
    return replace(model, attention_out_bias=bias, names=names, quirks=replace(model.quirks, qkv_by_group=not grouped))
