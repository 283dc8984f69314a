"""DeepSeek V2 to V3.2, Kimi K2 and GLM-5: latent attention, which the last two generations make sparse."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama
from rayllm.engine.models.families.sigmoid_moe import dense_layers, mtp_names, sigmoid_experts, without_mtp
from rayllm.engine.models.positions import read_rope, rope_settings, yarn_mscale
from rayllm.engine.models.specs import AttentionSpec, ExpertStyle, IndexerSpec, LatentAttentionSpec, LayerSpec, MlpSpec

V3_DEFAULTS = {"n_shared_experts": 1, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}


def latent_attention(config: Config) -> LatentAttentionSpec:
    nope_size, rope_size, rope = config["qk_nope_head_dim"], config["qk_rope_head_dim"], rope_settings(config)
    is_scaled = rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim")
    mscale = yarn_mscale(rope["factor"], rope["mscale_all_dim"]) if is_scaled else 1
    return LatentAttentionSpec(
        heads=config["num_attention_heads"],
        query_rank=config.with_defaults(q_lora_rank=1536).get("q_lora_rank", 0),
        latent_size=config["kv_lora_rank"],
        nope_size=nope_size,
        rope_size=rope_size,
        value_size=config["v_head_dim"],
        scale=mscale**2 * (nope_size + rope_size) ** -0.5,
        bias=config.get("attention_bias", False),
        rope=read_rope(config, rope_size, interleaved=config.get("rope_interleave", True)),
    )


def with_latent_attention(config: Config, experts: ExpertStyle) -> Architecture:
    config.require(mlp_bias=False)
    mixer = latent_attention(config)
    model = replace(llama(config.with_values(head_dim=mixer.rope_size)), mtp=mtp_names(config))
    return replace(model, experts=experts, quirks=without_mtp(config), vary=lambda _, __, mlp: LayerSpec(mixer, mlp))


def deepseek_v2(config: Config) -> Architecture:
    config.require(scoring_func="softmax", norm_topk_prob=False)
    is_grouped = config.choose("topk_method", {"greedy": False, "group_limited_greedy": True}, "greedy")
    routed = config.with_defaults(n_shared_experts=2).with_values(scoring_func=None, topk_method=None)
    experts = sigmoid_experts(routed if is_grouped else routed.with_values(n_group=1), dense_layers(config, default=0))
    return with_latent_attention(config, replace(experts, sigmoid=False, correction_bias=None, renormalized=False))


def deepseek_v3(config: Config) -> Architecture:
    config = config.with_defaults(**V3_DEFAULTS)
    return with_latent_attention(config, sigmoid_experts(config, dense_layers(config, default=3)))


def deepseek_v32(config: Config, interleaved: bool = False, shared: tuple[bool, ...] = ()) -> Architecture:
    """`shared` says which layers take the selection of the layer before."""
    config.require(rope_interleave=True, indexer_rope_interleave=interleaved)
    model, mixer = deepseek_v3(config), latent_attention(config.with_values(q_lora_rank=config["q_lora_rank"]))
    sizes = config["index_n_heads"], config["index_head_dim"], config["index_topk"]
    indexer = IndexerSpec(*sizes, mixer.rope if interleaved else replace(mixer.rope, interleaved=False))

    def vary(index: int, attention: AttentionSpec, mlp: MlpSpec | ExpertStyle) -> LayerSpec:
        source = max(layer for layer in range(index) if not shared[layer]) if shared and shared[index] else None
        return LayerSpec(replace(mixer, indexer=replace(indexer, source=source)), mlp)

    return replace(model, vary=vary)


def glm_moe_dsa(config: Config) -> Architecture:
    period, offset = max(config.get("index_topk_freq", 1), 1), config.get("index_skip_topk_offset", 2)
    usual = ["S" if max(layer - offset + 1, 0) % period else "F" for layer in range(config["num_hidden_layers"])]
    shared = tuple(
        kind in ("S", "shared") for kind in config.get("indexer_types", config.get("index_topk_pattern", usual))
    )
    if shared[0]:
        raise config.refusal("indexer_types", "The first layer needs an indexer of its own.")
    return deepseek_v32(config.with_defaults(n_group=1, topk_group=1, rms_norm_eps=1e-5), True, shared)
