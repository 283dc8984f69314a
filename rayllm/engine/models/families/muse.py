"""Muse Glimmer: Gemma's norms, an output gate on attention, and full layers that have no positions."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.gemma import NAMES
from rayllm.engine.models.families.llama import llama, read_windows
from rayllm.engine.models.specs import AttentionSpec, ExpertStyle, HeadNorm, LayerSpec, MlpSpec


def muse_glimmer(config: Config) -> Architecture:
    config = config.with_defaults(head_dim=128, rms_norm_eps=1e-5, sliding_window=2048)
    model = llama(config.with_values(hidden_act=config.get("hidden_activation")))
    is_local = [(model.layers - 1 - layer) % 4 > 0 for layer in range(model.layers)]
    has_rope = config.get("layer_rope_theta", is_local)  # any base but 0 stands for that of `rope_parameters`

    def vary(index: int, attention: AttentionSpec, mlp: MlpSpec | ExpertStyle) -> LayerSpec:
        attention = replace(attention, head_norm=HeadNorm.WEIGHTLESS, output_gate="self_attn.gate_proj")
        return LayerSpec(attention if has_rope[index] else replace(attention, rope=None), mlp)

    return replace(
        model,
        norm=replace(model.norm, weight_offset=1.0),
        embedding_norm=replace(model.norm, weight=False),
        out_norm=replace(model.norm, weight_offset=1.0, eps=config.get("post_norm_eps", 1e-8)),
        final_norm=model.norm,
        windows=read_windows(config, is_local.__getitem__),
        score_scale=config.get("qk_scale_factor", 3.87) * model.head_size**-0.5,
        logit_scale=config.get("output_multiplier", 26**-0.5),
        logit_cap=config.get("final_logit_softcapping", 20.0),
        names=replace(NAMES, embedding_norm="embed_tokens.embed_norm"),
        vary=vary,
    )
