"""Adds ERNIE 4.5's dense models from outside rayllm. The package that holds this file declares:

[project.entry-points."rayllm.families"]
Ernie4_5ForCausalLM = "family:ernie"
"""

from dataclasses import replace

from rayllm.families import Architecture, Config, llama, read_rope


def ernie(config: Config) -> Architecture:
    # Start from Llama, with this family's defaults for the keys that a config may leave out.
    config = config.with_defaults(rope_theta=500_000, rms_norm_eps=1e-5, tie_word_embeddings=True, head_dim=128)
    model, bias = llama(config), config.get("use_bias", False)
    # Then say what differs. `Names` would rename tensors, and `config.require` would refuse a setting.
    return replace(
        model,
        qkv_bias=bias,
        attention_out_bias=bias,
        mlp_bias=bias,
        rope=read_rope(config, model.head_size, interleaved=True),
    )
