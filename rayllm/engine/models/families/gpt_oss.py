"""gpt-oss: attention sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from rayllm.engine.models.architecture import Architecture
from rayllm.engine.models.config import Config
from rayllm.engine.models.families.llama import llama, read_windows
from rayllm.engine.models.specs import ExpertStyle, LayerSpec
from rayllm.engine.ops.elementwise.activation import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: Config) -> Architecture:
    config.require(swiglu_limit=SWIGLU_LIMIT, swiglu_alpha=SWIGLU_ALPHA)
    config = config.with_defaults(
        rope_theta=150_000, rms_norm_eps=1e-5, head_dim=64, attention_bias=True, sliding_window=128
    )
    if not (config.get("rope_scaling") or config.get("rope_parameters")):
        config = config.with_values(rope_parameters=DEFAULT_ROPE)
    model = llama(config.with_values(hidden_act=None))
    sizes = config["num_local_experts"], config["num_experts_per_tok"], model.mlp_size
    return replace(
        model,
        windows=read_windows(config, lambda layer: layer % 2 == 0),
        activation=Activation.SWIGLU_OAI,
        experts=ExpertStyle(*sizes, renormalized=True, router="router", bias=True, interleaved=True),
        vary=lambda _, attention, moe: LayerSpec(replace(attention, sinks="self_attn.sinks"), moe),
    )
