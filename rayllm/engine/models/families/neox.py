"""GPT-NeoX, and the families that likewise turn part of each head and run both branches side by side."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture, Names, Quirks, Wiring, layer_norm
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama


def gpt_neox(config: Config) -> Architecture:
    config = config.with_defaults(
        rope_theta=config.get("rotary_emb_base"),
        partial_rotary_factor=config.get("rotary_pct", 0.25),
        attention_bias=True,
        hidden_act="gelu",
    )
    return replace(
        llama(config),
        norm=layer_norm(config.get("layer_norm_eps", 1e-5)),
        wiring=Wiring.PARALLEL if config.get("use_parallel_residual", True) else Wiring.SEQUENTIAL,
        gated=False,
        mlp_bias=True,
        names=Names(
            base="gpt_neox.",
            embedding="embed_in",
            final_norm="final_layer_norm",
            head="embed_out",
            qkv=("attention.query_key_value",),
            attention_out="attention.dense",
            up=("mlp.dense_h_to_4h",),
            down="mlp.dense_4h_to_h",
        ),
        quirks=Quirks(qkv_by_group=True),
    )
