"""The generations of Qwen."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names, Quirks
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama, read_windows
from rayllm.engine.models.positions import rope_settings


def qwen1(config: Config) -> Architecture:
    """Its log-n attention and dynamic rope begin only past `seq_length`, which is the context here."""
    config.require(no_bias=True)
    renamed = {
        "intermediate_size": config["intermediate_size"] // 2,
        "rms_norm_eps": config.get("layer_norm_epsilon"),
        "head_dim": config.get("kv_channels"),
        "rope_theta": config.get("rotary_emb_base"),
        "partial_rotary_factor": config.get("rotary_pct"),
    }
    names = Names(
        base="transformer.",
        embedding="wte",
        final_norm="ln_f",
        layers="h",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        up=("mlp.w2", "mlp.w1"),
        down="mlp.c_proj",
    )
    return replace(llama(config.with_values(**renamed)), qkv_bias=True, names=names)


def qwen2(config: Config) -> Architecture:
    config.require(dual_chunk_attention_config=None)
    slides = config.get("use_sliding_window", False)
    first = config.get("max_window_layers", 28)
    windows = read_windows(config.with_defaults(sliding_window=4096), lambda layer: layer >= first) if slides else ()
    return replace(llama(config), qkv_bias=config.get("qkv_bias", True), windows=windows)


def qwen2_5_vl(config: Config) -> Architecture:
    if rope_settings(config).get("rope_type") == "mrope":  # the older name of plain rope on three axes
        config = config.with_values(rope_scaling=None)
    return replace(qwen2(config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)), quirks=Quirks(ignored=("visual",)))


def qwen3(config: Config) -> Architecture:
    model = qwen2(config.with_defaults(qkv_bias=config.get("attention_bias", False)))
    return replace(model, names=Names(head_norms=("self_attn.q_norm", "self_attn.k_norm")))


def qwen3_vl(config: Config) -> Architecture:
    """For text, the three axes of its rope are one."""
    return qwen3(config.with_defaults(rope_theta=5e5, head_dim=128).with_values(use_sliding_window=False))
