"""Each family that ships as remote code is held to a model of transformers, renamed and repacked."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from tests.checkpoints import SIZES, VOCAB_SIZE, make_model
from tests.models.drive import DEVICES, assert_same_logits, logits_of, random_sequences, reference_logits

LLAMA = {"intermediate_size": 192, "rms_norm_eps": 1e-5}
GROUPED = LLAMA | {"num_key_value_heads": 2}
QKV = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
SLOPES = 2.0 ** -torch.tensor([2, 4, 6, 8])


def fused(tensors, parts, name, groups=1):
    """Joins each layer's parts. With groups, each group's rows of all the parts lie together."""
    for key in [key for key in tensors if parts[0] in key]:
        pieces = [tensors.pop(key.replace(parts[0], part)).unflatten(0, (groups, -1)) for part in parts]
        tensors[key.replace(parts[0], name)] = torch.cat(pieces, 1).flatten(0, 1)
    return tensors


def renamed(tensors, patterns):
    for old, new in patterns.items():
        tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
    return tensors


def aquila():
    model = make_model("llama", **GROUPED)
    return model, model.state_dict(), "AquilaModel", GROUPED


def yi():
    model = make_model("llama", **GROUPED, rope_theta=5e6)
    tensors = renamed(model.state_dict(), {"input_layernorm": "ln1", "post_attention_layernorm": "ln2"})
    return model, tensors, "YiForCausalLM", GROUPED


def internlm():
    model = make_model("llama", **LLAMA, attention_bias=True, rope_theta=500.0)
    return (model, model.state_dict(), "InternLMForCausalLM", LLAMA | {"rotary": {"type": "dynamic", "base": 500}})


def internlm2():
    model = make_model("llama", **GROUPED, rope_theta=1e6)
    tensors = renamed(
        fused(model.state_dict(), QKV, "attention.wqkv", groups=2),
        {
            "embed_tokens": "tok_embeddings",
            "lm_head": "output",
            "self_attn.o_proj": "attention.wo",
            "input_layernorm": "attention_norm",
            "post_attention_layernorm": "ffn_norm",
            "mlp.gate_proj": "feed_forward.w1",
            "mlp.up_proj": "feed_forward.w3",
            "mlp.down_proj": "feed_forward.w2",
        },
    )
    return model, tensors, "InternLM2ForCausalLM", GROUPED | {"bias": False, "rope_theta": 1e6}


def baichuan_7b():
    model = make_model("llama", **LLAMA)
    return model, fused(model.state_dict(), QKV, "self_attn.W_pack"), "BaiChuanForCausalLM", LLAMA


def baichuan2_13b():
    """Llama without rope, with ALiBi in its mask, and with a head whose rows have length 1."""
    settings = LLAMA | {"vocab_size": 125696}
    model = make_model("llama", **settings)
    tensors = fused(model.state_dict(), QKV, "self_attn.W_pack")
    model.lm_head.weight = torch.nn.Parameter(F.normalize(model.lm_head.weight))
    model.model.rotary_emb.inv_freq.zero_()

    def with_alibi(module, args, options):
        positions = torch.arange(args[0].shape[1])
        distance = positions[:, None] - positions
        return args, options | {
            "attention_mask": (-SLOPES[None, :, None, None] * distance).masked_fill(distance < 0, -torch.inf)
        }

    model.register_forward_pre_hook(with_alibi, with_kwargs=True)
    return (
        model,
        tensors,
        "BaichuanForCausalLM",
        settings | {"max_position_embeddings": None, "model_max_length": 256},
    )


def chatglm(ratio, rope):
    model = make_model("glm", **GROUPED, head_dim=32, rope_parameters=rope | {"partial_rotary_factor": 0.5})
    tensors = renamed(
        fused(model.state_dict(), QKV, "self_attention.query_key_value"),
        {
            "model.embed_tokens": "transformer.embedding.word_embeddings",
            "lm_head": "transformer.output_layer",
            "model.norm": "transformer.encoder.final_layernorm",
            "model.layers": "transformer.encoder.layers",
            "self_attn.o_proj": "self_attention.dense",
            "gate_up_proj": "dense_h_to_4h",
            "down_proj": "dense_4h_to_h",
        },
    )
    config = {
        "num_layers": 2,
        "ffn_hidden_size": 192,
        "kv_channels": 32,
        "padded_vocab_size": VOCAB_SIZE,
        "seq_length": 256,
    }
    config |= {"multi_query_attention": True, "multi_query_group_num": 2, "add_qkv_bias": True, "rope_ratio": ratio}
    return model, tensors | {"transformer.rotary_pos_emb.inv_freq": torch.ones(8)}, "ChatGLMModel", config


def chatglm2_32k():
    return chatglm(16, {"rope_type": "linear", "factor": 16.0, "rope_theta": 1e4})


def chatglm3_32k():
    return chatglm(50, {"rope_type": "default", "rope_theta": 5e5})


def qwen1():
    model = make_model("qwen2", **LLAMA, num_key_value_heads=4, rope_theta=1e6)
    tensors = renamed(
        fused(model.state_dict(), QKV, "attn.c_attn"),
        {
            "model.embed_tokens": "transformer.wte",
            "model.norm": "transformer.ln_f",
            "model.layers": "transformer.h",
            "input_layernorm": "ln_1",
            "post_attention_layernorm": "ln_2",
            "self_attn.o_proj": "attn.c_proj",
            "gate_proj": "w2",
            "up_proj": "w1",
            "down_proj": "c_proj",
        },
    )
    config = {"intermediate_size": 384, "layer_norm_epsilon": 1e-5, "rotary_emb_base": 1e6, "seq_length": 256}
    return model, tensors, "QWenLMHeadModel", config


def minicpm():
    scales = {"embedding_multiplier": 12.0, "residual_multiplier": 1.4 / 2**0.5, "logits_scaling": 4.0}
    model = make_model("granite", **GROUPED, **scales, attention_multiplier=32**-0.5, tie_word_embeddings=True)
    tensors = {key: tensor for key, tensor in model.state_dict().items() if key != "lm_head.weight"}
    return (model, tensors, "MiniCPMForCausalLM", GROUPED | {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 32})


def decilm():
    model = make_model("llama", **GROUPED)
    tensors = model.state_dict()
    for key in (f"model.layers.0.self_attn.{name}_proj.weight" for name in "kv"):
        tensors[key][32:] = tensors[key][:32]
        tensors[key] = tensors[key][:32]
    return model, tensors, "DeciLMForCausalLM", LLAMA | {"num_key_value_heads_per_layer": [1, 2]}


def jais():
    """No class of transformers comes near, so this is its forward pass."""
    stored = make_model("gpt2", n_inner=192).transformer.state_dict()
    second = make_model("gpt2", seed=1, n_inner=192).transformer.state_dict()
    stored |= {key.replace("c_fc", "c_fc2"): tensor for key, tensor in second.items() if "c_fc" in key}
    del stored["wpe.weight"]

    def project(x, name):
        return x @ stored[f"{name}.weight"] + stored[f"{name}.bias"]

    def norm(x, name):
        return F.layer_norm(x, [128], stored[f"{name}.weight"], stored[f"{name}.bias"])

    def forward(tokens):
        x = stored["wte.weight"][tokens] * 14.6
        positions = torch.arange(len(tokens))
        distance = positions[:, None] - positions
        mask = (-SLOPES[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)
        for h in "h.0", "h.1":
            q, k, v = project(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").view(-1, 3, 4, 32).permute(1, 2, 0, 3)
            x = x + project(((q @ k.mT / 32 + mask).softmax(-1) @ v).transpose(0, 1).flatten(1), f"{h}.attn.c_proj")
            y = norm(x, f"{h}.ln_2")
            x = x + project(project(y, f"{h}.mlp.c_fc") * F.silu(project(y, f"{h}.mlp.c_fc2")), f"{h}.mlp.c_proj")
        return norm(x, "ln_f") @ stored["wte.weight"].T * 0.5

    config = {
        "n_embd": 128,
        "n_head": 4,
        "n_layer": 2,
        "n_inner": 192,
        "n_positions": 256,
        "activation_function": "swiglu",
    }
    config |= {"position_embedding_type": "alibi", "mup_scale_qk_dot_by_d": True, "mup_embeddings_scale": 14.6}
    tensors = renamed(stored | {"relative_pe.slopes": SLOPES[:, None]}, {"^": "transformer."})
    return forward, tensors, "JAISLMHeadModel", config | {"mup_output_alpha": 2.0, "mup_width_scale": 0.25}


FAMILIES = [
    aquila,
    yi,
    internlm,
    internlm2,
    baichuan_7b,
    baichuan2_13b,
    chatglm2_32k,
    chatglm3_32k,
    qwen1,
    minicpm,
    decilm,
    jais,
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits(tmp_path, family, device):
    model, tensors, architecture, config = family()
    sequences = random_sequences(VOCAB_SIZE)
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, tmp_path / "model.safetensors")
    remote = {"architectures": [architecture], "auto_map": {"AutoModelForCausalLM": "modeling.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(SIZES | config | remote))
    (tmp_path / "modeling.py").write_text("raise SystemExit('This must never run.')")
    expected = torch.cat([*map(model, sequences)]) if family is jais else reference_logits(model, sequences)
    for ranks in 1, 2:
        if device == "cpu":
            assert_same_logits(logits_of(tmp_path, sequences, ranks=ranks), expected)
        else:
            actual = logits_of(tmp_path, sequences, device, torch.float16, ranks, graphs=ranks == 1)
            assert (actual - expected).norm() < 0.01 * expected.norm()
