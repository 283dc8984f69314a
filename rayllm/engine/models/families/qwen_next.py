"""Qwen3-Next and Qwen3.5, in which most layers are gated delta nets."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, MtpNames, Quirks
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.mixtral import qwen_experts
from rayllm.engine.models.families.qwen import qwen3
from rayllm.engine.models.specs import AttentionSpec, ExpertStyle, GatedDeltaNetSpec, LayerSpec, MlpSpec
from rayllm.engine.ops.recurrent.plan import CONV_WIDTH

MTP = MtpNames("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")


def qwen3_5(config: Config, by_key_head: bool = False) -> Architecture:
    config.require(attn_output_gate=True, hidden_act="silu")
    config = config.with_defaults(head_dim=256, partial_rotary_factor=0.25, linear_conv_kernel_dim=4)
    model = qwen3(config.with_values(use_sliding_window=False))
    period = config.get("full_attention_interval", 4)
    usual = ["linear_attention" if (layer + 1) % period else "full_attention" for layer in range(model.layers)]
    kinds = config.get("layer_types", usual)
    if not set(kinds) <= {"linear_attention", "full_attention"}:
        raise config.refusal("layer_types")
    delta_net = GatedDeltaNetSpec(
        key_heads=config["linear_num_key_heads"],
        heads=config["linear_num_value_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        conv_width=conv_width(config, "linear_conv_kernel_dim"),
        by_key_head=by_key_head,
    )

    def vary(index: int, attention: AttentionSpec, mlp: MlpSpec | ExpertStyle) -> LayerSpec:
        gated = replace(attention, output_gate=model.names.qkv[0])
        return LayerSpec(gated if kinds[index] == "full_attention" else delta_net, mlp)

    norm = replace(model.norm, weight_offset=1.0)
    return replace(model, norm=norm, mtp=MTP, quirks=Quirks(ignored=("mtp",)), vary=vary)


def qwen3_5_moe(config: Config) -> Architecture:
    config = config.with_values(norm_topk_prob=True, mlp_only_layers=None, decoder_sparse_step=None)
    experts = qwen_experts(config, config["shared_expert_intermediate_size"])
    return replace(qwen3_5(config.with_values(intermediate_size=experts.size)), experts=experts)


def qwen3_next(config: Config) -> Architecture:
    experts = qwen_experts(config.with_defaults(norm_topk_prob=True), config["shared_expert_intermediate_size"])
    return replace(qwen3_5(config, by_key_head=True), experts=experts)


def conv_width(config: Config, key: str) -> int:
    return config.choose(key, {width: width for width in range(1, CONV_WIDTH + 1)}, CONV_WIDTH)
