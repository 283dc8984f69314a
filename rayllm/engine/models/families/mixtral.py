"""Mixtures of experts with softmax routing: Mixtral, Qwen's and DBRX."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names, layer_norm
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama, read_windows
from rayllm.engine.models.families.qwen import qwen2, qwen3, qwen3_vl
from rayllm.engine.models.specs import ExpertStyle


def mixtral(config: Config) -> Architecture:
    model = llama(config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5))
    experts = ExpertStyle(
        count=config["num_local_experts"],
        top_k=config["num_experts_per_tok"],
        size=model.mlp_size,
        renormalized=True,
        block="block_sparse_moe",
        matrices=("w1", "w3", "w2"),
    )
    return replace(model, windows=read_windows(config), experts=experts)


def qwen2_moe(config: Config) -> Architecture:
    config.require(use_sliding_window=False)
    return replace(qwen2(config), experts=qwen_experts(config, config["shared_expert_intermediate_size"]))


def qwen3_moe(config: Config) -> Architecture:
    config.require(use_sliding_window=False)
    return replace(qwen3(config), experts=qwen_experts(config, shared_size=0))


def qwen3_vl_moe(config: Config) -> Architecture:
    model = qwen3_vl(config.with_defaults(head_dim=None))
    return replace(model, experts=qwen_experts(config.with_values(norm_topk_prob=True), shared_size=0))


def qwen_experts(config: Config, shared_size: int) -> ExpertStyle:
    step = config.get("decoder_sparse_step", 1)
    layers = range(config["num_hidden_layers"])
    return ExpertStyle(
        count=config.first("num_experts", "num_local_experts"),
        top_k=config["num_experts_per_tok"],
        size=config["moe_intermediate_size"],
        renormalized=config.get("norm_topk_prob", False),
        shared_size=shared_size,
        plain_layers=(*config.get("mlp_only_layers", ()), *(layer for layer in layers if (layer + 1) % step)),
    )


def dbrx(config: Config) -> Architecture:
    attention = config.section("attn_config")
    ffn = config.section("ffn_config")
    ffn = ffn.with_defaults(moe_normalize_expert_weights=1)
    renamed = config.with_values(
        num_hidden_layers=config["n_layers"],
        hidden_size=config["d_model"],
        num_attention_heads=config["n_heads"],
        num_key_value_heads=attention.get("kv_n_heads", 1),
        intermediate_size=ffn["ffn_hidden_size"],
        hidden_act=ffn.section("ffn_act_fn").get("name"),
    )
    if attention.get("rope_theta"):  # transformers overlooks it, and writes a default of its own beside it
        renamed = renamed.with_values(rope_parameters={"rope_theta": attention["rope_theta"]})
    experts = ExpertStyle(
        count=ffn["moe_num_experts"],
        top_k=ffn["moe_top_k"],
        size=ffn["ffn_hidden_size"],
        renormalized=ffn.choose("moe_normalize_expert_weights", {1: True, None: False}, None),
        block="ffn",
        router="router.layer",
        matrices=("mlp.w1", "mlp.v1", "mlp.w2"),
        stacked=True,
    )
    names = Names(
        base="transformer.",
        embedding="wte",
        final_norm="norm_f",
        layers="blocks",
        attention_norm="norm_attn_norm.norm_1",
        qkv=("norm_attn_norm.attn.Wqkv",),
        attention_out="norm_attn_norm.attn.out_proj",
        mlp_norm="norm_attn_norm.norm_2",
    )
    norm = layer_norm(1e-5, bias=False)
    clip = attention.get("clip_qkv")
    return replace(llama(renamed), norm=norm, qkv_clip=clip, experts=experts, names=names)
