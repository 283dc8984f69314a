"""Nemotron-H, in which each layer is one of Mamba-2, attention without positions, an MLP, or experts."""

import math
from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names, Quirks
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama
from rayllm.engine.models.families.qwen_next import conv_width
from rayllm.engine.models.families.sigmoid_moe import sigmoid_experts
from rayllm.engine.models.specs import AttentionSpec, ExpertStyle, LayerSpec, Mamba2Spec, MixerSpec, MlpSpec

LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
OLD_KEYS = {"n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv", "use_conv_bias": "mamba_conv_bias"}
NAMES = Names(
    base="backbone.|model.",
    embedding="embeddings",
    final_norm="norm_f",
    attention_norm="norm",
    qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
    attention_out="mixer.o_proj",
    mlp_norm="norm",
    up=("mixer.up_proj",),
    down="mixer.down_proj",
)


def nemotron_h(config: Config) -> Architecture:
    config.require(mamba_hidden_act="silu", attention_bias=False)
    config = config.with_values(**{key: config[old] for key, old in OLD_KEYS.items() if config.get(old) is not None})
    key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    pattern = [LETTERS.get(kind, kind) for kind in config[key]]
    if not set(pattern) <= set(LETTERS.values()):
        raise config.refusal(key)
    renamed = {
        "hidden_act": config.get("mlp_hidden_act", "relu2"),
        "rms_norm_eps": config.get("layer_norm_epsilon", 1e-5),
    }
    model = llama(config.with_defaults(head_dim=128).with_values(num_hidden_layers=len(pattern), **renamed))
    # JSON has no infinity, so transformers writes it as {"__float__": "Infinity"}.
    limits = config.get("mamba_dt_limit", config.get("time_step_limit", (0.0, math.inf)))
    low, high = (float(limit["__float__"] if isinstance(limit, dict) else limit) for limit in limits)
    mamba = Mamba2Spec(
        key_heads=config.get("n_groups", 8),
        heads=config["mamba_num_heads"],
        key_size=config["ssm_state_size"],
        value_size=config["mamba_head_dim"],
        conv_width=conv_width(config, "conv_kernel"),
        bias=config.get("use_bias", False),
        conv_bias=config.get("use_conv_bias", True),
        dt_limit=(low, high),
    )
    experts = nemotron_experts(config) if "E" in pattern else None

    def vary(index: int, attention: AttentionSpec, mlp: MlpSpec | ExpertStyle) -> LayerSpec:
        mixers: dict[str, MixerSpec] = {"M": mamba, "*": attention}
        return LayerSpec(mixers.get(pattern[index]), {"-": mlp, "E": experts}.get(pattern[index]))

    return replace(model, rope=None, gated=False, names=NAMES, quirks=Quirks(ignored=("mtp",)), vary=vary)


def nemotron_experts(config: Config) -> ExpertStyle:
    config.require(mlp_bias=False)
    return replace(
        sigmoid_experts(config),
        block="mixer",
        matrices=("up_proj", "down_proj"),
        shared_size=config["moe_shared_expert_intermediate_size"],
        latent_size=config.get("moe_latent_size", 0),
    )
