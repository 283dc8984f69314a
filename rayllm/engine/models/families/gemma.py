"""The generations of Gemma."""

import math
from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names, Quirks
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama, read_windows
from rayllm.engine.models.positions import read_rope

NAMES = Names(
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)


def gemma(config: Config) -> Architecture:
    config.require(use_bidirectional_attention=False)
    # The first configs say "gelu", but those models were trained with its tanh form.
    activation = config.get("hidden_activation", config.get("hidden_act", "gelu"))
    config = config.with_values(hidden_act="gelu_pytorch_tanh" if activation == "gelu" else activation)
    model = llama(config.with_defaults(head_dim=256, tie_word_embeddings=True))
    return replace(model, norm=replace(model.norm, weight_offset=1.0), embedding_scale=math.sqrt(model.hidden_size))


def gemma2(config: Config) -> Architecture:
    config = config.with_defaults(sliding_window=4096, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    period = config.get("sliding_window_pattern", 2)
    return replace(
        gemma(config),
        windows=read_windows(config, lambda layer: (layer + 1) % period > 0),
        score_scale=config.get("query_pre_attn_scalar", 256) ** -0.5,
        score_cap=config.get("attn_logit_softcapping", 0.0),
        logit_cap=config.get("final_logit_softcapping", 0.0),
        names=NAMES,
    )


def gemma3(config: Config) -> Architecture:
    """The text model, also of a checkpoint that has a vision tower."""
    config = config.with_defaults(num_attention_heads=8, num_key_value_heads=4, sliding_window_pattern=6)
    config = config.with_defaults(attn_logit_softcapping=None, final_logit_softcapping=None)
    config.require(attn_logit_softcapping=None)
    ropes = config.section("rope_parameters")
    whole = config.with_values(rope_parameters=ropes.get("full_attention")).with_defaults(rope_theta=1e6)
    local = {"rope_parameters": ropes.get("sliding_attention"), "rope_theta": config.get("rope_local_base_freq")}
    model = gemma2(whole)
    return replace(
        model,
        window_rope=read_rope(config.with_values(rope_scaling=None, **local), model.head_size),
        names=replace(
            NAMES,
            base="model.language_model.|language_model.model.|language_model.|model.",
            head_norms=("self_attn.q_norm", "self_attn.k_norm"),
        ),
        quirks=Quirks(ignored=("vision_tower", "multi_modal_projector")),
    )
