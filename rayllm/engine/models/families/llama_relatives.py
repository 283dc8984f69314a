"""Families that ship as remote code, and are Llama under other names. None of that code runs."""

import math
from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names, Quirks
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama
from rayllm.engine.models.positions import alibi_slopes


def yi(config: Config) -> Architecture:
    return replace(llama(config.with_defaults(rope_theta=5e6)), names=Names(attention_norm="ln1", mlp_norm="ln2"))


def internlm(config: Config) -> Architecture:
    rotary = config.section("rotary")
    kind = rotary.choose("type", {"origin": "default", "dynamic": "dynamic"}, "origin")
    rope = {"rope_type": kind, "rope_theta": rotary.get("base", 10000), "factor": rotary.get("scaling_factor", 1.0)}
    return llama(config.with_defaults(attention_bias=config.get("bias", True), rope_parameters=rope))


def internlm2(config: Config) -> Architecture:
    names = Names(
        embedding="tok_embeddings",
        head="output",
        attention_norm="attention_norm",
        qkv=("attention.wqkv",),
        attention_out="attention.wo",
        mlp_norm="ffn_norm",
        up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
    )
    model = llama(config.with_defaults(attention_bias=config.get("bias", True)))
    return replace(model, names=names, quirks=Quirks(qkv_by_group=True))


def baichuan(config: Config) -> Architecture:
    """No key names the variant. Only the 13B models, which use ALiBi, lack `max_position_embeddings`."""
    quirks = Quirks(unit_head_rows=config["vocab_size"] == 125696)  # the second generation
    model = replace(llama(config), names=Names(qkv=("self_attn.W_pack",)), quirks=quirks)
    if model.hidden_size == 5120 or not config.get("max_position_embeddings"):
        return replace(model, rope=None, alibi_slopes=alibi_slopes(model.heads))
    return model


def minicpm(config: Config) -> Architecture:
    config.require(num_experts=0)
    model = llama(config.with_defaults(tie_word_embeddings=True))
    return replace(
        model,
        embedding_scale=config["scale_emb"],
        branch_scale=config["scale_depth"] / math.sqrt(model.layers),
        logit_scale=config["dim_model_base"] / model.hidden_size,
    )


def decilm(config: Config) -> Architecture:
    config.require(block_configs=None)
    by_layer = tuple(config["num_key_value_heads_per_layer"])
    return replace(llama(config), kv_heads=math.lcm(*by_layer), quirks=Quirks(kv_heads_by_layer=by_layer))
